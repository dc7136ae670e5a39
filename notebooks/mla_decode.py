# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "mla_decode"  # a bundled name, or the path of your own table
batch_size = 64  # sequences, each producing one token
isl = 4096  # tokens already cached in each sequence
num_heads = 128  # heads on this GPU; DeepSeek-V3 has 128 in all
kernel_source = "fa3"  # the attention backend to follow

# %%
import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.kernels.mla_decode import CACHE_BYTES_PER_TOKEN, FLOPS_PER_HEAD_AND_TOKEN, WEIGHTS_PER_HEAD
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import TIE, against, amount, exercise, listed, times, wins_from
from kernelscale.publish.prose import code, count, duration, number, percent, say, show_figure, show_table
from kernelscale.publish.thumb import show_thumb

chapter = open_chapter(
    table, "mla_decode", batch_size=batch_size, isl=isl, num_heads=num_heads, kernel_source=kernel_source
)
rows, shape, ideal = chapter.rows, chapter.shape, chapter.roofline()
heads, batch, backend = shape["num_heads"], shape["batch_size"], shape["kernel_source"]
own = chapter.kernel_rows.assign(cached=lambda rows: rows.batch_size * (rows.isl + 1))


def name_of(backend):
    return {"fa3": "FA3", "flashinfer": "FlashInfer"}.get(backend) or code(backend)


# The rival is the backend that shares the most shapes with ours. A ratio below 1 means that ours is faster.
duels = {
    other: chapter.pairs({"kernel_source": other}, {"kernel_source": backend})
    for other in rows.kernel_source.unique()
    if other != backend
}
backends = chapter.like("kernel_source", "isl").kernel_source.unique()
rival = max(duels, key=lambda other: len(duels[other]), default=None)
duel = duels.get(rival, pd.DataFrame())
title = f"An MLA decode step takes {chapter.headline()} for {count(batch, 'sequence')}"
if len(duel):
    wins = {backend: (duel.ratio < 1).mean(), rival: (duel.ratio > 1).mean()}
    usual, here = max(wins, key=wins.get), min(wins, key=lambda one: chapter.time_ms(kernel_source=one))
    title = f"MLA decode: {name_of(usual)} wins {percent(wins[usual])} of shapes"
    title += "" if usual == here else f", but not batch {count(batch)} at {count(isl, 'token')}"

# %%
spelt_out = "FA3 stands for FlashAttention 3." if "fa3" in set(rows.kernel_source) else ""
say(f"""
    # {title}

    DeepSeek-V3 is serving {count(batch, "sequence")}, each with {count(isl, "token")} behind it. How long
    does one attention layer take to produce the next token, and which *backend*, or attention library,
    should run it? {spelt_out}

    Ordinary attention caches a key and a value for every head. *Multi-head latent attention* (MLA) caches
    one vector of 576 values per token, and all heads read that same vector. The cache is small, but each
    byte of it feeds far more arithmetic, so the usual advice that decoding waits for memory needs checking.

    ## What was timed?

    One decode step of the whole attention *module*: the query's up-projection,
    [both per-head products](mla_bmm.ipynb), the cache write, attention itself and the output projection. The
    first down-projection and all communication are left out. `isl` counts the tokens already cached, and
    fewer heads stand for tensor parallelism: 16 heads are one GPU of eight.
""")
sections.show_source(chapter)

# %%
cached = batch * (isl + 1)
say(f"""
    ## How long should it take?

    There are two things to read. The projections hold {count(WEIGHTS_PER_HEAD)} one-byte weights per head,
    or {amount(heads * WEIGHTS_PER_HEAD, "B")} for {count(heads, "head")}, whatever the batch. The cache holds
    {count(cached, "token")} at {count(CACHE_BYTES_PER_TOKEN)} bytes, or
    {amount(cached * CACHE_BYTES_PER_TOKEN, "B")}, whatever the heads. Each head spends
    {count(FLOPS_PER_HEAD_AND_TOKEN)} FLOPs on each cached token.
""")
sections.show_roofline(chapter)
if device := chapter.model.device:
    weights_ms = heads * WEIGHTS_PER_HEAD / device.memory_tb_per_s / 1e9
    cache_ms = cached * CACHE_BYTES_PER_TOKEN / device.memory_tb_per_s / 1e9
    pairs_ms = cached * heads * FLOPS_PER_HEAD_AND_TOKEN / device.tflops_16bit / 1e9
    say(f"""
        Pooling the work hides something. Only the projections run in FP8; attention runs in 16 bits, at a
        peak of {number(device.tflops_16bit)} TFLOP/s. Taken by itself, it needs {duration(cache_ms)} to read
        the cache and {duration(pairs_ms)} to do the arithmetic. Reading the weights comes on top, at
        {duration(weights_ms)}.
    """)

# %%
left, right = plots.figure(2, sharey=True)
wide = own[own.num_heads == heads]
every_other = np.unique(wide.batch_size)[:: 1 + (wide.batch_size.nunique() > 6)]
plots.curves(wide[wide.batch_size.isin(every_other)], "batch_size", x="isl", ax=left)
plots.curves(own[own.batch_size == batch], "num_heads", x="isl", ax=right)
for ax, column in ((left, "batch_size"), (right, "num_heads")):
    plots.legend(ax, column, loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
show_figure(
    left,
    f"{name_of(backend)} by batch size at {count(heads, 'head')} (left), and by heads at batch "
    f"{count(batch)} (right).",
    "Decode latency against sequence length on log axes, by batch size and by heads.",
)
floors = own.groupby("num_heads").latency.quantile(0.1)
say(f"""
    Notice how long the curves stay flat. With small batches, that floor is set by the heads: about
    {listed(f"{duration(floor)} with {count(width)}" for width, floor in floors.items())}. Of these rows,
    {percent((own.latency < 1.5 * own.num_heads.map(floors)).mean())} are within 1.5 times their floor. By the
    byte counts, the cache outweighs our weights only past
    {count(heads * WEIGHTS_PER_HEAD / CACHE_BYTES_PER_TOKEN, "token")} in the batch.
""")

# %% [markdown]
# ## What does a cached token cost?
#
# Take the longest step on each of the fullest curves, and divide the extra time by the extra tokens. The
# floor cancels, and what is left is the price of attention alone.

# %%
steps = own.groupby(["num_heads", "batch_size"])[["latency", "cached"]].diff()
is_full = own.cached >= 0.9 * own.groupby("num_heads").cached.transform("max")
is_full &= (steps.latency > 0) & (steps.cached * CACHE_BYTES_PER_TOKEN > 5e7) & (own.isl >= 1024)
token_ns = (1e6 * steps.latency / steps.cached)[is_full].groupby(own.num_heads).median().rename_axis("Heads")
prices = pd.DataFrame(
    {
        "ns per token": token_ns,
        "TB/s if 8-bit": CACHE_BYTES_PER_TOKEN / 2 / token_ns / 1e3,
        "TB/s if 16-bit": CACHE_BYTES_PER_TOKEN / token_ns / 1e3,
        "TFLOP/s": FLOPS_PER_HEAD_AND_TOKEN * token_ns.index / token_ns / 1e3,
    }
)
if prices.empty:
    say("This table has no caches large enough to tell.")
else:
    show_table(
        prices, f"One more cached token under {name_of(backend)}, and the rates that its cost implies."
    )
    rise = token_ns.iloc[-1] / token_ns.min()
    if len(prices) > 1:
        reading = "still waits for memory" if rise < 1.2 else "has probably run into arithmetic"
        say(f"""
            More heads read the same bytes, so while memory is the limit they are free. With
            {count(token_ns.index[-1], "head")} a token costs {times(rise)} the lowest price: at that width
            attention {reading}.
        """)

# %%
if len(prices) and chapter.model.device and shape["kv_cache_dtype"].startswith("fp8"):
    share = prices["TB/s if 16-bit"].max() / ideal.tb_per_s
    if share > 1.05:
        verdict = "A 16-bit cache cannot explain that, so here the law's byte count is too high."
    elif share > 0.7:
        verdict = "The second is what a good streaming kernel reaches, so **the timings point to 16 bits**."
    else:
        verdict = "Either is possible, so the timings cannot settle it."
    say(f"""
        ### Is the cache really FP8?

        The table's `kv_cache_dtype` says {code(shape["kv_cache_dtype"])}. If so, the best rate above is
        {percent(share / 2)} of the {chapter.gpu}'s bandwidth. With 16-bit values it is {percent(share)}.
        {verdict}
    """)
    if chapter.is_bundled:
        say("""
            The collector's source agrees: it writes the label as a constant and never asks for an FP8 cache.
            **The label is false.** Read these rows as a bf16 cache; they say nothing about an FP8 one.
        """)

# %%
if len(duel):
    ours, theirs = name_of(backend), name_of(rival)
    say(f"""
        ## {ours} or {theirs}?

        {name_of(usual)} is faster on **{percent(wins[usual])}** of the {count(len(duel), "shape")} that both
        ran, and in the median {ours} takes {against(duel.ratio.median())} {theirs}. At our shape,
        {ours} takes **{chapter.quote()}** and {theirs} takes **{chapter.quote(kernel_source=rival)}**.
    """)
    grid = duel[duel.num_heads == heads]
    if len(grid):
        # Clipped, so that one bad row cannot wash out the colours.
        shown = grid.assign(ratio=grid.ratio.clip(2 / 3, 3 / 2))
        ax = plots.heatmap(shown, "isl", "batch_size", "ratio", label=f"{backend} / {rival}")
        for cell, ratio in zip(ax.texts, grid.sort_values(["batch_size", "isl"]).ratio, strict=False):
            cell.set_text(f"{ratio:.2f}")
        show_figure(
            ax,
            f"{ours}'s time over {theirs}'s at {count(heads, 'head')}. In blue cells {ours} wins.",
            "A heat map of the ratio between two backends' latencies, by sequence length and batch size.",
        )
    line = grid[grid.batch_size == batch].set_index("isl").ratio
    if len(line) > 1:
        leader = ours if line.iloc[-1] < 1 else theirs
        crossover = wins_from(line if leader == ours else 1 / line) or line.index[-1]
        show_figure(
            plots.curves(chapter.like("isl", "kernel_source"), "kernel_source", x="isl"),
            f"The backends at batch {count(batch)} and {count(heads, 'head')}.",
            "Latency against sequence length, with a line for each backend.",
        )
        longest = grid.sort_values("isl").groupby("batch_size").ratio.last()
        clear = longest[(longest if leader == ours else 1 / longest) < 1 - 2 * TIE]
        start = (
            f"from {count(crossover, 'cached token')} on" if crossover > line.index[0] else "at every length"
        )
        say(f"""
            At batch {count(batch)}, **{leader} leads {start}**. Does that hold for other batches? At the
            longest length that each was timed, {leader} is more than {percent(2 * TIE, 0)} ahead for
            {count(len(clear))} of {count(len(longest), "batch size")}.
        """)
        if len(clear) < len(longest) / 2:
            say("""
                So there is no one crossover length. A backend chooses how to divide sequences among the
                GPU's cores, and we suspect that some batches simply divide better. Compare at the batch that
                you will run.
            """)
else:
    say("## Which backend?\n\nThe table has no shape under two backends, so it cannot say.")

# %% [markdown]
# To compare backends at a length of your own, ask for each. Where the intervals overlap, call it a tie.

# %% tags=["show-input"]
for source in backends:
    changes = {"kernel_source": source, "isl": 3000}
    print(source, ks.estimate(table, **shape | changes))

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# The module is several kernels in a row, so its law has two rooflines, one for the projections and one for
# attention, and adds them. Each can be limited by something different. `split` and `ramp` are not from first
# principles: we chose their forms to follow the floor of the book's own table.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "isl", "batch_size")
along = own.groupby(["num_heads", "batch_size"]).latency
spike = (own.latency / np.maximum(along.shift(), along.shift(-1))).dropna()
if len(spike) and spike.max() > 1.5:
    odd = own.loc[spike.idxmax()]
    say(f"""
        Not every miss is the law's. The row with {count(odd.num_heads, "head")}, batch
        {count(odd.batch_size)} and length {count(odd.isl)} is {times(spike.max())} the slower of its two
        neighbours, which looks like a disturbed run. It stays in the table, and the fit's robust loss gives
        it little weight.
    """)
say(f"""
    The larger risk lies outside the map. No batch here holds more than {count(own.cached.max(), "token")}
    with the new ones, or {amount(own.cached.max() * CACHE_BYTES_PER_TOKEN, "B")} of cache per layer, and all
    its sequences are equally long. Beyond that, estimates are labelled *extrapolated*.
""")

# %% [markdown]
# ## What to remember
#
# A step costs a floor, set by the heads, plus a price for each cached token. Splitting heads over GPUs lowers
# the floor, but every GPU still reads the whole cache.

# %%
show_thumb(
    wide,
    {"sequences": (wide.batch_size, "each"), "cached tokens in the batch": (wide.cached, "each")},
    f"{name_of(backend)} at {count(heads, 'head')}, up to {count(wide.batch_size.max(), 'sequence')} and "
    f"{count(wide.cached.max(), 'cached token')}",
)

# %%
by_heads, by_batch = {"num_heads": max(heads // 8, 1)}, {"batch_size": max(batch // 8, 1)}
exercise(
    1,
    f"You have more GPUs for these {count(batch, 'sequence')}. Give each GPU all the sequences and "
    f"{count(by_heads['num_heads'], 'head')}, or all the heads and "
    f"{count(by_batch['batch_size'], 'sequence')}?",
    f"""
    Splitting heads divides the weights and copies the cache:
    {amount(chapter.roofline(**by_heads).bytes, "B")} per GPU, in {chapter.quote(**by_heads)}. Splitting the
    batch does the opposite: {amount(chapter.roofline(**by_batch).bytes, "B")}, in
    {chapter.quote(**by_batch)}. The first takes
    {against(chapter.time_ms(**by_heads) / chapter.time_ms(**by_batch))} the second, before communication. It
    also needs {times(batch / by_batch["batch_size"])} the memory for the cache.
    """,
)
far = {"isl": 131_072}
far_ms = chapter.time_ms(**far)
exercise(
    2,
    "The sequences grow to 131,072 tokens each. Estimate one layer, and all 61 of DeepSeek-V3's.",
    f"""
    The batch now caches {amount(batch * far["isl"] * CACHE_BYTES_PER_TOKEN, "B")} per layer, and the estimate
    is {chapter.quote(**far)}: {number(1e6 * far_ms / batch / far["isl"])} ns per cached token, and
    {duration(61 * far_ms)} over all layers. Check first that it fits. All layers' caches come to
    {amount(61 * batch * far["isl"] * CACHE_BYTES_PER_TOKEN, "B")}.
    """,
)
