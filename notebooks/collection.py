# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The whole collection
#
# A method that was built on five tables may work only on those five. Does it hold on everything else that has
# been published, and can you tell beforehand that your table is a hard one?

# %% tags=["parameters"]
recompute = ""  # score again the tables whose name holds this text, such as "h200_sxm/nccl"; "/" is all
worst_shown = 6  # how many of the hardest tables to list

# %% [markdown]
# ## Every table, fitted twice
#
# The *collection* is the tables in AIConfigurator's package. `make sweep` fits each with the same settings,
# once without every third size (`gaps`) and once without the largest sizes (`beyond`). It keeps a row for
# each table, with the errors on the hidden rows in percent. [Kernel accuracy](accuracy.ipynb) describes these
# hold-outs, and has the comparison with other methods.
#
# A table's *median* error is that of its typical row, and half of its rows are worse. Its *mean* error also
# feels the few rows that are far off. Here are both, for the median table, the 90th percentile and the worst.

# %% tags=["show-input"]
import numpy as np
import pandas as pd
import seaborn as sns
import statsmodels.formula.api as smf

from kernelscale.analysis.survey import survey
from kernelscale.experiments.scorecard import published

tables = published("sweep").set_index("name")

# %%
import kernelscale as ks
from kernelscale import plots
from kernelscale.publish.phrases import exercise, listed, tally
from kernelscale.publish.prose import (
    code,
    count,
    folded,
    markdown_table,
    number,
    percent,
    say,
    show_figure,
    show_table,
    text,
)  # fmt: skip

share = "{:.1f}%".format
if recompute:
    names = [name for name in tables.index if recompute in name]
    if not names:
        raise ks.KernelscaleError(f"No table's name holds {recompute!r}. `kernelscale tables` lists them.")
    fresh = survey(names, n_jobs=-1).set_index("name").assign(guided=tables.guided)
    tables = pd.concat([tables.drop(index=names), fresh])

# %% tags=["show-input"]
is_refused = tables.refusal.notna() & (tables.refusal != "")
scored = tables[~is_refused]
errors = ["gaps_median", "beyond_median", "gaps_mean", "beyond_mean"]
scored[errors].quantile([0.5, 0.9, 1]).T.round(1)

# %%
answered = scored[["gaps_answered", "beyond_answered"]].min(axis=1)
say(f"""
    We could fit {tally(~is_refused)} tables: {number(tables.rows.sum() / 1e6, 2)} million measurements of
    {scored.family.nunique()} kernel families on {tables.index.str.split("/").str[0].nunique()} GPUs. **The
    median table's median error is {share(scored.gaps_median.median())} between measurements and
    {share(scored.beyond_median.median())} past them.** In {count((answered < 100).sum(), "table")} some
    hidden rows get no answer, at worst {100 - answered.min():.0f}% of them.
""")
for name, reason in tables.refusal[is_refused].items():
    say(f"- {code(name)}: {text(reason)}")

# %% [markdown]
# A hidden row gets no answer, and is left out, if it ran on a kernel that no training row names. That happens
# where the framework picks its kernel by size.
#
# ## Family by family
#
# Before the first sweep, we set a target for the median table of each family: 3% in `gaps`, 8% in `beyond`.
# A family that meets its target can still hold tables that miss it by far, so draw every table. Look at the
# spread within a row as well as at its bar: your own table may lie anywhere in it.

# %% tags=["show-input"]
targets = {"gaps": 3, "beyond": 8}
families = scored.groupby("family")[["gaps_median", "beyond_median"]].median()
families = families.sort_values("beyond_median")
axes = plots.figure(2, height=6, sharey=True)
dots = {"y": "family", "order": families.index, "jitter": False, "alpha": 0.4}
for ax, (holdout, target) in zip(axes, targets.items(), strict=True):
    sns.stripplot(scored, x=f"{holdout}_median", ax=ax, **dots)
    ax.plot(families[f"{holdout}_median"], range(len(families)), "k|", ms=11, mew=2)
    ax.axvline(target, color="black", linestyle=":", linewidth=0.8)
    plots.log_axes(ax, "number", None)
    ax.set(xlabel=f"Median error in {holdout} (%)", ylabel="")
caption = "A dot for each table, a bar at their median, and a line at the target."
show_figure(ax, caption, "Held-out error of every table, by kernel family.")

# %%
families.columns = list(targets)
is_met = (families <= pd.Series(targets)).stack()
missed = [
    f"{code(family)} in {code(holdout)} ({share(families[holdout][family])})"
    for family, holdout in is_met.index[~is_met]
]
say(f"We meet {tally(is_met)} targets, and **miss {listed(missed) or 'none'}**.")
by_family = scored.groupby("family")
families["Law alone, gaps"] = by_family.law_median.median()
sizes = {"Tables": by_family.size(), "Rows": by_family.rows.sum()}
shown = families.assign(**sizes).rename_axis("Family")
folded(
    "Each family's median table", markdown_table(shown, formats=dict.fromkeys(families, share), max_rows=99)
)

# %% [markdown]
# ## Did we fit the laws to these tables?
#
# In part. While writing the laws we looked at the residuals of the tables in `benchmarks/guided.txt`, and at
# the scores of others, to see which family needed work. If the laws had learned those tables' quirks, the
# rest would score worse.

# %% tags=["show-input"]
guided = scored.groupby("guided")[["gaps_median", "beyond_median"]]
guided.median().assign(tables=guided.size()).round(1)

# %% [markdown]
# This is no controlled trial: the two groups differ in their mix of families, and one kernel's tables on two
# GPUs resemble each other.
#
# ## Does a smooth table extrapolate well?
#
# [The audit](audit.ipynb) gives each table a *scatter*: how far its median row lies from what the neighbours
# suggest. It needs no fit. Draw both errors against it, and regress them on log axes.

# %% tags=["show-input"]
noisy = scored.query("scatter > 0 and gaps_median > 0 and beyond_median > 0")
fits = {}
for ax, holdout in zip(plots.figure(2, sharey=True), targets, strict=True):
    error = f"{holdout}_median"
    fits[holdout] = smf.ols(f"np.log({error}) ~ np.log(scatter)", noisy).fit()
    sns.scatterplot(noisy, x="scatter", y=error, s=12, alpha=0.5, linewidth=0, ax=ax)
    ax.plot(noisy.scatter, np.exp(fits[holdout].fittedvalues), color="black", lw=0.8)
    plots.log_axes(ax, "number", "number")
    ax.set(title=holdout, xlabel="Scatter (%)", ylabel="Median error (%)")
show_figure(ax, "A dot for each table.", "Held-out error against scatter.")

# %%
smooth = scored[scored.scatter < 1]
say(f"""
    Scatter explains **{percent(fits["gaps"].rsquared, 0)} of the variance of log error in `gaps`, and
    {percent(fits["beyond"].rsquared, 0)} in `beyond`**. Of the tables with a scatter under 1%,
    {tally(smooth.beyond_median > targets["beyond"])} miss by over {targets["beyond"]}% past the data.
""")

# %% [markdown]
# Scatter and `gaps` ask much the same question: can a row be told from its neighbours? Extrapolation asks
# another: does the kernel go on as it began? So if a decision rests on a large shape, measure one large
# shape, however smooth the table is.
#
# ## Which tables are hard?
#
# Call a table *hard* if it misses by over twice the target past the data. A name gives the GPU, the
# framework and its version, so we can ask what the hard ones have in common.

# %% tags=["show-input"]
worst = scored.nlargest(worst_shown, "beyond_median")
parts = scored.index.str.split("/")
scored = scored.assign(release=parts.str[1] + " " + parts.str[2])
scored["hard"] = scored.beyond_median > 2 * targets["beyond"]
clusters = scored.groupby(["family", "release"]).hard.agg(["sum", "size"])
clusters = clusters.query("sum > 1").sort_values("sum", ascending=False)

# %%
columns = {"beyond_median": "beyond", "gaps_median": "gaps", "scatter": "Scatter"}
show_table(
    worst[list(columns)].rename(columns=columns).assign(Table=worst.index.str.replace("/", " ")),
    "The tables with the largest median error past the data.",
    formats=dict.fromkeys(columns.values(), share),
    index=False,
    max_rows=worst_shown,
)
together = [
    f"{code(family)} under {text(release)} ({hard} of {size})"
    for (family, release), hard, size in clusters.itertuples()
]
say(f"""
    {tally(scored.hard)} tables are hard. A kernel of one release is hard on several GPUs in
    {count(len(together), "case")}{": " if together else ""}{listed(together)}.
""")

# %% [markdown]
# Where a kernel is hard on several GPUs under one release, our law misses something in that software, or in
# how it was timed. The residuals show these patterns; we have not confirmed their causes on a GPU.
#
# - **TensorRT-LLM 1.3.0rc23's MoE** is slow over a range of middling batches and then recovers. A fit that
#   ends inside that range takes the hump for a slope.
# - **Its MSA prefill on B200 and B300** jumps between fast and slow from one size to the next, as stalls of
#   the host would. No law can follow that.
# - **A custom all-reduce** changes its algorithm at a large message, which smaller ones do not reveal.
#
# A good score under one release therefore says little of [the next](across_versions.ipynb): score the table
# again when you upgrade.
#
# ## Run it yourself
#
# `survey` audits and scores any list of names or files, and returns the columns that this chapter has used.
# Put your own table in the list, and see where it falls in the figures above.

# %% tags=["show-input"]
mine = survey(["mla_bmm", "mamba2"]).set_index("name")
mine[["rows", "outlier", "scatter", "gaps_median", "beyond_median"]].T.round(1)

# %% [markdown]
# `make sweep` does that for the collection, on every core, and resumes if you interrupt it. The work goes
# through joblib, so a Dask cluster can take it over. Each worker needs the package and the collection.
#
# ```bash
# make sweep
# .venv/bin/pip install 'dask[distributed]'
# make sweep OPTIONS="--dask tcp://SCHEDULER:8786"    # or --dask local
# ```

# %%
exercise(
    1,
    "In how many tables does the correction improve on the law alone (`law_median`) between measurements?",
    f"""
    In {tally(scored.gaps_median < scored.law_median)}. The median table goes from
    {share(scored.law_median.median())} to {share(scored.gaps_median.median())}.
    """,
)
