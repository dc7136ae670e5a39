# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # A law for any kernel
#
# You have a table of sizes and times, for a kernel that kernelscale has never heard of. With
# `family="generic"` it finds a law in the data. This page does that, explains the search, and measures how
# far it can be trusted. If you have no table yet, [time your kernel](time_kernel.ipynb) first.

# %% tags=["parameters", "show-input"]
table = "mla_bmm"  # a bundled name, or the path of your own table
keep = ["op_name", "num_tokens", "num_heads"]  # sizes and labels; [] for all
only = {"bmm_dtype": "fp8"}  # keeps the rows with these values

# %% [markdown]
# ## From a table to a law
#
# The example is the batched GEMM of [MLA](mla_bmm.ipynb), treated as if we knew nothing about it. Numeric
# columns that vary are its *sizes*. Text columns are *labels*, and each combination of them gets its own law.
# %% tags=["show-input"]
import kernelscale as ks

rows = ks.load(table, family="generic", keep=[*keep, *only] if keep else None)
model = ks.cached_fit(rows, **only)
print(model.summary())

# %%
import numpy as np
import pandas as pd
import seaborn as sns

from kernelscale import plots
from kernelscale.analysis.curves import nearest_shape
from kernelscale.experiments.scorecard import published
from kernelscale.labels import select
from kernelscale.publish.phrases import listed
from kernelscale.publish.prose import code, count, duration, percent, say, show_figure, show_table

shape = nearest_shape(select(rows, only), {}).shape
size = model.family.sizes[0]
ax = plots.sweep(model, shape, size)
fixed = listed(code(f"{column}={value}") for column, value in shape.items() if column != size)
show_figure(
    ax,
    f"The best-measured curve, with {fixed}. The estimate is the law plus a local correction.",
    "Latency against size on log axes: measurements, a dashed law, and the estimate with its interval.",
)
largest = model.explain(**shape | {size: rows[size].max()}).sort_values("contribution_ms").iloc[-1]
say(f"At the largest size, {code(largest.term)} leads, with {duration(largest.contribution_ms)}.")

# %% [markdown]
# The result is an ordinary estimator. It answers with intervals, and its saved file opens anywhere with
# nothing registered. `audit`, `compare`, `plan`, `transfer` and the commands take `family="generic"` too:
#
# ```sh
# kernelscale report rmsnorm.csv --family generic -o rmsnorm.html
# ```
#
# Only what needs FLOPs or bytes is missing. `bound` is `overhead` or `unknown`, no rate is held against the
# GPU's peak, and the audit cannot notice a wrong unit.
#
# ## How the search works
#
# The law is a launch cost plus up to five products of the sizes, all with positive coefficients:
#
# $$t = c_0 + \sum_j c_j \prod_i x_i^{\,p_{ij}}$$
#
# A product has up to five factors. One size in it may be squared, and one may divide.
#
# 1. **Shortlist** the products that would cut the squared relative error most.
# 2. **Cross-validate** each in five folds, which hide a size on all curves at once. Add the best, if it cuts
#    the held-out error by about 4% or more. Then try to swap or drop each earlier product.
# 3. **Doubt a square.** The knee of a roofline looks like one, and a false square is wild beyond the data. It
#    must cut the error by a third, and beat a roofline without squares.
# 4. **Fit** the coefficients by robust least squares on log latency. statsmodels gives their standard errors,
#    clustered by curve. These take the terms as given: where sizes move together, others may fit as well.
#
# The [correction and intervals](laws.ipynb) are those of every family. Each hold-out, whether it calibrates
# an interval or scores the method, repeats the whole search without its hidden rows.
#
# Beyond the data, the law itself is in doubt. So the fit also keeps the *rivals*: the other laws whose
# held-out error came within about 15% of the best, with squares and rooflines among them. They agree on the
# measured shapes and part ways further out, and each end of the interval moves towards the furthest rival on
# its side. A cost that has not yet shown can only add time, so the upper end is usually the further one.
#
# ## Which column is what?
#
# | A column that | Is |
# |:--|:--|
# | Varies, in whole numbers from 0 | A size, of up to eight. That with the longest curves is swept. |
# | Holds text, booleans, or only 0 and 1 | A label; a table may have 100 combinations. |
# | Holds a few settings such as -1 or 0.5 | A label, with a warning. Give other fractions a smaller unit. |
# | Has one number, or is empty | Not used. A shape may not contradict it. |
# | Numbers the rows or runs | Left out, with a warning. |
# | Follows from other sizes, as bytes do | Left out, with a warning. |
# | Mirrors the time's own scatter, as TFLOP/s does | Refused, since it would leak the answer. Use `keep=`. |
# | Has empty cells | Refused. Fill them in, or use `keep=`. |
# | Has the name of one of our arguments or results, such as `level` | Refused. Rename it with `columns=`. |
#
# The test for a leak is statistical, and can miss a column that was rounded to a few whole numbers. Check
# that the summary names only sizes that you set.
#
# ## How far off is it?
#
# We hid every third size (*between*), or all but the first eighth of the range (*beyond*), of real kernels
# that have no family here. They are other kinds in the collection, and operations that
# [Vidur](https://github.com/microsoft/vidur) profiled on an H100. Before any was opened, they were split into
# those that guided the search's design and those that score it.
# We compare with two methods, on log axes:
#
# - a **spline**: a natural cubic spline in each size, with the product of each two, fitted by least squares;
# - **interpolation**: straight lines between the points of the nearest measured curve.

# %% tags=["show-input"]
scores = published("generic")  # python -m benchmarks.generic writes it
scoring = scores[scores.role == "scoring"]
errors = scoring.pivot_table("mean", ["holdout", "table"], "method")
ratios = errors[["spline", "interpolation"]].rdiv(errors.generic, axis=0)
typical = np.exp(np.log(ratios).groupby("holdout").mean())

# %%
TESTS = {"gaps": "Between", "beyond": "Beyond"}
axes = plots.figure(2, height=4.6, sharey=True)
colours = {"generic": plots.colour("estimate"), "spline": plots.colour("power law")}
colours["interpolation"] = plots.colour("interpolation")
for ax, (holdout, title) in zip(axes, TESTS.items(), strict=True):
    cells = scoring[scoring.holdout == holdout]
    sns.scatterplot(cells, x="mean", y="table", hue="method", style="method", palette=colours, s=45, ax=ax)
    ax.set(xscale="log", xlabel="Mean error", ylabel="", title=title)
    ax.xaxis.set_major_formatter("{x:g}%")
    ax.get_legend().remove()
axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
show_figure(
    axes[0],
    "Held-out error on the scoring kernels. Further left is better.",
    "For each kernel, the mean error of the generic family, a spline and interpolation, in two panels.",
)
ours = scoring[scoring.method == "generic"].set_index(["holdout", "table"])
guiding = scores[(scores.role == "guiding") & (scores.source != "bundled")]
summary = {
    "Median kernel's error": errors.generic.groupby("holdout").median() / 100,
    "Over the spline's": typical.spline,
    "Over interpolation's": typical.interpolation,
    "In the 90% interval": ours.coverage.groupby("holdout").mean() / 100,
}
show_table(
    pd.DataFrame(summary).loc[list(TESTS)].rename(index=TESTS).rename_axis("Test"),
    f"Over {count(scoring.table.nunique(), 'scoring kernel')}; ratios are geometric means. "
    f"The guiding ones were {listed(map(code, guiding.table.unique()))}, and the bundled tables.",
    formats={"Median kernel's error": percent, "In the 90% interval": percent}
    | dict.fromkeys(list(summary)[1:3], ".2f"),
)

# %% [markdown]
# ### Where it loses
#
# On a densely measured curve, joining the neighbours is hard to beat: it follows each step between waves of
# tiles, which the correction rounds off. Beyond the data, a cost that has not yet shown cannot be found. If
# your kernel has a quadratic term, measure until it dominates.

# %%
behind = ratios.interpolation["gaps"] > 1
worst = errors.generic["beyond"].idxmax()
say(f"""
    Between sizes, interpolation is ahead on **{behind.sum()} of {len(behind)}** kernels. Beyond them, the
    worst is {code(worst)}, which is off by {percent(errors.generic["beyond", worst] / 100)}.
""")

# %% [markdown]
# ### Do the intervals hold beyond the data?
#
# Both groups of kernels set the constants of these intervals, so their coverage is in sample. The test is a
# third group that guided nothing: one table of each other family in the collection, fitted as generic.

# %% tags=["show-input"]
beyond = scores.query("method == 'generic' and holdout == 'beyond'")
coverage = beyond.groupby("role").coverage.agg(["size", "mean", "min"])

# %%
ROLES = {"guiding": "Guiding", "scoring": "Scoring", "further": "Further, held out"}
by_role = beyond.groupby("role")
held = {
    "Tables": coverage["size"],
    "Mean coverage": coverage["mean"] / 100,
    "Worst": coverage["min"] / 100,
    "Under 80%": by_role.coverage.agg(lambda own: (own < 80).sum()),
    "Over 98%": by_role.coverage.agg(lambda own: (own > 98).sum()),
    "Median width": by_role.width.median() / 100,
}
show_table(
    pd.DataFrame(held).loc[list(ROLES)].rename(index=ROLES).rename_axis("Kernels"),
    "The share of hidden rows inside the 90% interval. A width is the interval's length over the estimate.",
    formats=dict.fromkeys(["Mean coverage", "Worst", "Median width"], percent),
)
further = beyond[beyond.role == "further"].set_index("table")
narrowest = further.coverage.idxmin()
say(f"""
    On the held-out tables the interval holds **{percent(further.coverage.mean() / 100)}** of the rows. The
    worst is {code(narrowest)}, with {percent(further.coverage.min() / 100)}; its estimates are off by
    {percent(further["mean"][narrowest] / 100)}.
""")

# %% [markdown]
# ## What does a hand-written law buy?
#
# The five bundled tables have laws that count FLOPs and bytes. Here each is fitted both ways, on the same
# rows and hold-outs. These tables guided both designs, and large ones are cut to a sample of whole curves.

# %% tags=["show-input"]
bundled = scores[scores.source == "bundled"]
both = bundled.pivot_table("mean", "table", ["holdout", "method"])
by_method = both.swaplevel(axis=1)
gain = by_method["generic"] / by_method["hand-written"]

# %%
shown = {
    f"{title}: {method}": both[holdout, method] / 100
    for holdout, title in TESTS.items()
    for method in ("generic", "hand-written")
}
show_table(
    pd.DataFrame(shown).rename_axis("Table"), "Mean held-out error.", formats=dict.fromkeys(shown, percent)
)
mean_gain = np.exp(np.log(gain).mean())
say(f"""
    The generic family's error is **{mean_gain["gaps"]:.1f} times** the hand-written one's between sizes, and
    **{mean_gain["beyond"]:.1f} times** beyond them.
""")

# %% [markdown]
# Between sizes the correction does most of the work, whichever law is under it. Beyond them only the law is
# left, and a written one knows of costs that the data have barely shown. It also speaks in TB/s and TFLOP/s,
# names the bound, and lets the audit find impossible rows. Start generic, and
# [add a kernel family](new_family.ipynb) when you need those.
