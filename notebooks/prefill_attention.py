# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "prefill_attention"  # a bundled name, or the path of your own table
isl = 8192  # tokens in the prompt
batch_size = 1  # prompts of that length
num_heads = 16  # query heads on this GPU; the defaults are Qwen3-32B over four GPUs
num_key_value_heads = 2  # KV heads on this GPU
head_dim = 128  # width of a head
attn_dtype = "float16"  # precision of the arithmetic; "bf16" means the same
kv_cache_dtype = "float16"  # precision of the cache
long_isl = 131072  # a much longer prompt, to estimate

# %%
import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.curves import sweep
from kernelscale.kernels.prefill_attention import TILE_TOKENS
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import against, exercise, times, wins_from
from kernelscale.publish.prose import code, count, duration, number, percent, say, show_figure, show_table
from kernelscale.publish.thumb import show_thumb

chapter = open_chapter(
    table, "prefill_attention", isl=isl, batch_size=batch_size, num_heads=num_heads,
    num_key_value_heads=num_key_value_heads, head_dim=head_dim, attn_dtype=attn_dtype,
    kv_cache_dtype=kv_cache_dtype, window_size=0,
)  # fmt: skip
shape, ideal = chapter.shape, chapter.roofline()
heads, kv_heads, width, batch = (
    shape[column] for column in ("num_heads", "num_key_value_heads", "head_dim", "batch_size")
)
name = f"a model with {count(heads, 'head')} per GPU"
if (heads, kv_heads, width) == (16, 2, 128):
    name = "Qwen3-32B at TP4"
doubling = chapter.time_ms(isl=2 * isl) / chapter.time_ms()
hedge = "" if chapter.at().measured_ms and chapter.at(isl=2 * isl).measured_ms else "an estimated "

# %%
say(f"""
    # Prefill attention: doubling {count(isl, "token")} costs {hedge}{times(doubling)} the time

    Attention is quadratic: twice the prompt, four times the work. So how long does one layer of {name} take
    on {count(isl, "token")}, on {count(2 * isl)} and on {count(long_isl)}?

    *Prefill* is the pass over the prompt, before the first new token. Each token's *query* is compared with
    the *key* of every token up to itself, and the results weight those tokens' *values*. Several query heads
    may share one *KV head*. On our GPU, {count(heads, "query head")} share {count(kv_heads)}, each
    {count(width)} wide.

    ## What was timed?

    The attention operator alone, with its position encoding and its write to the cache. The projections
    before and after it are left out. All prompts in a batch are equally long, and none has a cached prefix.
""")
sections.show_source(chapter)

# %%
window = f" Our window of {count(shape['window_size'], 'token')} caps that." if shape["window_size"] else ""
say(rf"""
    ## How long should it take?

    A prompt of $S$ tokens has $S(S+1)/2$ pairs of a query and a key.{window} Each pair costs $4d$ FLOPs in a
    head of width $d$: half to score the key, half to add the value. The scores never leave the chip, so
    memory sees only each token's query, key, value and output. For {count(batch, "prompt")} of
    {count(isl, "token")}:
""")
sections.show_roofline(chapter)

# %%
own = chapter.kernel_rows
family = chapter.like("isl", "batch_size").assign(tflops=lambda rows: rows.flops / rows.latency / 1e9)
left, right = plots.figure(2)
plots.curves(family, "batch_size", x="isl", ax=left).get_legend().remove()
plots.curves(family, "batch_size", x="isl", y="tflops", ax=right).set_ylabel("Useful arithmetic (TFLOP/s)")
right.axhline(ideal.tflops, color="black", linestyle="--", linewidth=1)
show_figure(
    left,
    f"Measured latency (left), and the rate that it implies (right). The dashed line is "
    f"{number(ideal.tflops)} TFLOP/s.",
    "Latency and achieved TFLOP/s against prompt length on log axes, with a line for each batch size.",
)
short, long = (family[family.isl == end].tflops.max() for end in (family.isl.min(), family.isl.max()))
if family.isl.nunique() > 1:
    say(f"""
        Read the right panel as efficiency. At {count(family.isl.max(), "token")} the best batch reaches
        {percent(long / ideal.tflops)} of the dashed line; at {count(family.isl.min())}, it reaches
        {percent(short / ideal.tflops)}. The kernel works on tiles of many tokens, so a short prompt probably
        pays for a whole tile in every head. FLOPs alone are a guide only where these curves flatten.
    """)

# %% [markdown]
# ## When does attention become quadratic?
#
# The *local exponent* is the slope on log axes: 0 where time is flat, 1 where it is linear, and 2 where
# doubling the prompt takes four times as long.

# %% tags=["show-input"]
lengths = pd.DataFrame(shape | {"isl": [isl, 2 * isl, long_isl]})
found = ks.cached_fit(table).predict(lengths, warn=False)

# %%
answers = pd.DataFrame(
    {
        "Tokens": lengths.isl,
        "Measured": found.measured_ms,
        "Estimate": found.latency_ms,
        "90% interval": found.low_ms.map(duration) + " to " + found.high_ms.map(duration),
        "Basis": found.basis,
    }
)
show_table(answers, f"One layer of {name}.", formats={"Measured": duration, "Estimate": duration})
curve = chapter.like("isl").set_index("isl").latency
dense = sweep(chapter.model, shape | {"isl": long_isl}, "isl", beyond=1).set_index("isl")
slope = np.log(dense.law_ms).diff() / np.log(dense.index.to_series()).diff()
ax = plots.figure(height=3)
ax.plot(slope, "--", color=plots.colour("law"), label="Law")
ax.plot(
    np.sqrt(curve.index[1:].to_numpy() * curve.index[:-1].to_numpy()),
    np.diff(np.log(curve)) / np.diff(np.log(curve.index)),
    "o",
    color=plots.colour("measured"),
    label="Between two measurements",
)
plots.legend(plots.log_axes(ax, y=None)).set(xlabel=plots.axis_name("isl"), ylabel="Local exponent")
show_figure(ax, "The slope of our curve.", "The local exponent of latency against prompt length.")

steps = chapter.model.explain(**shape).set_index("term").contribution_ms
reached = wins_from(1.9 / slope.dropna().clip(lower=1e-9))
say(f"""
    From {count(isl)} to {count(2 * isl, "token")} the exponent is **{np.log2(doubling):.2f}**. At
    {count(isl, "token")} the law gives {percent(steps["math"] / steps.sum())} of the time to the pairs. The
    rest, such as the launch, the tiles and the traffic, grows no faster than the prompt. The law's exponent
    {f"passes 1.9 near {count(round(reached, -2), 'token')}" if reached else "stays below 1.9 in this range"}.
""")
if long_isl > curve.index[-1]:
    last = curve.index[-1]
    say(f"""
        The long prompt is **{times(long_isl / last)} the longest that was measured** on this curve,
        {count(last, "token")}, so {duration(found.latency_ms.iloc[-1])} is the law's word and not the
        table's. Two shortcuts would go elsewhere. Carrying on at an exponent of {np.log2(doubling):.2f} gives
        {duration(curve.iloc[-1] * (long_isl / last) ** np.log2(doubling))}. Treating all of the last
        measurement as quadratic gives {duration(curve.iloc[-1] * (long_isl / last) ** 2)}.
    """)

# %% [markdown]
# ## Does FP8 help at my shape?
#
# There are two switches. One stores the cache in FP8. The other also runs the arithmetic in FP8.

# %%
plain = {"attn_dtype": "float16", "kv_cache_dtype": "float16"}
switches = {
    "FP8 cache": plain | {"kv_cache_dtype": "fp8"},
    "FP8 cache and arithmetic": dict.fromkeys(plain, "fp8"),
}
ratios = {label: pairs for label, switch in switches.items() if len(pairs := chapter.pairs(plain, switch))}
if ratios:
    ax = plots.curves(pd.concat(ratios, names=["Switch"]).reset_index(), "Switch", x="isl", y="ratio")
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set_ylabel("Time / time in 16 bits")
    show_figure(
        ax,
        "Below the black line, FP8 is faster. Lines are medians over batches and heads; bands hold the "
        "middle 80%.",
        "Latency with FP8 over latency in 16 bits against prompt length, with bands for the spread.",
    )
else:
    say("The table has no shape in both FP8 and 16 bits, so it cannot say.")
if "FP8 cache" in ratios:
    say(f"""
        With only the cache in FP8, the median shape takes {against(ratios["FP8 cache"].ratio.median())} in 16
        bits. Prefill writes the cache once; it is decoding that reads it again and again.
    """)
if "FP8 cache and arithmetic" in ratios:
    by_length = ratios["FP8 cache and arithmetic"].groupby("isl").ratio.median()
    start = wins_from(by_length)
    verdict = f"pays from {count(start, 'token')} on" if start else "does not pay at the longest length"
    if start and start > by_length.index[0]:
        before = by_length[by_length.index < start]
        verdict += f"**; at {count(before.index[-1])} the ratio is {times(before.iloc[-1])}"
    else:
        verdict += "**"
    full = switches["FP8 cache and arithmetic"]
    say(f"""
        In the median, **FP8 arithmetic {verdict}. It takes {times(by_length.iloc[0])} the time at
        {count(by_length.index[0], "token")}, and {times(by_length.iloc[-1])} at {count(by_length.index[-1])}.
        At our shape it takes {chapter.quote(**full)} against {chapter.quote(**plain)}. Only the matrix
        products can speed up; the softmax between them does the same work either way.
    """)

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# We have just watched the exponent move, and a power law has to pick one. The law has a constant, terms that
# are linear in the prompt, and one that is quadratic, so its exponent moves too.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "isl", "batch_size")
say(f"""
    The law spreads work evenly over the GPU, and assumes tiles of {TILE_TOKENS} tokens. A real kernel runs
    tiles in waves, and the last wave may be nearly empty. Expect that to show when there are only a few
    waves, as with a small batch and a prompt of a few tiles. Batches of mixed lengths and prompts with a
    cached prefix were not measured at all.
""")

# %% [markdown]
# ## What to remember
#
# Price the pairs and the tokens separately. Here $B$ is the batch, $S$ the length and $h$ the heads.

# %%
roomy = own[(own.isl >= 1024) & (own.head_dim == width) & (own.window_size == shape["window_size"])]
show_thumb(
    roomy,
    {"B·S·h": (roomy.batch_size * roomy.isl * roomy.num_heads, "each"), "FLOPs": (roomy.flops, "FLOP")},
    f"{code(shape['attn_dtype'])} with heads {count(width)} wide and prompts from 1,024 tokens up to the "
    f"table's longest, {count(own.isl.max())}",
)

# %%
pieces = {"batch_size": 8 * batch, "isl": max(isl // 8, 1)}
exercise(
    1,
    f"The same tokens arrive as {count(pieces['batch_size'], 'prompt')} of {count(pieces['isl'])}. How much "
    "arithmetic does that save, and how much time?",
    f"""
    The FLOPs fall by {times(ideal.flops / chapter.roofline(**pieces).flops)}, but the traffic is unchanged.
    The time goes from {chapter.quote()} to {chapter.quote(**pieces)}, a gain of
    {times(chapter.time_ms() / chapter.time_ms(**pieces))}.
    """,
)
unshared = {"num_key_value_heads": heads if kv_heads < heads else 1}
exercise(
    2,
    f"The model is redesigned with {count(unshared['num_key_value_heads'], 'KV head')} on this GPU in place "
    f"of {count(kv_heads)}. Its cache changes in proportion. Does its prefill time?",
    f"""
    The cache becomes {times(unshared["num_key_value_heads"] / kv_heads)} as large, but every query head still
    meets every key, so the FLOPs are the same. The call takes {chapter.quote(**unshared)}, which is
    {times(chapter.time_ms(**unshared) / chapter.time_ms())} what it took before.
    """,
)
