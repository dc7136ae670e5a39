# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # GEMM
#
# A linear layer reads all its weights, whether it serves one token or a thousand. How many tokens can share
# that read, and what does one more cost? The layer is a *general matrix multiplication*, or GEMM: $m$ tokens,
# each $k$ wide, times $k × n$ weights. The sums by hand are for the default layer on an H200; the cells
# follow the parameters.

# %% tags=["parameters", "needs-collection"]
table = "h200_sxm/vllm/0.24.0/gemm"  # a name in the collection, or the path of your own table
m = 64  # tokens in the batch
n = 7168  # outputs on this GPU; the defaults are Llama-3.1-70B's gate and up projections over eight GPUs
k = 8192  # inputs on this GPU
gemm_dtype = "bfloat16"  # precision of the weights

# %% [markdown]
# ## What was timed?
#
# One linear layer on one GPU, replayed from a CUDA graph. Tokens arrive in 16 bits, so a quantised layer's
# time includes quantising them. The benchmark rotates among a few copies of the weights, which makes it
# harder for the GPU's cache to keep them. There is no communication.

# %% tags=["show-input"]
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf

import kernelscale as ks
from kernelscale.measurements import prepare

measured = prepare(ks.load(table, family="gemm"))
rows = measured.rows  # each shape once, with its latency in ms
rows[["gemm_dtype", "m", "n", "k", "latency"]].head(3)

# %%
from kernelscale import plots
from kernelscale.analysis.curves import nearest_shape
from kernelscale.dtypes import precision
from kernelscale.labels import rows_like
from kernelscale.publish.phrases import against, exercise, tally, times
from kernelscale.publish.prose import code, count, duration, number, percent, say, show_figure, show_table
from kernelscale.publish.source import say_source

nearest = nearest_shape(rows, {"m": m, "n": n, "k": k, "gemm_dtype": gemm_dtype})
shape = nearest.shape
n, k, gemm_dtype = shape["n"], shape["k"], shape["gemm_dtype"]
say_source(measured, nearest.note)

# %% [markdown]
# ## When does it turn compute-bound?
#
# Our 8,192 × 7,168 weights are 117 MB, which take 24.5 µs to read at 4.8 TB/s. A token multiplies and adds
# each of them: 117 MFLOP, or 0.119 µs at 989 TFLOP/s. The two are equal at 206 tokens, the *ridge*. Below it
# the call is *memory-bound*, and above it *compute-bound*. The layer's size cancels, and so does FP8, which
# halves the bytes and doubles the arithmetic's rate. Do the measurements bend there?

# %% tags=["show-input"]
layer = rows.query("n == @n and k == @k")
layer = layer.groupby(["gemm_dtype", "m"], as_index=False).latency.min()
style = {"hue": "gemm_dtype", "palette": plots.palette(layer.gemm_dtype)}
ax = sns.lineplot(layer, x="m", y="latency", ax=plots.figure(), **style)
plots.legend(plots.log_axes(ax), "Precision").set(xlabel="Tokens", ylabel="Latency")
show_figure(ax, "One layer, as measured.", "Latency against tokens: flat, then rising.")

# %% [markdown]
# Each end should follow one count. Take all the *large* layers, of at least 4,096 × 4,096, and regress the
# flat end on the gigabytes of weights, and the steep end on the arithmetic. One over a slope is a rate,
# and the flat end's intercept is the launch.

# %% tags=["show-input"]
large = rows.query("n >= 4096 and k >= 4096")
own = rows_like(large, {"gemm_dtype": gemm_dtype}).eval("tflop = 2 * m * n * k / 1e12")
own["gigabytes"] = own.n * own.k * precision(gemm_dtype).stored_bytes / 1e9
fits = {}
for work, end in {"gigabytes": own[own.m <= 16], "tflop": own[own.m >= 2048]}.items():
    if (end.n * end.k).nunique() >= 3:
        weights = end.latency**-2  # relative errors
        fits[work] = smf.wls(f"latency ~ {work}", end, weights=weights).fit()
        print(fits[work].summary().tables[1])

# %%
rates = {"gigabytes": "not identified", "tflop": "not identified"}
for work, fit in fits.items():
    unit, scale, name = ("byte", 1, "TB/s") if work == "gigabytes" else ("FLOP", 1e3, "TFLOP/s")
    rate = scale / fit.params[work]
    peak = measured.device.peak_rate(unit, gemm_dtype) if measured.device else float("inf")
    if fit.params[work] > fit.bse[work] and rate <= peak:
        share = f", {percent(rate / peak)} of the peak" if measured.device else ""
        rates[work] = f"{number(rate)} {name}{share}"
curve = layer[layer.gemm_dtype == gemm_dtype].set_index("m").latency
floor_ms, token_ms = curve.loc[:16].median(), (curve / curve.index).loc[2048:].median()
say(f"The rate of reading is {rates['gigabytes']}. That of arithmetic is {rates['tflop']}.")
if floor_ms / token_ms > 0:  # both ends were measured
    say(f"""
        Our {count(k)} × {count(n)} layer takes {duration(floor_ms)} up to 16 tokens, and {duration(token_ms)}
        a token from 2,048 on. Those lines cross at **{count(floor_ms / token_ms, "token")}**, its *knee*.
    """)

# %% [markdown]
# Well below the knee, another token is nearly free. Well above it, a larger batch only makes everyone wait.
#
# ## What does one more token cost?
#
# A kernel cuts its output into *tiles*, such as 64 or 128 tokens tall, and computes a whole tile for one
# token. The library may also pick another kernel when the size changes. The benchmark times round batches and
# the very next size, so we can look. Draw the same layer on linear axes, and divide across all large ones.

# %% tags=["show-input"]
near = layer.query("m <= 1025 or m == m.min()")
ax = sns.lineplot(near, x="m", y="latency", ax=plots.figure(), **style)
plots.legend(ax, "Precision").set(xlabel="Tokens", ylabel="Latency (ms)", ylim=0)
show_figure(ax, "Lines join the measured batches.", "Latency jumps past round sizes.")

by_batch = large.pivot_table("latency", ["gemm_dtype", "n", "k"], "m", "min")
edges = [m for m in (64, 128, 192, 256, 512, 1024) if {m, m + 1} <= set(by_batch)]
steps = pd.DataFrame({m: by_batch[m + 1] / by_batch[m] for m in edges})

# %%
if edges:
    steps = steps.groupby("gemm_dtype").median()
    jumpy, edge = steps.stack().idxmax()
    show_table(
        steps.rename(columns=lambda edge: f"{edge:,} to {edge + 1:,}").T.rename_axis("Tokens"),
        "The time after one more token, over the time before, in the median large layer.",
        formats=dict.fromkeys(steps.index, times),
    )
    jump = against(steps.loc[jumpy, edge])
    say(f"The largest step is in {code(jumpy)}: **{count(edge + 1, 'token')} take {jump} {count(edge)}**.")
else:
    jumpy = gemm_dtype
    say("The table has no large layer on both sides of such an edge, so it cannot say.")

# %% [markdown]
# Timings cannot tell a wasted tile from a change of kernel. Either way, if you set a limit on the batch, put
# it on such an edge and not just past it.
#
# ## A law for any layer
#
# Our [law](laws.ipynb) is the sum by hand with fitted rates: a launch, then the slower of memory and
# arithmetic. A table does not say which tile the library chose, so the law has a padding term for tiles of
# 64, 128 and 256 tokens, and the fit decides how much each counts.
#
# It also counts *waves*. Each of an H200's 132 multiprocessors works on one tile at a time. With 512 tokens
# and 4,096 outputs there are 4 × 32 = 128 tiles of 128 × 128, which is one wave. The 513th token makes 160
# tiles and a second wave, in which 104 multiprocessors idle. Trust the law least for a very narrow layer with
# a very long input, which a library can split along that input.

# %% tags=["show-input"]
only = ["gemm_dtype"] if rows.gemm_dtype.nunique() > 1 else []  # a part fits sooner
model = ks.cached_fit(table, **dict.fromkeys(only, gemm_dtype))
print(model.estimate(**shape))

# %% [markdown]
# The estimate therefore steps at the edges of tiles. Here is our layer on both sides of two edges, in the
# precision with the largest step. Where the table has your exact size, `measured_ms` gives its measurement.

# %%
from kernelscale.publish.laws import fold_law
from kernelscale.publish.results import record_estimate

record_estimate(model, shape)
sides = pd.DataFrame({"m": [256, 257, 1024, 1025], "n": n, "k": k, "gemm_dtype": jumpy})
jumpy_model = ks.cached_fit(table, calibrate=False, **dict.fromkeys(only, jumpy))
answers = jumpy_model.predict(sides, warn=False)
sides = pd.DataFrame({"Tokens": sides.m, "Measured": answers.measured_ms, "Estimate": answers.latency_ms})
show_table(sides, f"In {code(jumpy)}, in sample.", formats={"Measured": duration, "Estimate": duration})
fold_law(model, **shape)

# %% [markdown]
# ### Can it foresee a step that it has not seen?
#
# We hid the sizes one token past a multiple of 64, in tables that did not guide the law. The first test
# hides every other such size in turn. The second hides them all, so that the fit has never seen a step. The
# third hides every third size of any kind. The law *without steps* has tiles of 64 only, and no waves.

# %% tags=["show-input"]
from kernelscale.experiments.scorecard import published

edge_scores = published("edges")  # python -m benchmarks.edges writes it
edge_errors = edge_scores.pivot_table("mean", "holdout", "method") / 100

# %%
TESTS = {"edges": "Half of the edges", "all edges": "All edges", "gaps": "Any size"}
METHODS = {"kernelscale": "Ours", "without steps": "Without steps", "aiconfigurator": "AIConfigurator"}
shown = edge_errors.loc[list(TESTS), list(METHODS)].rename(index=TESTS, columns=METHODS)
show_table(
    shown.rename_axis("Hidden"),
    f"Mean held-out error, averaged over {count(edge_scores.table.nunique(), 'table')}.",
    formats=dict.fromkeys(shown, lambda error: percent(error, 1)),
)
by_table = edge_scores.query("holdout == 'edges'").pivot_table(["mean", "p90"], "table", "method")
blind = edge_scores.query("holdout == 'all edges'").pivot_table("mean", "table", "method")
kept = by_table["mean", "kernelscale"] / by_table["mean", "without steps"]
say(f"""
    With half of the edges hidden, our error is {percent(kept.min())} to {percent(kept.max())} of the error
    without steps, depending on the table. With all edges hidden, ours is the larger error in
    {tally(blind["kernelscale"] > blind["without steps"])} tables. A library can also change its kernel at an
    edge, which no count foresees: with half hidden, one row in ten of the median table is off by over
    {percent(by_table["p90", "kernelscale"].median() / 100)}.
""")

# %% [markdown]
# ## What carries over?
#
# `make bench` takes the same measures in every GEMM table of [the collection](collection.ipynb). Each dot is
# one table's median large layer, whatever the parameters above.

# %% tags=["show-input"]
from kernelscale.devices import find_device

counted = published("findings_gemm")
knees = counted.query("finding == 'knee in tokens' and case == 'bf16'")
peaks = [find_device(gpu) for gpu in knees.gpu]
over_ridge = knees.ratio / [gpu.tflops_16bit / gpu.memory_tb_per_s for gpu in peaks]
cliffs = counted.query("finding == 'one more token in fp8'")
ax = plots.ratios(cliffs, y="case", hue="framework")
ax.set(xlabel="Time after one more token, over the time before", ylabel="Tokens")
show_figure(ax, "The steps in `fp8`.", "A dot for each table, at seven edges.")

# %%
ratio = counted.set_index(["finding", "case", "gpu", "framework"]).ratio.sort_index()
fp8, wide = (ratio[f"one more token in {dtype}", "256 to 257"] for dtype in ("fp8", "bf16"))
hopper = fp8.loc[["h100_sxm", "h200_sxm"], ["sglang", "vllm"]]
padded, gain = ratio["speed-up of padding in fp8", "257 to 512"], ratio["fp8 over 16 bits, up to 32 tokens"]
say(f"""
    - **In 16 bits the knee is within 20% of the ridge by hand in {tally((over_ridge - 1).abs() <= 0.2)}
      tables.** Real kernels miss both peaks, and the two shortfalls largely cancel.
    - **The 257th token adds over 5% in {tally(fp8 > 1.05)} tables in `fp8`**, and {tally(wide > 1.05)} in 16
      bits. The medians are {percent(fp8.median() - 1)} and {percent(wide.median() - 1)}.
    - On Hopper GPUs under vLLM and SGLang, `fp8` takes {times(hopper.min())} to {times(hopper.max())} as long
      at 257 tokens as at 256. There, **512 tokens take less time than 257** in
      {tally(padded[hopper.index] > 1)} tables; elsewhere, in {tally(padded.drop(hopper.index) > 1)}.
    - Up to 32 tokens, `fp8` beats 16 bits in {tally(gain["from 64M weights"] > 1)} tables for layers of over
      64 million weights, and in only {tally(gain["under 4M weights"] > 1)} under 4 million.
""")

# %% [markdown]
# Quantising the input is one more kernel, which a small layer cannot repay; [FP8](fp8.ipynb) has more. A
# floor far above that of 16 bits may be the benchmark's own, so time a format in your server before you rule
# it out.
#
# ## Our model
#
# A block of Qwen3-32B has four GEMMs. On each of two H200s they hold 244 MB in FP8, or 51 µs of reading. A
# decode step has one token for each of our 32 users, far below the ridge. So the arithmetic is nearly free,
# and what we pay beyond those 51 µs is mostly four launches and the shortfall from the peak.

# %% tags=["show-input"]
from kernelscale.experiments.example import decode_kernels
from kernelscale.tables import has_collection

if has_collection():
    gemms = decode_kernels().query("group in ['projections', 'MLP']")
    shown = pd.DataFrame({"Time": gemms.latency_ms, "Basis": gemms.basis})
    show_table(shown.rename_axis("GEMM"), formats={"Time": duration})
    say(f"**A block's GEMMs take {duration(gemms.latency_ms.sum())}.**")

# %% [markdown]
# A *transferred* width is one that the table lacks. These times are a little under the table's, because a
# server quantises a GEMM's input inside another kernel, and so saves a launch.
#
# All 32 users share those reads. Next is the kernel in which they share nothing:
# [decode attention](decode_attention.ipynb).

# %%
whole_ms, half_ms = (model.estimate(**shape | {"n": width}).latency_ms for width in (n, max(n // 2, 1)))
exercise(
    1,
    f"You split our layer over twice the GPUs. At {count(m, 'token')}, is it twice as fast?",
    f"""
    The weights and the arithmetic halve, but the launch and the input do not. The estimate goes from
    {duration(whole_ms)} to {duration(half_ms)}, or {times(whole_ms / half_ms)} as fast. That is before the
    GPUs [combine their results](collectives.ipynb).
    """,
)
