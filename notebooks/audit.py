# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "mla_decode"  # the table to audit in full, beside the book's five: a bundled name, or a path
factor = 2.5  # how many times too slow or too fast a planted error is
share = 0.005  # the share of rows that get one

# %%
import pandas as pd
import seaborn as sns
from matplotlib.ticker import PercentFormatter

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.audit import checks, examine, hardware, neighbours
from kernelscale.devices import find_device
from kernelscale.experiments.planting import planted_errors
from kernelscale.experiments.scorecard import published
from kernelscale.kernels.mla_decode import CACHE_BYTES_PER_TOKEN
from kernelscale.publish.phrases import amount, exercise, listed, times
from kernelscale.publish.prose import (
    code,
    count,
    duration,
    number,
    percent,
    say,
    show_figure,
    show_table,
    text,
)
from kernelscale.tables import BUNDLED, has_collection
from kernelscale.units import PLAUSIBLE

tables = {name: ks.load(name) for name in BUNDLED}
audits = {name: examine(rows) for name, rows in tables.items()}
found = {name: result.findings for name, result in audits.items()}
all_rows = sum(map(len, tables.values()))
suspects = sum(result.count("warning") for result in audits.values())
errors = sum(result.count("error") for result in audits.values())


def ring(ax, x, latency_ms):
    ax.scatter(x, latency_ms, s=110, facecolors="none", edgecolors="black", linewidths=1.1, zorder=5)


# %%
mla = tables["mla_decode"]
odd = found["mla_decode"].query("check == 'outlier'").iloc[0]
say(f"""
    # The audit flags {count(suspects)} of {count(all_rows)} rows, and misses a false label

    Can I trust this table? A sweep runs unattended for hours, writes one number per shape and records no
    spread. A fit or a lookup will pass on whatever went wrong during those hours.

    We cannot measure again, but a table can be held against itself. Its shapes lie on a grid, so each row has
    neighbours that ran almost the same work. This chapter uses them to find what is wrong in the book's five
    tables, and then tests the method on errors that we plant ourselves.

    ## One row, and its neighbours

    In the MLA decode table, the backend {code(odd.kernel_source)} takes **{duration(odd.latency_ms)}** for
    {count(odd.batch_size, "sequence")} of {count(odd.isl, "token")} with {count(odd.num_heads, "head")}.
    Alone, that number looks harmless.
""")
near = mla[(mla.kernel_source == odd.kernel_source) & (mla.num_heads == odd.num_heads)]
ax = plots.curves(near[near.batch_size.between(odd.batch_size / 2, odd.batch_size * 2)], "batch_size")
ring(ax, odd.isl, odd.latency_ms)
show_figure(
    ax,
    "The flagged row (ringed), on its own curve and beside the two nearest batch sizes.",
    "Three nearly flat latency curves. One point near the left stands far above all of them.",
)
say(f"""
    Notice that it has two kinds of witness. Its own *curve*, the shapes that differ from it only in length,
    is flat on both sides. And the neighbouring curves have no bump at that length. Together they suggest
    {duration(odd.expected_ms)}, so the row is **{times(odd.latency_ms / odd.expected_ms)} too slow**. We
    suspect a disturbed run; only a second measurement could prove it.

    The second witness matters. Kernels have real bumps, where a tile size changes, but those show at the same
    size on the neighbouring curves too. The audit subtracts what the curves share. It fits no law, so a row
    is never blamed for a law's mistake.

    ## What does the audit check?

    | Check | Severity | It flags |
    | :-- | :-- | :-- |
    | `invalid` | error | A latency that is zero, negative, infinite or empty. |
    | `impossible` | error | A row over {percent(hardware.TOLERANCE - 1, 0)} faster than the GPU's peak \
    arithmetic, memory or link allows. The first {count(hardware.CACHE_BYTES / 2**20)} MiB may come from the \
    L2 cache. |
    | `unit` | warning | Many rows, or a whole curve, over {count(PLAUSIBLE[1])} times a launch plus the \
    roofline, or under {percent(PLAUSIBLE[0])} of it: perhaps microseconds or seconds. |
    | `duplicate` | warning | Runs of one shape that differ by over {percent(checks.CONFLICT_RATIO - 1)}. |
    | `outlier` | warning | A row over {neighbours.OUTLIER_RATIO}× from what its neighbours suggest. |
    | `fall` | warning | A row over {percent(neighbours.FALL_SHARE)} and \
    {count(1000 * neighbours.JITTER_MS)} µs faster than the next smaller shape. |
    | `hole` | note | A missing shape that most neighbouring curves have. A sweep that stops early has none. |
    | `pooled` | note | Repeats of a shape that differ in a column of your own, which a fit would pool. |

    An error cannot be true. A warning may be, and deserves a second measurement. In a noisy table the limits
    for outliers and falls rise. Nothing is ever deleted.
""")

# %%
tally = pd.DataFrame(
    {
        name: {
            "Rows": len(tables[name]),
            "Errors": result.count("error"),
            "Outliers": (result.findings.check == "outlier").sum(),
            "Falls": (result.findings.check == "fall").sum(),
            "Holes": (result.findings.check == "hole").sum(),
            "Scatter": result.noise.scatter[0],
        }
        for name, result in audits.items()
    }
).T.rename_axis("Table")
show_table(
    tally,
    "Findings by table. *Scatter* is the median distance of a row from what its neighbours suggest.",
    formats={"Scatter": percent},
)
say(f"""
    There are {count(errors, "error") if errors else "no errors"}. Scatter runs from
    {percent(tally.Scatter.min())} to {percent(tally.Scatter.max())}. It mixes timing noise with each shape's
    own quirks, and is a guide to how close any estimate between measured shapes can get.
""")

# %% [markdown]
# ## Why does MoE get faster with more tokens?

# %%
moe = tables["moe"].sort_values("num_tokens")
moe_curves = moe.groupby([column for column in moe if column not in ("num_tokens", "latency")])
moe = moe.assign(curve=moe_curves.ngroup(), change=moe.latency / moe_curves.latency.shift() - 1)
drops = moe.loc[found["moe"].query("check == 'fall'").row]
worst = drops.loc[drops.change.idxmin()]
same = ["moe_dtype", "distribution", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size"]
layer = moe[(moe[same] == worst[same]).all(axis=1) & (moe.num_tokens <= 256)]
layer = layer[layer.moe_ep_size.isin([1, worst.moe_ep_size, 4 * worst.moe_ep_size])]

left, right = plots.figure(2)
plots.curves(layer, "moe_ep_size", ax=left)
plots.legend(left, "EP", loc="upper left")
marked = layer[layer.index.isin(drops.index)]
ring(left, marked.num_tokens, marked.latency)
falling = moe[moe.change < 0]
for label, part, colour in (
    ("EP > 1", falling[falling.moe_ep_size > 1], plots.colour("fp8")),
    ("EP = 1", falling[falling.moe_ep_size == 1], plots.colour("float16")),
):
    right.scatter(part.num_tokens, -part.change, s=10, color=colour, alpha=0.6, linewidths=0, label=label)
right.axhline(neighbours.FALL_SHARE, color="black", linestyle="--", linewidth=0.8, label="Flagged above")
right.set(xlabel="Tokens after the step", ylabel="Fall in latency")
right.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
plots.legend(plots.log_axes(right, y=None))
show_figure(
    left,
    "Left: the layer with the steepest fall, at three degrees of expert parallelism (EP), with flagged rows "
    "ringed. Right: every step in the table at which latency falls.",
    "With expert parallelism, latency drops sharply at a few tokens. All large falls lie at the far left.",
)
peak = layer[(layer.moe_ep_size == worst.moe_ep_size) & (layer.num_tokens < worst.num_tokens)].iloc[-1]
unsplit = layer[(layer.moe_ep_size == 1) & (layer.num_tokens == peak.num_tokens)].iloc[0]
say(f"""
    Latency falls by over 5% somewhere on {count(moe[moe.change < -0.05].curve.nunique())} of the table's
    {count(moe_curves.ngroups)} curves. The audit flags the {count(len(drops))} steepest steps, which reach
    {percent(-worst.change)}. Notice where they are: {percent((drops.moe_ep_size > 1).mean())} of them have
    the experts spread over several GPUs, and none lies beyond {count(drops.num_tokens.max(), "token")}. Noise
    would not be so tidy.

    The left panel hints at the cause. At {count(peak.num_tokens, "token")}, one GPU of
    {count(peak.moe_ep_size)} takes {duration(peak.latency)}, and a GPU that holds *all* the experts takes
    {duration(unsplit.latency)}. It seems to be doing everyone's work.

    The collector's source shows how that can happen. It draws a share of the tokens for each expert, and
    rounds. With very few tokens all shares round to zero, the remainder goes to the first experts, and those
    all live on the first GPU. So the suspect rows are the ones *before* each fall: we take them to be true
    timings of a routing that a real model would rarely produce.

    ## What about the other tables?
""")

# %%
jitter = found["mla_bmm"].query("check == 'outlier'")
gap_ms = (jitter.latency_ms - jitter.expected_ms).abs()
conv = found["mamba2"].query("check == 'fall'").iloc[0]
conv_curves = tables["mamba2"].query("kernel_source == @conv.kernel_source and seq_len == @conv.seq_len")
say(f"""
    **MLA's matrix products** have {count(len(jitter), "outlier")}, none longer than
    {duration(jitter.latency_ms.max())} or further than {duration(gap_ms.max())} from its neighbours. We read
    that as jitter in launching a very short kernel. Do not compare two such rows one against one.

    **Mamba2** has one event. {code(conv.kernel_source)} gets up to
    {percent(1 - conv.latency_ms / conv.expected_ms)} faster on reaching {count(conv.seq_len, "token")}, and
    the fall passes the limit on {count(conv.covers)} of its {count(len(conv_curves))} curves. What repeats so
    faithfully is probably the kernel's own behaviour. When {percent(neighbours.SHARED_SHARE)} of a kernel's
    curves fall at one step, and at least {count(neighbours.SHARED_CURVES)}, only the steepest is listed.

    **Prefill attention** has {count(len(found["prefill_attention"]), "finding")} in
    {count(len(tables["prefill_attention"]), "row")}.
""")

# %% [markdown]
# ## Can a whole table be wrong?
#
# Every row of the MLA decode table says that its cache is `fp8`. If that label were false, all the rows would
# still agree with each other, and a kernel that is too *slow* breaks no hardware limit. No check above could
# notice. We have to ask what the timings imply.
#
# On a long cache, divide the extra time of one step in length by the extra tokens. That is the price of
# reading one cached token, which holds 576 values.


# %%
def token_prices(rows, length, by):
    """Nanoseconds per extra cached token, on each step that adds at least 100,000 tokens."""
    rows = rows.assign(cached=rows.batch_size * rows[length]).sort_values("cached")
    steps = rows.groupby([by, "num_heads", "batch_size"])[["latency", "cached"]].diff()
    return rows.assign(ns=1e6 * steps.latency / steps.cached)[(steps.cached > 1e5) & (rows[length] >= 1024)]


h200 = find_device(mla.device.iloc[0])
prices = token_prices(mla, "isl", "kernel_source")
wide_ns = CACHE_BYTES_PER_TOKEN / h200.memory_tb_per_s / 1e3
ax = plots.figure()
sns.stripplot(prices, x="num_heads", y="ns", hue="kernel_source", dodge=True, jitter=False, alpha=0.7, ax=ax)
for bits, least_ns in ((16, wide_ns), (8, wide_ns / 2)):
    ax.axhline(least_ns, color="black", linestyle="--", linewidth=0.8)
    words = f"{bits}-bit cache at peak bandwidth"
    ax.text(0.99, least_ns - 0.008, words, ha="right", va="top", transform=ax.get_yaxis_transform())
ax.set(xlabel="Heads per GPU", ylabel="Time per extra cached token (ns)", ylim=(0, None))
plots.legend(ax, "kernel_source", loc="upper left")
show_figure(
    ax,
    "The price of one more cached token, with a point for each batch size.",
    "Prices cluster near the limit for a 16-bit cache, at about twice the limit for an 8-bit one.",
)
narrow = prices[prices.num_heads < prices.num_heads.max()]
by_heads, token_ns = narrow.groupby("num_heads").ns.median(), narrow.ns.median()
say(f"""
    From {count(by_heads.index[0])} to {count(by_heads.index[-1])} heads the arithmetic grows
    {times(by_heads.index[-1] / by_heads.index[0])}, yet the median price only moves from
    {number(by_heads.iloc[0])} to {number(by_heads.iloc[-1])} ns. So these kernels wait for memory; only with
    {count(prices.num_heads.max(), "head")} does the arithmetic show. At
    {number(token_ns, 2)} ns, a 16-bit cache streams at **{percent(wide_ns / token_ns)}** of the H200's peak,
    as a good kernel should. An 8-bit cache would mean that two separate backends both stall at
    {percent(wide_ns / 2 / token_ns)}, and by chance just where a 16-bit cache would put them.
""")
if has_collection():
    control = ks.load("h200_sxm/sglang/mla_decode_kernel").query("num_heads in @by_heads.index")
    known_ns = token_prices(control, "step", "kv_cache_dtype").groupby("kv_cache_dtype").ns.median()
    say(f"""
        There is a control. The upstream collection times the attention kernel alone on the same GPU, under
        SGLang {text(control.version.iloc[0])}, with both caches. There a token costs
        {listed(f"{number(ns, 2)} ns with {code(label)}" for label, ns in known_ns.items())}. Our table is
        nearest to {code((known_ns - token_ns).abs().idxmin())}.
    """)
    if known_ns["fp8"] > known_ns.min():
        say("That is no misprint: in this control, the FP8 cache is the slower one, despite its fewer bytes.")
say("""
    Timings make the case, and the collector's source closes it: it writes `fp8` as a constant, and never asks
    for such a cache. **The label is false.** The [MLA decode law](mla_decode.ipynb) counts two bytes a value.

    ## Would the audit notice a bad row?
""")

# %%
subjects = tables if table in tables else tables | {"your table": ks.load(table)}
trials = pd.DataFrame(
    {
        name: planted_errors(
            rows, factor=factor, share=share, seeds=range(10 if len(rows) < 5000 else 3)
        ).sum()
        for name, rows in subjects.items()
    }
).T.rename_axis("Table")
scores = pd.DataFrame(
    {
        "Planted": trials.planted,
        "Found": trials.found / trials.planted,
        "Other rows flagged": trials.flagged / trials.others,
    }
)
say(f"""
    Few findings could mean good tables or a blind audit. To tell which, we pick {percent(share)} of a table's
    rows at random, make each {factor:g}× slower or faster, and audit the result. Then we repeat with others.
""")
show_table(
    scores,
    "Planted errors, summed over the repeats. A flag from any check counts, in both columns.",
    formats={"Found": lambda value: percent(value, 1), "Other rows flagged": lambda value: percent(value, 2)},
)
say(f"""
    The audit finds **at least {percent(scores.Found.min(), 1)}** of them in each table, and flags **at most
    {percent(scores["Other rows flagged"].max(), 2)}** of the other rows, real findings included.
    We knew these five tables when we chose the limits. The last rule that we added was to list a shared fall
    only once. Without it, Mamba2's falls alone would flag {percent(conv.covers / len(tables["mamba2"]))} of
    its rows.

    ## What does it miss?
""")

# %%
sensitivity = pd.DataFrame(
    {"table": name, "factor": size, **planted_errors(rows, factor=size, seeds=range(seeds)).sum()}
    for name, rows in tables.items()
    for seeds in [4 if len(rows) < 5000 else 1]
    for size in (1.2, 1.5, 1.75, 2, 2.5)
).assign(recall=lambda trials: trials.found / trials.planted)
ax = plots.figure()
sns.lineplot(
    sensitivity, x="factor", y="recall", hue="table", style="table", markers=True, dashes=False, ax=ax
)
ax.set(xlabel="Size of the planted error (times too slow or too fast)", ylabel="Planted errors found")
ax.yaxis.set_major_formatter(PercentFormatter(1))
plots.legend(ax, "table")
show_figure(
    ax,
    f"Planted errors found, by their size. Each point rests on {count(sensitivity.planted.min())} "
    f"to {count(sensitivity.planted.max())} errors.",
    "Rising curves: few small errors are found, and nearly all of those that are twofold or larger.",
)
pooled = sensitivity.groupby("factor")[["found", "planted"]].sum().eval("found / planted")

slow_backend = mla.assign(latency=mla.latency.mask(mla.kernel_source == "flashinfer", 2.5 * mla.latency))
prefill = tables["prefill_attention"]
variants = prefill.groupby(["batch_size", "isl", "num_heads", "num_key_value_heads"]).size()
say(f"""
    **Small errors.** Notice the steep rise around the outlier limit. Over all five tables the audit finds
    {percent(pooled[2])} of twofold errors, {percent(pooled[1.5])} of those at 1.5× and {percent(pooled[1.2])}
    at 1.2×. A lower limit would find more, along with more of the kernels' real bumps.

    **Errors that the neighbours share.** Make every `flashinfer` row of the MLA table 2.5× slower, and the
    audit has {count(len(ks.audit(slow_backend)), "finding")}, against {count(len(found["mla_decode"]))}
    before. A throttled GPU, a wrong label or a benchmark that times the wrong thing all look like this. To
    catch them, work out a rate by hand as we did above, or hold the table against another with `ks.compare`.

    **Rows missing from the end of a curve.** Sweeps skip their largest shapes on purpose, and a crash there
    looks the same. In the prefill table, {count((variants < variants.max()).sum(), "shape")} ran in some
    precisions but not in all, and the audit reports {count(tally.Holes["prefill_attention"], "hole")}.
""")

# %%
swept = published("sweep").set_index("name")
flags = swept[["invalid", "impossible", "duplicate", "outlier", "fall"]]
rate = flags.sum(axis=1) / swept.rows
say(f"""
    ## What does it find in the whole collection?

    `make sweep` runs the same audit on all {count(len(swept), "table")} that AIConfigurator's package holds
    of our families; see [the chapter on the collection](collection.ipynb).
""")
totals = swept[[*flags, "hole"]]
show_table(
    pd.DataFrame(
        {
            "Findings": totals.sum(),
            "Tables with any": (totals > 0).sum(),
            "Most in": totals.idxmax().where(totals.any(), ""),
        }
    ).rename_axis("Check"),
    f"Findings in {count(swept.rows.sum(), 'row')}.",
)
too_fast = [
    f"{code(name)} ({count(row.impossible, 'row')}, up to {times(row.times_peak)} the peak)"
    for name, row in swept.query("impossible > 0").iterrows()
]
say(f"""
    The median table has {percent(rate.median(), 2)} of its rows flagged. The share exceeds 2% in
    {count((rate > 0.02).sum(), "table")}, most often of the family
    {code(swept.family[rate > 0.02].mode()[0])}. We cannot measure those rows again, so we do not know how
    many are faults and how many are real quirks of a kernel.

    Rows faster than the hardware allows occur in {listed(too_fast) or "no table"}. Such a row timed less work
    than its shape says, or ran in another precision. Upstream's history shows a cause of the first kind:
    older TensorRT-LLM attention benchmarks laid out the cache for keys alone. The package ships few old
    versions, so most tables with that defect are not among these. If you use an old checkout, audit it first.

    ## Audit your own table

    `ks.audit(table)` returns a row for each finding. `examine` adds the noise, and groups the findings for
    reading. Each GPU, framework and version in a file is audited on its own.
""")

# %% tags=["show-input"]
result = examine(table)
print(result)

# %% [markdown]
# In a collector's CI, use the command. It exits with 1 on an error, or on a warning too if you ask, and
# with 2 if it cannot read the table.
#
# ```bash
# kernelscale audit moe_perf.txt --fail-on warning -o findings.csv
# ```
#
# ## What to remember

# %%
say(f"""
    - Neighbours expose a lone row that is twofold off ({percent(pooled[2])} found), but seldom one that is
      20% off ({percent(pooled[1.2])}).
    - Flags that cluster have a cause. Distrust the MoE table at EP above 1 and up to
      {count(drops.num_tokens.max(), "token")}.
    - A clean audit says that a table agrees with itself and with the hardware's peaks. It does not say that
      the labels are true.
""")

# %%
in_seconds = ks.audit(mla.assign(latency=mla.latency / 1000))
in_microseconds = ks.audit(mla.assign(latency=mla.latency * 1000))
exercise(
    1,
    "One collector writes seconds into the MLA table's `latency` column, and another writes microseconds. "
    "Which does the audit catch?",
    f"""
    Seconds read as milliseconds look a thousand times too fast, and
    {count((in_seconds.check == "impossible").sum())} of {count(len(mla))} rows are `impossible`. Microseconds
    look too slow and give {count((in_microseconds.severity == "error").sum(), "error")}: hardware sets no
    upper limit on time. Name the column `latency_us` or `latency_s`, and `ks.load` converts it.
    """,
)
moved = 40e6
exercise(
    2,
    f"A kernel reads {amount(moved, 'B')} in 6 µs on an H200, whose memory delivers "
    f"{h200.memory_tb_per_s} TB/s. Is the row impossible?",
    f"""
    No. The rate is {number(moved / 6e-6 / 1e12)} TB/s, but a benchmark reads the same buffers again and
    again, and so few bytes can stay in the L2 cache. The row may still mislead: in a model, other layers
    evict those bytes, and reading them from memory takes at least
    {duration(moved / h200.memory_tb_per_s / 1e9)}.
    """,
)
