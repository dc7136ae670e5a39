# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
table = "h200_sxm/vllm/0.24.0/decode_attention"  # a name in the collection, or the path of your own table
batch_size = 32  # sequences, each producing one token
step = 8191  # tokens that each has in its cache
num_heads = 16  # query heads on this GPU; the defaults are Qwen3-32B over four GPUs
num_key_value_heads = 2  # KV heads on this GPU
head_dim = 128  # width of a head
kv_cache_dtype = "bfloat16"  # precision of the cache
window_size = 0  # how far back a token may look; 0 is no limit

# %%
import warnings

import numpy as np

import kernelscale as ks
from kernelscale import plots
from kernelscale.dtypes import precision
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import against, amount, exercise, times, wins_from
from kernelscale.publish.prose import code, count, duration, number, say, show_figure
from kernelscale.publish.thumb import show_thumb
from kernelscale.tables.collection import is_name

warnings.simplefilter("ignore", ks.KernelscaleWarning)  # the note under "What was timed?" gives them
chapter = open_chapter(
    table, "decode_attention", fit_like=["kv_cache_dtype", "head_dim"], batch_size=batch_size, step=step,
    num_heads=num_heads, num_key_value_heads=num_key_value_heads, head_dim=head_dim,
    kv_cache_dtype=kv_cache_dtype, window_size=window_size,
)  # fmt: skip
shape, ideal = chapter.shape, chapter.roofline()
heads, kv_heads, width, batch, window = (
    shape[column] for column in ("num_heads", "num_key_value_heads", "head_dim", "batch_size", "window_size")
)
length = shape["step"] + shape["isl"]
element_bytes = precision(shape["kv_cache_dtype"]).stored_bytes
token_bytes = 2 * kv_heads * width * element_bytes
cache_bytes = batch * min(length, window or length) * token_bytes
name = f"a model with {count(heads, 'head')} per GPU"
if (heads, kv_heads, width) == (16, 2, 128):
    name = "Qwen3-32B at TP4"

# %%
say(f"""
    # Decode attention: {amount(cache_bytes, "B")} of cache takes {chapter.headline()} to read

    To produce one token, a layer looks at the key and value of every token before it. They wait in the *KV
    cache*, and each sequence has its own. How long does that take for {count(batch, "sequence")} of
    {count(length, "token")} in {name}, and what makes it shorter?

    In a [linear layer](gemm.ipynb), a batch shares one read of the weights. Here it shares nothing: twice the
    sequences are twice the bytes.

    ## What was timed?

    One layer's attention operator for one new token in each sequence, replayed from a CUDA graph. The
    projections before and after it are left out. All sequences in a batch are equally long.
""")
sections.show_source(chapter, described=is_name(table))

# %%
capped = f" The window limits each sequence to its last {count(window, 'token')}." if window else ""
say(f"""
    ## How long should it take?

    A cached token is a key and a value for each *KV head*: 2 × {kv_heads} heads × {width} elements ×
    {element_bytes:g} bytes, or {amount(token_bytes, "B")}.{capped} The batch reads
    {amount(cache_bytes, "B")}. Each of the {count(heads, "query head")} spends {count(4 * width)} FLOPs on a
    token, half to score its key and half to add its value.
""")
sections.show_roofline(chapter)

# %%
own = chapter.like("step", "batch_size")
own = own.assign(tb_per_s=own.bytes / own.latency / 1e9)
batches = np.sort(own.batch_size.unique())
shown = own[own.batch_size.isin([*batches[:: max(len(batches) // 4, 1)], batch])]
left, right = plots.figure(2, sharey=True)
plots.curves(shown, "batch_size", x="step", ax=left)
plots.curves(shown, "batch_size", x="bytes", ax=right)
ends = np.array([own.latency.min() * ideal.tb_per_s * 1e9, own.bytes.max()])
right.plot(ends, ends / ideal.tb_per_s / 1e9, "k--", linewidth=1)
sections.share_legend(right)
show_figure(
    left,
    f"The same measurements against length (left) and against bytes (right). The dashed line is "
    f"{ideal.tb_per_s:.3g} TB/s.",
    "Latency against cached tokens and against bytes on log axes, with a line for each batch size.",
)
rates = own.groupby(2 ** np.log2(own.bytes).round()).tb_per_s.median()
start = wins_from(ideal.tb_per_s / 2 / rates)
half = (
    f"passes half the dashed rate from about **{amount(start, 'B')}**" if start else "ends below half of it"
)
if len(batches) > 1:
    say(f"""
        Where the curves on the right fall together, bytes alone set the time, whether they come as many short
        sequences or a few long ones. The fastest call takes {duration(own.latency.min())}, and the best rate
        is {number(own.tb_per_s.max())} TB/s. The median call {half}.
    """)
floors = own.groupby("batch_size").latency.min()
if floors.iloc[-1] > 2 * floors.iloc[0] and own.step.min() < 64:
    say(f"""
        The exception is a large batch of short sequences, where each has a fixed cost of its own. No call
        with {count(floors.index[-1], "sequence")} takes less than {duration(floors.iloc[-1])}.
    """)

# %%
say(f"""
    ## What does sharing KV heads save?

    In *grouped-query attention* (GQA), several query heads use one KV head, which is then read once for them
    all. Our call does {number(ideal.flops / ideal.bytes)} FLOPs for each byte, and at the rates above the GPU
    could do {count(ideal.tflops / ideal.tb_per_s)}. While it has that room, query heads should be free and KV
    heads should not.
""")
near = chapter.like("step").step
measured_step = near.iloc[np.argmin(np.abs(np.log((near + 1) / (step + 1))))]
layouts = chapter.like("num_heads", "num_key_value_heads", step=measured_step)
layouts = layouts[layouts.num_key_value_heads.isin([1, 2, 4, 8, kv_heads])]
if len(layouts) > 1:
    show_figure(
        plots.curves(layouts, "num_key_value_heads", x="num_heads"),
        f"A batch of {count(batch)} with {count(measured_step, 'cached token')}. A flat line means that "
        "more query heads cost nothing.",
        "Latency against query heads on log axes, with a line for each number of KV heads.",
    )
else:
    say("The table has only one layout of heads at this size, so it cannot say.")
for column, noun, fixed in (
    ("num_key_value_heads", "KV head", layouts.num_heads == heads),
    ("num_heads", "query head", layouts.num_key_value_heads == kv_heads),
):
    line = layouts[fixed].set_index(column).latency.sort_index()
    if len(line) > 1:
        say(f"""
            From {count(line.index[0])} to {count(line.index[-1], noun)}, with the rest of our shape fixed,
            the time goes from {duration(line.iloc[0])} to {duration(line.iloc[-1])}:
            **{times(line.iloc[-1] / line.iloc[0])}** for {times(line.index[-1] / line.index[0])} the heads.
        """)

# %% [markdown]
# ## What does a window save?
#
# With a *sliding window*, a token looks back only a fixed distance. The bytes stop growing there, and so
# should the time.

# %%
windows = chapter.like("step", "window_size", "kernel_source")
if windows.window_size.nunique() < 2:
    say("The table has only one window size for our heads and batch, so it cannot say.")
else:
    windows = windows.assign(Window=windows.window_size.map(lambda size: count(size) if size else "none"))
    show_figure(
        plots.curves(windows, "Window", x="step"),
        f"Measured latency of {count(batch, 'sequence')}, by the window's size in tokens.",
        "Latency against cached tokens on log axes, with a line for each window size.",
    )
    by_window = windows.pivot_table(index="step", columns="window_size", values="latency", aggfunc="min")
    for size in by_window.columns[by_window.columns > 0] if 0 in by_window else []:
        both = by_window[[0, size]].dropna().loc[size:]
        if len(both):
            full_ms, windowed_ms = both.iloc[-1]
            say(f"""
                At {count(both.index[-1], "cached token")}, a window of {count(size)} divides the cache read
                by {count((both.index[-1] + 1) / size)} and the time by **{number(full_ms / windowed_ms)}**,
                from {duration(full_ms)} to {duration(windowed_ms)}. No window removes the cost of the call
                itself.
            """)

# %% [markdown]
# ## Does an FP8 cache halve the time?
#
# It halves the bytes, but leaves the floor, and the kernel has the extra work of rescaling what it reads.

# %%
pairs = chapter.pairs({"kv_cache_dtype": "float16"}, {"kv_cache_dtype": "fp8"})
pairs = pairs[(pairs.head_dim == width) & (pairs.window_size == 0)]
if len(pairs):
    wide_bytes = 4 * pairs.batch_size * pairs.num_key_value_heads * width * (pairs.step + pairs.isl)
    pairs = pairs.assign(bytes=4 ** (np.log2(wide_bytes) / 2).round())
    ax = plots.curves(pairs, x="bytes", y="ratio")
    ax.axhline(1, color="black", linewidth=0.8)
    ax.axhline(0.5, color="black", linestyle="--", linewidth=1)
    ax.set(xlabel="Size of the cache in 16 bits (bytes)", ylabel="Time in FP8 / time in 16 bits")
    show_figure(
        ax,
        f"Heads {count(width)} wide, without a window. The line is the median and the band holds the middle "
        "80%. Half the bytes would put it on the dashed line.",
        "Latency with an FP8 cache over latency with a 16-bit cache, against the size of the cache.",
    )
    by_size = pairs.groupby("bytes").ratio.median()
    start = wins_from(by_size)
    verdict = f"time from about {amount(start, 'B')} on" if start else "no time at the largest size"
    say(f"""
        In the median, **an FP8 cache saves {verdict}**.
        At {amount(by_size.index[-1], "B")} it takes {against(by_size.iloc[-1])} a 16-bit cache, and at
        {amount(by_size.index[0], "B")}, {against(by_size.iloc[0])} one. It always halves the memory that a
        sequence occupies, which may be the better reason to use it. The time depends on the kernel, so rerun
        this chapter on your framework's table.
    """)
else:
    say(f"The table has no shape in both FP8 and 16 bits with heads {count(width)} wide, so it cannot say.")

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# The curve is flat and then linear, and a window makes it flat again; no single exponent does that. The law
# counts the tokens that are really seen, and takes the slowest of the cache, the arithmetic and a fixed wait.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# A server's batches and lengths are rarely in the table. The fit answers for any of them:

# %% tags=["show-input"]
model = ks.cached_fit(table, **chapter.only)  # e.g. head_dim=128
print(model.estimate(**shape | {"batch_size": 50, "step": 6000}))

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "step", "batch_size")

# %% [markdown]
# With few sequences, a kernel cuts each one into pieces to occupy the GPU, by rules that the law only
# approximates. Real batches also mix lengths, and none of these rows does. The mean length gives the right
# bytes, but cannot show whether one long sequence keeps the others waiting.
#
# ## What to remember
#
# Count the bytes of cache, divide by a bandwidth, and add a floor.

# %%
own = chapter.kernel_rows
usual = own[(own.head_dim == width) & (own.window_size == window)]
usual = usual[(usual.num_heads <= 16 * usual.num_key_value_heads) & (usual.step >= 1023)]
show_thumb(
    usual,
    {"bytes": (usual.bytes, "byte")},
    f"a cache in {code(shape['kv_cache_dtype'])}, heads {count(width)} wide, at most 16 query heads to a "
    f"KV head, {f'a window of {count(window)}' if window else 'no window'}, and 1,024 tokens up to the "
    "table's longest",
)

# %%
larger = {"batch_size": 2 * batch}
exercise(
    1,
    f"The batch doubles to {count(2 * batch, 'sequence')}. Does a token's attention get cheaper?",
    f"""
    The bytes double, so only the fixed cost is shared. The call takes {chapter.quote(**larger)}, and a token
    costs {duration(chapter.time_ms(**larger) / 2 / batch)} where it cost
    {duration(chapter.time_ms() / batch)}.
    """,
)
fewer = {"num_heads": max(heads // 2, 1), "num_key_value_heads": 1}
single = {"num_key_value_heads": 1}
exercise(
    2,
    f"Tensor parallelism has left each GPU with {count(heads, 'query head')} and a single KV head. You "
    "double the GPUs again. What does attention gain?",
    f"""
    A KV head cannot be split, so it is copied, and each GPU reads as much cache as before. With
    {count(fewer["num_heads"], "query head")} the call takes {chapter.quote(**fewer)} against
    {chapter.quote(**single)}. Giving each GPU its own sequences would divide the bytes.
    """,
)

# %% [markdown]
# ## If your model uses latent attention
#
# DeepSeek-V3's *multi-head latent attention* (MLA) caches one compressed vector for all heads, so this table
# does not describe it. The collection has four more families for it, beside the two bundled ones. Most share
# their shape columns, and they differ in how much of the layer was timed:
#
# | Family | What one call covers | What a whole layer still needs |
# |---|---|---|
# | `mla_prefill_kernel` | attention over a prompt | the projections, from `gemm` |
# | `mla_decode_kernel` | attention over the cache | the projections, and both products of `mla_bmm` |
# | `mla_prefill_module` | prefill with its projections | nothing but communication |
# | `mla_decode_module` | decode with its projections and both products | nothing but communication |
# | [`mla_decode`](mla_decode.ipynb) | the same, less the first down-projection | that one `gemm` |
#
# **Use a module, or a kernel and its parts, never both.** Adding [`mla_bmm`](mla_bmm.ipynb) or a projection
# to a module counts that work twice. `kernelscale tables --family mla_decode_module` lists who measured one.
