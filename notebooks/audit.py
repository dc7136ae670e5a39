# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Auditing a table
#
# Can you trust this table? A sweep runs unattended for hours, writes one number for each shape and records no
# spread. A fit or a lookup passes on whatever went wrong. We cannot measure again, but the shapes lie on a
# grid, so each row has neighbours that ran almost the same work, and a table can be held against itself.

# %% tags=["parameters"]
table = "mla_decode"  # the table to audit in full, beside the book's five: a bundled name, or a path
factor = 2.5  # how many times too slow or too fast a planted error is
share = 0.005  # the share of rows that get one

# %% tags=["show-input"]
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf

import kernelscale as ks
from kernelscale.analysis.audit import examine
from kernelscale.tables import BUNDLED

print(examine(table))  # ks.audit(table) gives the findings as a frame

# %% [markdown]
# ## One row, and its neighbours
#
# Alone, a wrong number looks harmless. Audit the five bundled tables, and draw MLA decode's first outlier on
# its *curve*, the shapes that differ from it only in length, beside the two nearest batch sizes.

# %% tags=["show-input"]
from kernelscale import plots
from kernelscale.publish.prose import show_figure

tables = {name: ks.load(name) for name in BUNDLED}
findings = pd.concat({name: ks.audit(rows) for name, rows in tables.items()})
mla = tables["mla_decode"]
odd = findings.loc["mla_decode"].query("check == 'outlier'").iloc[0]
near = mla[(mla.kernel_source == odd.kernel_source) & (mla.num_heads == odd.num_heads)]
near = near[near.batch_size.between(odd.batch_size / 2, odd.batch_size * 2)]
ax = plots.curves(near, "batch_size", ax=plots.figure(height=2.8))
ax.plot(odd.isl, odd.latency_ms, "ko", markersize=11, fillstyle="none")
show_figure(ax, "The flagged row is ringed.", "One point stands above three curves.")

# %%
from kernelscale.analysis.audit import checks, hardware, neighbours
from kernelscale.measurements.units import PLAUSIBLE
from kernelscale.publish.phrases import exercise, listed, tally, times
from kernelscale.publish.prose import code, count, duration, number, percent, say

say(f"It takes **{duration(odd.latency_ms)}**, where its neighbours suggest {duration(odd.expected_ms)}.")

# %% [markdown]
# The row has two witnesses: its own curve, and the curves beside it. Kernels have real bumps, where a tile
# size changes, but those show at the same size on the other curves, and the audit subtracts what they share.
# It fits no law, so no row is blamed for a law's mistake. Only a second measurement could prove a row wrong.
#
# ## What does the audit check?
#
# An *error* cannot be true. A *warning* may be, so measure it again. In a noisy table the limits for outliers
# and falls rise, and a fall that many curves share is listed once. Each GPU, framework and version in a file
# is audited apart, and nothing is deleted. For CI, [the command](../book/reference/commands.md#audit)
# `kernelscale audit` exits with 1 on an error, or on a warning too if you ask, and with 2 on an unread table.

# %%
say(f"""
    | Check | It flags |
    | :-- | :-- |
    | `invalid`, error | A latency that is zero, negative, infinite or empty. |
    | `impossible`, error | A row over {percent(hardware.TOLERANCE - 1, 0)} faster than the GPU's peak \
    arithmetic, memory or link allows. The first {count(hardware.CACHE_BYTES / 2**20)} MiB may come from L2. |
    | `unit`, warning | Many rows, or a whole curve, over {count(PLAUSIBLE[1])} times a launch plus the \
    roofline, or under {percent(PLAUSIBLE[0])} of it: perhaps microseconds or seconds. |
    | `duplicate`, warning | Runs of one shape that differ by over {percent(checks.CONFLICT_RATIO - 1)}. |
    | `outlier`, warning | A row over {neighbours.OUTLIER_RATIO}× from what its neighbours suggest. |
    | `fall`, warning | A row over {percent(neighbours.FALL_SHARE)} and \
    {count(1000 * neighbours.JITTER_MS)} µs faster than the next smaller shape. |
    | `hole`, note | A missing shape that most neighbouring curves have. |
    | `pooled`, note | Repeats of a shape that differ in a column of your own, which a fit would pool. |
""")

# %% tags=["show-input"]
counted = findings.groupby(level=0).check.value_counts().unstack(fill_value=0)
counted.reindex(list(tables), fill_value=0)

# %% [markdown]
# We read the outliers of `mla_bmm` as jitter in launching a very short kernel, so do not compare two such
# rows one against one. A fall that many curves share, as in `mamba2`, is probably the kernel's own behaviour.
#
# ## Why does MoE get faster with more tokens?
#
# More tokens are more work, so the time should not fall. Take each step along each curve of the MoE table,
# and keep those where it does. Noise would strew them evenly; flags that cluster have a cause. *EP* is the
# number of groups of GPUs that the experts are dealt into.

# %% tags=["show-input"]
moe = tables["moe"].sort_values("num_tokens")
curves = moe.groupby(list(moe.columns.drop(["num_tokens", "latency"])))
moe = moe.assign(curve=curves.ngroup(), fall=-100 * curves.latency.pct_change())
moe["Experts"] = (moe.moe_ep_size > 1).map({True: "EP > 1", False: "EP = 1"})
falls = moe.query("fall > 0")
ax = plots.figure(height=2.8)
sns.scatterplot(falls, x="num_tokens", y="fall", hue="Experts", s=12, lw=0, ax=ax)
plots.log_axes(ax, y=None).set(xlabel="Tokens after the step", ylabel="Fall (%)")
show_figure(ax, "Noise would not be so tidy.", "Large falls lie at the far left.")

# %%
flagged = moe.loc[findings.loc["moe"].query("check == 'fall'").row]
say(f"""
    The time falls by over 5% on {tally(moe.groupby("curve").fall.max() > 5)} curves. Of the steps that the
    audit flags, **{tally(flagged.moe_ep_size > 1)} have EP above 1, and none lies past
    {count(flagged.num_tokens.max(), "token")}**.
""")

# %% [markdown]
# The collector's source shows how. It draws a share of the tokens for each expert, and rounds. With very few
# tokens every share rounds to zero, and the remainder goes to the first experts, which all live on the first
# GPU. So the suspects are the rows *before* each fall: true timings of a routing that a model rarely has.
#
# ## Can a whole table be wrong?
#
# Every row of the MLA decode table says that its cache is `fp8`. If that were false, the rows would still
# agree, and a kernel that is too *slow* breaks no limit. So ask what the timings imply. A cached token holds
# 576 values, which an H200 reads, at its 4.8 TB/s, in 0.12 ns as FP8 and in 0.24 ns as 16 bits. Regress the
# time on the cached tokens, where they are many. A slope that ignores the heads is a wait for memory.


# %% tags=["show-input"]
def ns_per_token(rows, length="isl"):
    rows = rows.assign(cached=rows.batch_size * rows[length])
    rows = rows.query(f"cached > 1e5 and {length} >= 1024")
    return 1e6 * smf.ols("latency ~ cached + C(batch_size)", rows).fit().params.cached


slopes = mla.groupby(["num_heads", "kernel_source"]).apply(ns_per_token).unstack()
slopes.round(2)

# %%
from kernelscale.tables import has_collection

token_ns = slopes.iloc[:-1].stack().median()
say(f"""
    Below {slopes.index[-1]} heads the median slope is **{number(token_ns, 2)} ns**. That is
    {percent(0.24 / token_ns)} of the peak for 16 bits. For FP8, both backends would have to stall at
    {percent(0.12 / token_ns)}.
""")
if has_collection():
    control = ks.load("h200_sxm/sglang/mla_decode_kernel").query("num_heads in @slopes.index[:-1]")
    by_cache = control.groupby(["num_heads", "kv_cache_dtype"])
    known_ns = by_cache.apply(ns_per_token, "step").unstack().median()
    say(f"""
        As a control, the collection times the kernel alone on this GPU with both caches:
        {listed(f"{number(ns, 2)} ns with {code(label)}" for label, ns in known_ns.items())}.
        {"There FP8 is the slower, despite its fewer bytes." if known_ns.idxmax() == "fp8" else ""}
    """)

# %% [markdown]
# The collector's source settles it: it writes `fp8` as a constant, and never asks for such a cache. **The
# label is false**, and [our law](mla_decode.ipynb) counts two bytes a value. A clean audit says that a table
# agrees with itself and with the hardware's peaks, and nothing of its labels.
#
# ## Would the audit notice a bad row?
#
# Few findings could mean good tables or a blind audit. To tell which, make a few random rows slower or
# faster, audit the result, and repeat. A flag from any check counts. **We knew the five bundled tables when
# we chose the limits**, and last added the rule on shared falls, after seeing those of `mamba2`.

# %% tags=["show-input"]
from kernelscale.experiments.planting import planted_errors

subjects = tables if table in tables else tables | {"your table": ks.load(table)}
trials = []
for name, rows in subjects.items():
    seeds = range(6 if len(rows) < 5000 else 2)
    for size in {1.2, 1.5, 2, factor}:
        counts = planted_errors(rows, factor=size, share=share, seeds=seeds).sum()
        trials.append({"table": name, "factor": size, **counts})
trials = pd.DataFrame(trials).eval("recall = 100 * found / planted")
ax = plots.figure(height=2.8)
sns.lineplot(trials, x="factor", y="recall", hue="table", marker="o", ax=ax)
ax.set(xlabel="Times too slow or too fast", ylabel="Planted errors found (%)")
show_figure(ax, "A line for each table.", "Larger errors are found more often.")

# %%
pooled = trials.groupby("factor")[["found", "planted"]].sum().eval("found / planted")
asked = trials.query("factor == @factor")
slowed = mla.assign(latency=mla.latency.mask(mla.kernel_source == "flashinfer", 2.5 * mla.latency))
say(f"""
    At {factor:g}× the audit finds **at least {asked.recall.min():.0f}%** in each table, and flags at most
    {percent((asked.flagged / asked.others).max(), 2)} of the other rows, real findings included. Over all
    tables it finds {percent(pooled[2])} at 2×, {percent(pooled[1.5])} at 1.5× and {percent(pooled[1.2])} at
    1.2×; a point rests on at least {count(trials.planted.min(), "error")}. Make *every* `flashinfer` row
    2.5× slower, and MLA decode has {count(len(ks.audit(slowed)), "finding")}, against
    {len(findings.loc["mla_decode"])} before.
""")

# %% [markdown]
# So the audit has three blind spots:
#
# - **Small errors.** A lower limit would find more, along with more of the kernels' real bumps.
# - **Errors that the neighbours share,** such as a throttled GPU or a benchmark that times the wrong thing.
#   Work out a rate by hand, as above, or hold the table against another with `ks.compare`.
# - **Rows missing from the end of a curve.** Sweeps skip their largest shapes on purpose, and a crash there
#   looks the same.
#
# ## What does it find in the collection?
#
# `make sweep` runs the same audit on [every published table](collection.ipynb), and keeps the counts. Here
# are the findings of each check, and the number of tables that have any.

# %% tags=["show-input"]
from kernelscale.experiments.scorecard import published

swept = published("sweep").set_index("name")
flags = swept[["invalid", "impossible", "duplicate", "outlier", "fall"]]
swept["rate"] = flags.sum(axis=1) / swept.rows
pd.DataFrame({"findings": flags.sum(), "tables": (flags > 0).sum()})

# %%
too_fast = [
    f"{code(name)} ({count(row.impossible, 'row')}, up to {times(row.times_peak)} the peak)"
    for name, row in swept.query("impossible > 0").iterrows()
]
say(f"""
    The median table has {percent(swept.rate.median(), 2)} of its rows flagged, and {tally(swept.rate > 0.02)}
    have over 2%, most often of {code(swept.family[swept.rate > 0.02].mode()[0])}. Rows beat the hardware in
    {listed(too_fast) or "no table"}.
""")

# %% [markdown]
# We do not know how many of these flags are faults, and how many are a kernel's real quirks. A row that beats
# the hardware timed less work than its shape says, or ran in another precision. Older TensorRT-LLM attention
# benchmarks, for one, laid out the cache for keys alone. The package ships few old versions, so most tables
# with that defect are not among these: if you use an old checkout, audit it first.

# %%
exercise(
    1,
    "A kernel reads 40 MB in 6 µs on an H200, whose memory delivers 4.8 TB/s. Is the row impossible?",
    """
    No. The rate is 6.7 TB/s, but a benchmark that reads the same buffers again and again can keep so few
    bytes in the L2 cache. The row may still mislead: in a model, other layers evict those bytes, and reading
    them from memory takes at least 8.3 µs.
    """,
)
