# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Kernel accuracy
#
# You ask for a shape that nobody measured. How wrong will the answer be, does its interval admit it, and
# would a simpler method do as well? To find out, hide some measured rows, fit to the rest, and predict the
# hidden ones. That is a *hold-out*. Every error here is on hidden rows, as a share of the measurement.

# %% tags=["parameters"]
table = "mamba2"  # a bundled name or a path, of any family: the table that the first section scores
recompute = False  # True refits our law and estimator on the five bundled tables, which takes a few minutes

# %% [markdown]
# ## Four ways to hide rows
#
# | Hold-out | What is hidden | It stands for |
# | :-- | :-- | :-- |
# | `gaps` | Every third size, on all curves at once | A size between two measurements |
# | `sparse` | Nine shapes in ten, at random | A short GPU slot |
# | `beyond` | Sizes over an eighth of the largest (attention: a quarter) | A longer prompt |
# | `unseen` | Each architecture in turn | A model that is not in the table |
#
# A *curve* is a set of shapes that differ only in size. All precisions and backends of a shape are hidden
# together, since one would give the other away. Score a table before you rely on it: without the list,
# `ks.score` runs all four, and `method=` puts a function of your own on the same folds.

# %% tags=["show-input"]
import pandas as pd
import seaborn as sns

import kernelscale as ks
from kernelscale import plots
from kernelscale.publish.prose import show_figure

ks.score(table, ["gaps", "beyond"]).T.round(1)  # all in percent, but for the rows

# %% [markdown]
# ## What is being scored?
#
# An estimate is [a law](laws.ipynb) times a *correction*. A law cannot know that one width is badly tuned,
# but a shape that is slower than the law has neighbours that are slower too. So a Gaussian process learns the
# ratio of measurement to law. One part of it adjusts each of the law's terms, curve by curve, and the rest
# follows bumps. Each table decides how far a ratio carries, and a row that disagrees with all its neighbours
# counts for little. Past the last row the bumps level off, so the estimate grows as the bytes and FLOPs do.

# %% tags=["show-input"]
hidden = ks.held_out(table, "beyond")  # a row for each hidden measurement
answers = hidden[["law_ms", "latency_ms"]].set_axis(["law", "estimate"], axis=1)
misses = 100 * (answers.div(hidden.true_ms, axis=0) - 1).abs()
ax = sns.ecdfplot(misses, palette=plots.palette(misses), ax=plots.figure(height=2.6))
ax.set(xlabel="Error past the data (%)", ylabel="Share of rows within it")
show_figure(ax, "A mean hides the tail.", "Cumulative errors of law and estimate.")

# %% [markdown]
# ## Against the rivals
#
# `make bench` scores five methods on the five bundled tables. One hold-out of one table is a *cell*.
#
# - `power law` regresses log latency on the log of each dimension.
# - `interpolation` draws straight lines on log axes, along the nearest measured curve, unscaled.
# - `law` is our law alone, and `kernelscale` our estimate.
# - `aiconfigurator` is NVIDIA's tool, from which the tables come, in the first of its modes that answers from
#   the table. It was built for dense grids, so only `gaps` resembles its normal use.
#
# Each is scored on the rows that it answers. AIConfigurator's errors are capped at 100%, and ours are not.
# **These cells guided our laws and the correction's settings, so they flatter us.**

# %% tags=["show-input"]
from kernelscale.experiments.scorecard import DISTANCE_BINS, published

card, distances = published("scorecard"), published("distance")

# %%
from kernelscale.experiments.scorecard import OURS, PEER, by_distance, geometric_mean
from kernelscale.holdouts import HOLDOUTS, metrics
from kernelscale.publish.phrases import listed, tally, times
from kernelscale.publish.prose import code, count, folded, markdown_table, percent, say, show_table

if recompute:
    scores, binned = [card[~card.method.isin(["law", OURS])]], [distances[distances.method != OURS]]
    for name, holdout in card[["table", "holdout"]].drop_duplicates().to_numpy():
        cell = {"table": name, "holdout": holdout}
        law, full = ks.held_out(name, holdout, correction=False, calibrate=False), ks.held_out(name, holdout)
        scores.append(pd.DataFrame([metrics(law), metrics(full)]).assign(**cell, method=["law", OURS]))
        binned.append(by_distance(full).assign(**cell, method=OURS))
    card, distances = pd.concat(scores, ignore_index=True), pd.concat(binned, ignore_index=True)

# %% tags=["show-input"]
colours = plots.palette(card.method)
dots = {"dodge": True, "jitter": False, "alpha": 0.7, "ax": plots.figure(height=4)}
ax = sns.stripplot(card, x="mean", y="holdout", hue="method", palette=colours, **dots)
plots.log_axes(ax, "number", None).set(xlabel="Mean error (%)", ylabel="")
sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1), title=None)
show_figure(ax, "A dot for each table. Left is better.", "Errors of five methods.")

# %%
cells = card.pivot(index=["table", "holdout"], columns="method", values="mean")
typical = [f"{error:.1f}% for {code(method)}" for method, error in cells.median().sort_values().items()]
say(f"The median cell's error is {listed(typical)}.")
folded("The figure's numbers, in percent", markdown_table(cells, formats=dict.fromkeys(cells, ".1f")))

# %% [markdown]
# ### On tables that we did not tune on
#
# Two more sets come from [the collection](collection.ipynb), by seeded rules that look only at file paths.
# We saw their scores as the work went on, but shaped no law or setting to them. The same kernels on other
# GPUs did guide some laws, as `benchmarks/guided.txt` lists.
#
# - **Others:** two tables of each bundled family, from another GPU, and another framework where there is one.
# - **GEMM, decode:** two tables of GEMM for each framework, and two of decode attention.
#
# To bound the time, a large table is cut to a seeded sample of whole curves, and `unseen` hides at most three
# architectures. Both tools get the same rows. Divide our error by AIConfigurator's, cell by cell.

# %% tags=["show-input"]
others = published("other_tables").assign(set="Others")
dense = published("gemm_and_attention").assign(set="GEMM, decode")
sets = pd.concat([card.assign(set="Bundled"), others, dense], ignore_index=True)
wide = sets.set_index(["set", "table", "holdout", "method"]).unstack(sort=False)
means = wide["mean"]
ratios = (means.kernelscale / means.aiconfigurator).dropna().reset_index(name="ratio")
ax = plots.ratios(ratios, y="holdout", hue="set")
ax.set(xlabel="Our mean error ÷ AIConfigurator's", ylabel="")
show_figure(ax, "Left of the line, our error is lower.", "A dot for each cell.")

# %%
untuned = ratios.query("set == 'Others'").ratio.sort_values()
of_family = ratios.groupby(ratios.table.str.split("/").str[-1]).ratio.agg(geometric_mean)
answered = sets.groupby("method").answered.mean()
say(f"""
    Our error is lower in **{tally(ratios.ratio < 1)} cells**. Without our two best cells, Others gives
    {times(geometric_mean(untuned.iloc[2:]))}. GEMM alone gives {times(of_family.gemm)}, and decode
    attention {times(of_family.decode_attention)}. We answer {answered[OURS]:.1f}% of the rows, averaged over
    cells, and AIConfigurator {published("hardware")["aiconfigurator-core"].item()} answers
    {answered[PEER]:.1f}%, with none in {count(len(means) - len(ratios), "cell")} that the ratios leave out.
    A cut table keeps at most {count(sets.used.max(), "row")}.
""")
summary = ratios.pivot_table("ratio", "holdout", "set", geometric_mean, margins=True)
summary = summary.loc[[*HOLDOUTS, "All"], sets.set.unique()].rename_axis("Hold-out")
show_table(summary, "The same ratios, in the geometric mean.", formats=dict.fromkeys(summary, times))

# %% [markdown]
# ### Where do we lose?
#
# Hold each cell against its best rival, though only AIConfigurator was run on the new sets. Then judge
# `gaps` by the median row too: with a measurement close by on either side, a straight line is hard to beat.

# %% tags=["show-input"]
rivals = means.drop(columns=["kernelscale", "law"]).dropna(how="all")
close = pd.DataFrame({"Ours": means.kernelscale, "Rival": rivals.min(axis=1)})
close = close.assign(Which=rivals.idxmin(axis=1)).query("Ours > 0.9 * Rival")
in_gaps = wide.xs("gaps", level="holdout")[["median", "mean", "p90"]].swaplevel(axis=1)
is_beaten = in_gaps.kernelscale > in_gaps.aiconfigurator

# %%
close = close.loc[(close.Rival / close.Ours).sort_values().index].reset_index()
close = close.assign(**{"Hold-out": close.holdout, "Table": close.table.str.replace("/", " ")})
show_table(
    close[["Ours", "Rival", "Hold-out", "Table", "Which"]],
    "Every cell in which our mean error is over nine tenths of a rival's, the worst first.",
    formats=dict.fromkeys(["Ours", "Rival"], "{:.1f}%".format),
)
medians = card.query("holdout == 'gaps'").pivot(index="table", columns="method", values="median")
say(f"""
    We lose {count((close.Ours > close.Rival).sum(), "cell")}. In `gaps`, **AIConfigurator has the lower
    median error in {tally(is_beaten["median"])} tables**, the lower mean in {is_beaten["mean"].sum()}, and
    the lower 90th percentile in {is_beaten.p90.sum()}. Interpolation has the lower median in
    {tally(medians.interpolation < medians.kernelscale)} bundled tables.
""")

# %% [markdown]
# So if you have a dense grid and stay inside it, a lookup may serve; the estimator adds an interval.
#
# ## How far from the data can you go?
#
# Distance is counted in *octaves*, or doublings, to the nearest fitted row, over all dimensions. No hold-out
# reaches much past eight times the largest size, so nothing here vouches for a longer leap.

# %% tags=["show-input"]
lines = distances.query("rows * answered / 100 >= 20")  # bins with enough rows
lines = lines.query("method in ['kernelscale', 'aiconfigurator']")
lines = lines.assign(distance=pd.Categorical(lines.distance, list(DISTANCE_BINS)))
style = {"hue": "method", "palette": colours, "units": "table", "estimator": None}
for ax, holdout in zip(plots.figure(2, sharey=True), ["sparse", "beyond"], strict=True):
    part = lines[lines.holdout == holdout]
    sns.lineplot(part, x="distance", y="mean", marker="o", ax=ax, **style)
    plots.log_axes(ax, None, "number").tick_params(axis="x", labelsize=7.5)
    ax.set(title=holdout, xlabel="Octaves away", ylabel="Mean error (%)")
ax.get_legend().remove()
show_figure(ax, "A line for each bundled table.", "Error against distance.")

# %%
ends = lines.query("holdout == 'beyond'").sort_values("distance").groupby(["method", "table"])["mean"]
near, far = ends.first().groupby("method").median(), ends.last().groupby("method").median()
say(f"""
    In `beyond`, from the nearest bin to the farthest, the median table's error goes from {near[OURS]:.1f}% to
    {far[OURS]:.1f}% for us, and from {near[PEER]:.0f}% to {far[PEER]:.0f}% for AIConfigurator.
""")

# %% [markdown]
# ## Does the interval admit the error?
#
# While it fits, the estimator runs hold-outs of its own inside the training rows, and learns what error to
# expect: more far from the data, on a bumpy curve, and where the time goes to a term that the table barely
# shows. For each `basis`, such as `extrapolated`, the interval is the multiple of that error which held 90%
# of those rows. A `transferred` one also reaches the law alone, since a new model need not share the tuning
# of the old. A wide enough interval covers anything, so read *coverage*, the share of rows inside, together
# with *width*, of which 20% is about ±10%. AIConfigurator gives no interval.

# %% tags=["show-input"]
ours = sets.query("method == 'kernelscale'")
dots = {"y": "holdout", "hue": "set", "dodge": True, "jitter": False, "alpha": 0.7}
left, right = plots.figure(2, sharey=True)
sns.stripplot(ours, x="coverage", ax=left, **dots).axvline(90, color="black", lw=0.8)
sns.stripplot(ours, x="width", legend=False, ax=right, **dots)
sns.move_legend(left, "lower left", bbox_to_anchor=(0, 1), ncols=3, title=None)
left.set(xlabel="Coverage of the 90% interval (%)", ylabel="")
plots.log_axes(right, "number", None).set(xlabel="Median width (% of the estimate)")
show_figure(left, "Left of the line is overconfident.", "Coverage and width by cell.")

# %%
fresh = ours.query("set != 'Bundled'")
expected = fresh.groupby("holdout").agg({"mean": "median", "coverage": "mean", "width": "median"})
expected = expected.loc[list(HOLDOUTS)].set_axis(["Error", "Coverage", "Width"], axis=1)
show_table(
    expected.rename_axis("Hold-out"),
    f"What to expect of a new table. Over the {fresh.table.nunique()} that we did not tune on: the median "
    "table's mean error, the mean coverage and the median width.",
    formats=dict.fromkeys(expected, "{:.1f}%".format),
)
worst = ours.loc[ours.coverage.idxmin()]
say(f"The lowest coverage is {worst.coverage:.0f}%, in {code(worst.holdout)} on {code(worst.table)}.")

# %% [markdown]
# **Outside the data, coverage is measured, not guaranteed.** If the framework switches kernels just past your
# largest size, nothing in the table can foresee it.
#
# ### A column that never varied
#
# A table with one head size cannot hide another from itself. Along such a column the interval takes a prior,
# which is zero at the measured value and grows with each octave. We learned it by hiding whole columns of the
# tables in `benchmarks/guided.txt`, and the bundled tables guided its form. A *trial* fits one kernel at one
# value of a column, and scores all the other values. `make bench` runs two for every column, also on tables
# that played no part in the prior. A collective has a wider prior for its number of GPUs, and the widest over
# PCIe. If a column matters to you, measure a second value.

# %% tags=["show-input"]
trials = published("unvaried")
trials["set"] = trials.table.isin(card.table).map({True: "Bundled", False: "New"})
held = trials.groupby("set")[["coverage", "plain_coverage"]].mean()

# %%
lowest = trials.loc[trials.coverage.idxmin()]
by_family = trials.groupby("family").coverage.mean()
say(f"""
    Over {count((trials.set == "New").sum(), "trial")} on new tables, the interval holds
    **{held.coverage.New:.0f}%** of the rows, and {held.plain_coverage.New:.0f}% without the prior; on the
    bundled ones, {held.coverage.Bundled:.0f}%. In the median trial it is {trials.width.median():.0f}% wide,
    for an error of {trials["median"].median():.0f}%. It holds under half in
    {percent((trials.coverage < 50).mean())} of the trials, down to {lowest.coverage:.0f}% along
    {code(lowest.column)} in {code(lowest.table)}. For NCCL it holds {by_family.nccl:.0f}%, and for the
    frameworks' own all-reduce {by_family.custom_allreduce:.0f}%.
""")

# %% [markdown]
# [The next chapter](collection.ipynb) scores every published table, and [Status](status.ipynb) has our speed.
