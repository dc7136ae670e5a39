# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
recompute = (
    ""  # score again the tables whose name holds this text, such as "h200_sxm/nccl"; "/" is all of them
)
worst_shown = 6  # how many of the hardest tables to list

# %%
import pandas as pd
import seaborn as sns

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.survey import survey
from kernelscale.experiments.scorecard import OURS, PEER, error_ratios, geometric_mean, published
from kernelscale.kernels import FAMILIES
from kernelscale.publish.phrases import listed
from kernelscale.publish.prose import code, count, number, percent, say, show_figure, show_table, text

GOALS = {"gaps": 3.0, "beyond": 8.0}  # in percent, for a family's median table; set before the first sweep

tables = published("sweep").set_index("name").astype({"refusal": object}).fillna({"refusal": ""})
if recompute:
    names = [name for name in tables.index if recompute in name]
    if not names:
        raise ks.KernelscaleError(f"No table's name holds {recompute!r}. `kernelscale tables` lists them.")
    fresh = survey(names, n_jobs=-1).set_index("name").assign(guided=tables.guided)
    tables = pd.concat([tables.drop(index=names), fresh])
gpus = tables.index.str.split("/").str[0]
refused, scored = tables[tables.refusal != ""], tables[tables.refusal == ""]
by_family = scored.groupby("family")
families = pd.DataFrame(
    {
        "Tables": by_family.size(),
        "Rows": by_family.rows.sum().astype(int),
        "Law alone": by_family.law_median.median(),
        "gaps": by_family.gaps_median.median(),
        "beyond": by_family.beyond_median.median(),
    }
).reindex([name for name in FAMILIES if name in by_family.groups])


def share(value):
    """The results hold percentages."""
    return percent(value / 100)


# %%
typical = share(scored.gaps_median.median())
say(f"""
    # Across {count(len(tables), "table")}, estimates between measurements typically miss by {typical}

    A method that was built on five tables may only work on those five. Does it hold on everything else that
    has been published?

    AIConfigurator's package holds {number(tables.rows.sum() / 1e6, 2)} million measurements of this book's
    {len(families)} kernel families, on {count(gpus.nunique(), "GPU")}. We fitted every table twice, with the
    same settings: once without every third size (`gaps`), and once without the largest sizes (`beyond`).
    The [chapter on accuracy](accuracy.ipynb) describes both. All errors here are on the hidden rows.
""")

# %%
say("## How large is the error, family by family?")
panels = plots.figure(2, height=4.2)
for ax, (holdout, goal) in zip(panels, GOALS.items(), strict=True):
    errors = scored[f"{holdout}_median"]
    ax.axvline(goal, color=plots.colour("measured"), linewidth=0.8, linestyle=":")
    sns.stripplot(x=errors, y=scored.family, order=families.index, jitter=False, alpha=0.4, size=5, ax=ax)
    ax.plot(families[holdout], range(len(families)), "|", color="black", markersize=15, markeredgewidth=2)
    plots.log_axes(ax, "number", None).set(xlabel=f"Median error in {holdout}", ylabel="")
    ax.set_xticks([tick for tick in (0.3, 1, 3, 10, 30) if errors.min() <= tick <= errors.max()])
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:g}%")
panels[1].tick_params(labelleft=False)
show_figure(
    panels[0],
    "One dot for each table. The bar is the family's median, and the dotted line our goal for it.",
    f"Two strip plots of held-out error for {len(families)} kernel families. Errors past the data are larger "
    "and more spread out than those between measurements.",
)
missed = [
    f"{code(name)} in {code(holdout)} ({share(error)})"
    for holdout, goal in GOALS.items()
    for name, error in families[holdout].items()
    if error > goal
]
verdict = f"We miss it for {listed(missed)}, and meet it elsewhere." if missed else "Every family meets both."
say(f"""
    Notice the spread within a family: your table may lie anywhere in it. Our goal for a family's median
    table was {share(GOALS["gaps"])} between measurements and {share(GOALS["beyond"])} past them.
    {verdict}
""")
show_table(
    families.rename_axis("Family"),
    "The median, over a family's tables, of each table's median held-out error. The law is on `gaps`.",
    formats=dict.fromkeys(families.columns[2:], share),
)

# %%
guided = scored.groupby("guided")[["gaps_median", "beyond_median"]].median()
unfitted = (
    f"{count(len(refused))} of the tables could not be fitted" if len(refused) else "Every table fitted"
)
partial = scored[scored[["gaps_answered", "beyond_answered"]].min(axis=1) < 100]
say(f"""
    These are medians, so half of the rows are worse. The typical table's *mean* error is
    {share(scored.gaps_mean.median())} in `gaps` and {share(scored.beyond_mean.median())} in `beyond`.

    **Which tables guided the design?** We looked at the residuals of {count(scored.guided.sum(), "table")}
    while writing the laws, and at the scores of others to see which family needed work. On those that guided
    it the two errors are {listed(map(share, guided.loc[True]))}, and on the rest
    {listed(map(share, guided.loc[False]))}.

    **What was not scored?** {unfitted}. In
    {count(len(partial), "table")}, some hidden rows ran on a kernel that no training row names, because the
    framework picks its kernel by size. Those rows are left out; at worst they are
    {share(100 - scored[["gaps_answered", "beyond_answered"]].min().min())} of a table's hidden rows.
""")
for name, reason in refused.refusal.items():
    say(f"- {code(name)}: {text(reason)}")

# %%
say("## Where is it worst?")
worst = scored.nlargest(worst_shown, "beyond_median")
columns = {"gaps_median": "gaps", "beyond_median": "beyond", "scatter": "Scatter"}
show_table(
    worst[list(columns)].rename(columns=columns).rename_axis("Table"),
    "The tables with the largest median error past the data. Scatter is how far a row typically lies from "
    "what its neighbours suggest.",
    formats=dict.fromkeys(columns.values(), share),
)
say(f"""
    Between measurements, noise matters much: across tables, the rank correlation of the `gaps` error with
    the scatter is {scored.gaps_median.corr(scored.scatter, method="spearman"):.2f}. For `beyond` it is
    {scored.beyond_median.corr(scored.scatter, method="spearman"):.2f}, so a smooth table is no promise of
    a good extrapolation. Our guess is that the framework changes its tile size or algorithm near the edge of
    the training rows, and the law then takes a step for a slope.

    {count((scored.beyond_median > 2 * GOALS["beyond"]).sum(), "table")} miss by more than
    {share(2 * GOALS["beyond"])} past the data. If a decision rests on a large shape, measure one large shape.
""")

# %%
card = published("gemm_and_attention")
ratios = error_ratios(card)
cells = card.pivot(index=["family", "holdout", "table"], columns="method", values="mean").dropna()
versus = cells.groupby(["family", "holdout"]).median()[[OURS, PEER]]
versus["Tables won"] = (
    (cells[OURS] < cells[PEER]).groupby(["family", "holdout"]).agg(lambda won: f"{won.sum()} of {len(won)}")
)
say(f"""
    ## Against AIConfigurator on GEMM and decode attention

    These two kernels make up most of a dense model's time. For each we drew two tables per framework by a
    seeded rule, none of which guided the laws. They are cut to whole curves of at most
    {count(card.used.max(), "row")}, and both methods get the same rows.
""")
show_table(
    versus.rename(columns={OURS: "Ours", PEER: "AIConfigurator"}).rename_axis(["Family", "Hold-out"]),
    "Mean held-out error, as the median over tables. AIConfigurator's counts only the rows that it answers, "
    "each capped at 100%.",
    formats={"Ours": share, "AIConfigurator": share},
)
of_family = {name: geometric_mean(error_ratios(part)) for name, part in card.groupby("family")}
say(f"""
    In the geometric mean our error is {of_family["gemm"]:.2f} times AIConfigurator's on GEMM, and
    {of_family["decode_attention"]:.2f} times on decode attention. We lose
    {count((ratios > 1).sum(), "cell")} of {len(ratios)}, the worst by a factor of {ratios.max():.2f}.
    In `gaps` alone, where a dense grid suits interpolation, the ratio is
    {geometric_mean(ratios.xs("gaps", level="holdout")):.2f}.
""")

# %% [markdown]
# ## Run it yourself
#
# `make sweep` audits and scores every table again, and rewrites the summary that this chapter reads. It uses
# every core, prints each table as it finishes, and resumes if you interrupt it. The work goes through joblib,
# so a Dask cluster can take it over. Each worker needs the package and the collection.
#
# ```bash
# make sweep
# .venv/bin/pip install 'dask[distributed]'
# make sweep OPTIONS="--dask tcp://SCHEDULER:8786"    # or --dask local
# ```
#
# The same helper takes any list of names or files:

# %% tags=["show-input"]
mine = survey(["mla_bmm", "mamba2"])
print(mine[["name", "rows", "outlier", "gaps_median", "beyond_median"]].round(1).to_string(index=False))
