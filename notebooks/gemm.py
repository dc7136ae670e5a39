# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
table = "h200_sxm/vllm/0.24.0/gemm"  # a name in the collection, or the path of your own table
m = 64  # tokens in the batch
n = 7168  # outputs on this GPU; the defaults are Llama-3.1-70B's gate and up projections over eight GPUs
k = 8192  # inputs on this GPU
gemm_dtype = "bfloat16"  # precision of the weights

# %%
import warnings

import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.dtypes import precision
from kernelscale.kernels.gemm import TILE
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import against, amount, exercise, listed, times, wins_from
from kernelscale.publish.prose import code, count, duration, number, percent, say, show_figure, show_table
from kernelscale.publish.thumb import show_thumb
from kernelscale.tables.collection import is_name

warnings.simplefilter("ignore", ks.KernelscaleWarning)  # the note under "What was timed?" gives them
chapter = open_chapter(table, "gemm", fit_like=["gemm_dtype"], m=m, n=n, k=k, gemm_dtype=gemm_dtype)
rows, shape, ideal = chapter.rows, chapter.shape, chapter.roofline()
n, k, dtype = shape["n"], shape["k"], shape["gemm_dtype"]
weight_bytes = n * k * precision(dtype).stored_bytes
name = f"a {count(k)} × {count(n)} layer"
if (n, k) == (7168, 8192):
    name = "Llama-3.1-70B's gate and up projections at TP8"
curve = chapter.like("m", "kernel_source").groupby("m").latency.min()
floor_ms, token_ms = curve.loc[:16].median(), (curve / curve.index).loc[2048:].median()
knee = floor_ms / token_ms  # NaN unless both ends of the curve were measured
title = f"GEMM: {count(m, 'token')} through {name} take {chapter.headline()}"
if np.isfinite(knee):
    title = f"GEMM: arithmetic takes over at about {count(float(f'{knee:.2g}'), 'token')}"

# %%
say(f"""
    # {title}

    A linear layer reads all its weights, whether it serves one token or a thousand. How many tokens can
    share that read before they have to pay for their own arithmetic?

    The layer is a *general matrix multiplication*, or GEMM: $m$ tokens, each $k$ wide, times a matrix of
    $k × n$ weights. We follow {name}, with $k$ = {count(k)} and $n$ = {count(n)} on each GPU.

    ## What was timed?

    One linear layer on one GPU, replayed from a CUDA graph. Tokens arrive in 16 bits, so a quantised layer's
    time includes quantising them. The benchmark rotates among a few copies of the weights, which makes it
    harder for the GPU's cache to keep them. There is no communication.
""")
sections.show_source(chapter, described=is_name(table))

# %%
say(f"""
    ## How long should it take?

    The weights are {amount(weight_bytes, "B")} in {code(dtype)}, and are read once. Each token multiplies and
    adds every one of them, for $2nk$ FLOPs, and moves its own input and output. For {count(m, "token")}:
""")
sections.show_roofline(chapter)

# %%
ridge = ideal.tflops / ideal.tb_per_s * precision(dtype).stored_bytes / 2
say(f"""
    ## At which batch does it turn compute-bound?

    A call is *memory-bound* while moving bytes takes longer than the arithmetic, and *compute-bound* after.
    With $w$ bytes to a weight, the two are equal when $nkw$ ÷ bandwidth = $2mnk$ ÷ FLOP rate. The layer's
    size cancels. At the rates above, and leaving out the tokens' own traffic, that is
    **{count(ridge, "token")}** for any large layer.
""")
left, right = plots.figure(2)
sizes = np.geomspace(curve.index[0], curve.index[-1], 80).round()
left.plot(curve, "o", color=plots.colour("measured"), markersize=3.5, label="Measured")
left.plot(sizes, [chapter.roofline(m=size).ideal_ms for size in sizes], "k--", lw=1, label="By hand")
plots.legend(plots.log_axes(left)).set(xlabel=plots.axis_name("m"), ylabel="Latency")
layers = chapter.like("m", "n", "kernel_source")
widths = layers.n.drop_duplicates().sort_values()
layers = layers[layers.n.isin([*widths.iloc[:: max(len(widths) // 3, 1)], n])]
plots.curves(layers.assign(tflops=layers.flops / layers.latency / 1e9), "n", x="m", y="tflops", ax=right)
right.axhline(ideal.tflops, color="black", linestyle="--", linewidth=1)
right.set_ylabel("Useful arithmetic (TFLOP/s)")
show_figure(
    left,
    f"Left: our layer beside the hand estimate. Right: the rate of layers with {count(k)} inputs; the dashed "
    f"line is {number(ideal.tflops)} TFLOP/s.",
    "Latency against tokens on log axes, beside the roofline, and achieved TFLOP/s by layer width.",
)
if np.isfinite(knee):
    say(f"""
        Look at the two ends of the left panel. Up to 16 tokens the call takes about {duration(floor_ms)},
        which reads the weights at {number(weight_bytes / floor_ms / 1e9)} TB/s. From 2,048 on, each token
        costs {duration(token_ms)}, which is {number(2 * n * k / token_ms / 1e9)} TFLOP/s. Those two lines
        cross at **{count(knee, "token")}**. Well below that, another token is nearly free. Well above it, a
        larger batch only makes everyone wait longer.
    """)
if layers.n.nunique() > 1:
    best = (layers.flops / layers.latency / 1e9).groupby(layers.n).max()
    say(f"""
        The right panel shows what "large layer" hides. With {count(best.index[0], "output")}, the best batch
        reaches {percent(best.iloc[0] / ideal.tflops)} of the dashed line; with {count(best.index[-1])},
        {percent(best.iloc[-1] / ideal.tflops)}. A narrow layer does little arithmetic for each byte of input.
    """)

# %%
say(f"""
    ## What does one more token cost?

    A kernel cuts its output into *tiles*, often {TILE} tokens tall, and computes a whole tile even for one
    token. So {TILE + 1} tokens may cost as much as {2 * TILE}. The library may also pick another kernel when
    the size changes. To see both, we compare each multiple of {TILE} with the very next size.
""")
large = rows[(rows.n >= min(n, 4096)) & (rows.k >= min(k, 4096))]
fastest = large.groupby(["gemm_dtype", "n", "k", "m"], as_index=False).latency.min()
steps = fastest[fastest.m % TILE == 0].merge(
    fastest.assign(m=fastest.m - 1), on=["gemm_dtype", "n", "k", "m"], suffixes=("", "_next")
)
steps["ratio"] = steps.latency_next / steps.latency
if steps.empty:
    say("The table has no such pair, so it cannot say.")
else:
    ax = plots.curves(steps, "gemm_dtype", x="m", y="ratio")
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set_ylabel("Time at m + 1 / time at m")
    show_figure(
        ax,
        f"The price of one more token, in layers of at least {count(min(k, 4096))} × {count(min(n, 4096))}. "
        "Lines are medians over layers; bands hold the middle 80%.",
        "The ratio of latency at one token past a tile to latency at the tile, against tokens, by precision.",
    )
    jumps = steps.groupby(["gemm_dtype", "m"]).ratio.median()
    jumpy, edge = jumps.idxmax()
    own = f"In {code(dtype)} no median step exceeds {times(jumps[dtype].max())}." if dtype in jumps else ""
    say(f"""
        The largest step is in {code(jumpy)}: {count(edge + 1, "token")} take **{against(jumps.max())}**
        {count(edge)}. {own * (jumpy != dtype)} The table cannot tell a wasted tile from a change of kernel.
        Either way, if you choose the batch, stop at such an edge and not just past it.
    """)

# %%
late = steps[steps.m > 1000]
if len(late):
    say("""
        ### What the estimate does with the step

        Below 1,000 tokens the law steps at each tile, and charges extra for a batch that is no multiple of 4.
        Above, it spreads each step over several tokens and averages that charge, so that a search over batch
        sizes meets no cliff. It then cannot match both sides of an edge.
    """)
    jumpy = late.groupby("gemm_dtype").ratio.median().idxmax()
    costs = []
    for one in dict.fromkeys([dtype, jumpy]):
        model = chapter.model if one == dtype else ks.cached_fit(table, gemm_dtype=one, calibrate=False)
        for place, past in (("on the edge", 0), ("one token past", 1)):
            part = large[(large.gemm_dtype == one) & (large.m % TILE == past) & (large.m - past).isin(late.m)]
            if len(part):
                error = model.predict(part[list(shape)]).latency_ms / part.latency - 1
                costs.append((one, place, len(part), error.median(), error.abs().quantile(0.9)))
    costs = pd.DataFrame(costs, columns=["Precision", "Size", "Rows", "Median error", "Nine in ten within"])
    show_table(
        costs,
        "The estimate's error in those layers above 1,000 tokens, in sample. Negative is too short a time.",
        formats={"Median error": percent, "Nine in ten within": percent},
    )
    worst = costs.loc[costs["Nine in ten within"].idxmax()]
    say(f"""
        The cost is highest in {code(worst.Precision)}, {worst.Size}, where one row in ten is more than
        **{percent(worst["Nine in ten within"])}** off, although the fit saw it. For a size that is in the
        table, read `measured_ms`, which keeps the step.
    """)

# %% [markdown]
# Each answer carries the estimate and, if there is one, the measurement. Selecting one precision keeps the
# fit of a large table quick.

# %% tags=["show-input"]
model = ks.cached_fit(table, **chapter.only)  # e.g. gemm_dtype="fp8"
batches = [256, 257, 1024, 1025, 1100]
found = model.predict(pd.DataFrame(shape | {"m": batches}))

# %%
answers = {
    "Tokens": batches,
    "Measured": found.measured_ms,
    "Estimate": found.latency_ms,
}
answers["90% interval"] = found.low_ms.map(duration) + " to " + found.high_ms.map(duration)
show_table(
    pd.DataFrame(answers | {"Basis": found.basis}),
    f"Our layer in {code(dtype)}.",
    formats={"Measured": duration, "Estimate": duration},
)

# %%
say("## Which FP8, and does it help?")
narrow = [one for one in rows.gemm_dtype.unique() if one.startswith("fp8")]
gains = {one: chapter.pairs({"gemm_dtype": one}, {"gemm_dtype": "float16"}) for one in narrow}
gains = {one: pairs for one, pairs in gains.items() if len(pairs)}
if gains:
    say("""
        FP8 halves the bytes and, where the GPU supports it, doubles the peak arithmetic. So on paper both
        ends of the curve are twice as fast, and the bend stays where it was. Formats differ in how finely
        they rescale: `fp8_block` keeps a scale for each block of 128 × 128 weights, and `fp8` far fewer.
    """)
    pairs = pd.concat(gains, names=["gemm_dtype"]).reset_index(level=0).reset_index(drop=True)
    pairs["weights"] = 2 ** np.log2(pairs.n * pairs.k).round()
    ours = pairs[(pairs.n == n) & (pairs.k == k)]
    left, right = plots.figure(2)
    plots.curves(ours if len(ours) else pairs, "gemm_dtype", x="m", y="ratio", ax=left)
    by_size = pairs.groupby(["gemm_dtype", "weights"], as_index=False).ratio.median()
    plots.curves(by_size, "gemm_dtype", x="weights", y="ratio", ax=right).set_xlabel("Weights (n × k)")
    for ax in (left, right):
        ax.axhline(1, color="black", linewidth=0.8)
        ax.set_ylabel("Speed-up over 16 bits")
    sections.share_legend(right)
    show_figure(
        left,
        f"Above the black line, FP8 is faster. Left: {'our layer' if len(ours) else 'all layers'}. Right: "
        "the median over all batches, by the layer's size.",
        "The speed-up of each FP8 format over 16 bits, against tokens and against the number of weights.",
    )
    for one, own in by_size.groupby("gemm_dtype"):
        start = wins_from(1 / own.set_index("weights").ratio)
        verdict = f"pays from about {number(start / 1e6, 2)} million weights" if start else "does not pay"
        here = ours[ours.gemm_dtype == one].set_index("m").ratio.sort_index()
        ends = "" if here.empty else (
            f"Our layer's speed-up is {times(here.iloc[0])} at {count(here.index[0], 'token')} and "
            f"{times(here.iloc[-1])} at {count(here.index[-1])}."
        )  # fmt: skip
        say(f"""
            In the median, **{code(one)} {verdict}**. It is slower than 16 bits in
            {percent((gains[one].ratio < 1).mean())} of {count(len(gains[one]), "pair")}. {ends}
        """)
    tiny = rows[(rows.m <= 16) & (rows.n * rows.k <= 2**20)].groupby("gemm_dtype").latency.median()
    if len(tiny) > 1:
        say(f"""
            Small products show the fixed cost. With up to 16 tokens and a million weights, the median
            call takes {listed(f"{duration(time)} in {code(one)}" for one, time in tiny.items())}. Quantising
            the input is one more kernel, which could explain a few microseconds. A much higher floor may be
            the benchmark's own, so time it in your server before you rule a format out.
        """)
else:
    say("The table has no shape in both FP8 and 16 bits, so it cannot say.")

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# A flat stretch and a climb need two slopes, and a power law has one. The law is the hand estimate with
# fitted rates: a launch, then the slower of memory and arithmetic, with tokens rounded up to whole tiles.
# `realignment` and `misalignment` are the charge for a batch that is no multiple of 4.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "k", "n")

# %% [markdown]
# The law knows one tile size, while a library chooses among many kernels for each shape. Tiles also run in
# *waves* over the GPU's cores, and the last wave may be nearly empty. The correction follows the number of
# output tiles, so it can learn those waves from similar layers. Trust the law least for a very narrow layer
# with a very long input, which a library can split along that input.
#
# ## What to remember
#
# Take the longer of reading the weights and doing the arithmetic, and add a launch.

# %%
own = chapter.kernel_rows
roomy = own[(own.n >= 4096) & (own.k >= 4096)]
valid = f"{code(dtype)} layers of at least 4,096 × 4,096"
few, many = roomy[roomy.m <= ridge / 2], roomy[roomy.m >= 2 * ridge]
show_thumb(few, {"bytes": (few.bytes, "byte")}, f"{valid}, up to {count(ridge / 2, 'token')}")
show_thumb(many, {"2·m·n·k": (many.flops, "FLOP")}, f"{valid}, from {count(2 * ridge, 'token')} up")

# %%
exercise(
    1,
    f"The batch grows from {count(m)} to {count(16 * m, 'token')}. What happens to the cost of a token?",
    f"""
    By hand, the arithmetic goes from {duration(ideal.compute_ms)} to {duration(16 * ideal.compute_ms)}, and
    the traffic from {duration(ideal.memory_ms)} to {duration(chapter.roofline(m=16 * m).memory_ms)}. The call
    takes {chapter.quote(m=16 * m)}. A token costs {duration(chapter.time_ms(m=16 * m) / 16 / m)} where it
    cost {duration(chapter.time_ms() / m)}.
    """,
)
half = max(n // 2, 1)
exercise(
    2,
    f"You split the layer over twice as many GPUs, so that each has {count(half, 'output')}. Is it twice as "
    "fast?",
    f"""
    The weights and the arithmetic halve, but the launch and the input do not. The call takes
    {chapter.quote(n=half)} against {chapter.quote()}, a gain of
    {times(chapter.time_ms() / chapter.time_ms(n=half))}. That is before the GPUs
    [combine their results](collectives.ipynb).
    """,
)
