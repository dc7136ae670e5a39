# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Planning a sweep
#
# You have a short GPU slot and a long list of shapes. Which should you measure, and how wrong will the
# estimates of the others be?
#
# Neighbouring rows of a sweep mostly repeat each other. Once you have timed 1,024 and 4,096 tokens, 2,048
# holds little news. `ks.plan` spreads a budget so that few rows repeat each other, and
# [`ks.collect`](time_kernel.ipynb) also runs the plan for you.

# %% tags=["parameters", "show-input"]
table = "moe"  # a bundled name or a path: the measured sweep on which a plan is tried
budget = 700  # how many shapes there is time for; at most half of the table is used
recompute = False  # True replays the two bundled tables again, in a few minutes

# %%
import pandas as pd
import seaborn as sns

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.plan_replay import replay
from kernelscale.experiments.scorecard import published
from kernelscale.measurements import prepare
from kernelscale.publish.phrases import exercise
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table, text

NAMES = {"planned": "Planned", "rounds": "In rounds", "thinned": "Thinned", "random": "Random"}
COLOURS = dict(
    zip(NAMES.values(), map(plots.colour, ["estimate", "law", "interpolation", "overhead"]), strict=True)
)

sweep = prepare(table).table
budget = max(8, min(budget, len(sweep) // 2))

# %% [markdown]
# ## Make a plan
#
# Try it on a table that is already measured, so that the result can be checked. The planner sees only the
# shapes. We then look up the chosen rows' latencies, fit to them, and estimate all the other rows. That is a
# *replay*. On the command line, the plan is `kernelscale plan shapes.csv --budget 700 -o plan.csv`.

# %% tags=["show-input"]
shapes = sweep.drop(columns="latency")
chosen = ks.plan(shapes, budget)

measured = sweep.loc[chosen.index]  # here you would run the kernels
rest = sweep.drop(chosen.index)


def errors(known, unseen):
    model = ks.fit(known, calibrate=False)
    return (model.predict(unseen, warn=False).latency_ms / unseen.latency - 1).abs()


error = errors(measured, rest)

# %%
first = chosen.loc[:, shapes.nunique() > 1].head(2).astype(str).T.set_axis([1, 2], axis=1)
show_table(first.rename_axis("Pick"), f"The first two of {count(budget)}, chosen from {count(len(sweep))}.")
say(f"""
    On the {count(len(rest), "row")} that the fit never saw, the median error is {percent(error.median())} and
    the mean is {percent(error.mean())}. One row in ten is off by more than {percent(error.quantile(0.9))}.
""")

# %% [markdown]
# ## How it chooses
#
# A *curve* is the shapes that differ only in size. The simplest good plan takes every twentieth size along
# each curve, and starts each curve at another place, so that what one curve lacks its neighbour has. We call
# that *thinned*.
#
# The planner carries the idea across curves. Two shapes count as similar if their curves are, and more so at
# a like size after padding to tiles, a like time at the GPU's peak rates, or a like arithmetic intensity.
# Each pick goes to the neighbourhood that is furthest behind its share of the picks, a rule known as kernel
# herding. So if the slot ends early, what you have is still a plan. The edges of the grid, where a shape has
# few neighbours to learn from, get a larger share.
# Each kernel, such as one precision on one backend, gets a row before any gets a second.
#
# One thing cannot be known in advance: where the kernel behaves oddly. If you can measure *in rounds*, pass
# what you have as `measured=`. The planner then estimates each measurement from its neighbours, and raises
# the share of the places where that misses.
#
# ## Does planning beat chance?
#
# We replay 5% of each table, with ten seeds: planned in one call, in three rounds, thinned, and drawn at
# random. The planner was tuned on three bundled tables and some of `benchmarks/guided.txt`. The tables
# below played no part in that tuning. Large ones were cut to a sample of whole curves.

# %%
runs = pd.concat([published("planning"), published("planning_more")], ignore_index=True)
if recompute:
    cells = runs[runs.role == "bundled"].groupby(["table", "share", "strategy"]).size()
    again = [
        replay(name, [share], [strategy], seeds=int(seeds)).assign(table=name, role="bundled")
        for (name, share, strategy), seeds in cells.items()
    ]
    runs = pd.concat([*again, runs[runs.role != "bundled"]], ignore_index=True)
runs["strategy"] = runs.strategy.map(NAMES)

# %% tags=["show-input"]
new = runs.query("role == 'new' and share == 0.05")
mean_error = new.pivot_table("mean", "table", "strategy")
ratio = mean_error.div(mean_error.Random, axis=0).sort_values("Planned")

new = new.assign(ratio=new["mean"] / new.table.map(mean_error.Random))
ax = sns.pointplot(
    new[new.strategy != "Random"], x="ratio", y="table", order=ratio.index,
    hue="strategy", palette=COLOURS, errorbar="se", dodge=0.5, linestyle="none",
    ax=plots.figure(height=9),
)  # fmt: skip
ax.axvline(1, color="black", linewidth=0.8)
ax.set(xlabel="Mean error, over that of a random choice", ylabel="")
ax.set_yticks(range(len(ratio)), ["\n".join(t.rsplit("/", 1)) for t in ratio.index])
plots.legend(ax, loc="lower right")
caption = "With 5% measured. A bar is one standard error over seeds."
show_figure(ax, caption, "Most planned dots lie left of chance.")

# %%
average = ratio.mean()
say(f"""
    Averaged over the {len(ratio)} tables, one plan has **{average["Planned"]:.2f}** of the error of a random
    choice, three rounds have **{average["In rounds"]:.2f}**, and thinning has {average["Thinned"]:.2f}.
""")

# %% [markdown]
# ### Where it loses
#
# A plan is no guarantee. Much of a mean error comes from a few odd rows that no spacing can foresee, and
# rounds can chase noise. The last column asks whether planning can stand in for twice the rows.

# %%
doubled = runs.query("role == 'new' and share == 0.1").groupby("table")["mean"].mean()
versus = mean_error[list(NAMES.values())].assign(**{"Random, 10%": doubled}).loc[ratio.index]
show_table(
    versus.rename(index=lambda name: name.replace("/", " ")).rename_axis("Table"),
    "Mean error on the unchosen rows, averaged over seeds. The last column has three seeds.",
    formats=dict.fromkeys(versus, lambda value: percent(value / 100, 1)),
)
say(f"""
    One plan is worse than chance on {(ratio.Planned > 1).sum()} of the {len(ratio)} tables, and worse than
    thinning on {(ratio.Planned > ratio.Thinned).sum()}. Its worst is {text(ratio.Planned.idxmax())}, at
    {ratio.Planned.max():.2f} of chance's error. Rounds are worse than one plan on
    {(ratio["In rounds"] > ratio.Planned).sum()}. Twice the random rows beat one plan on
    {(versus["Random, 10%"] < versus.Planned).sum()}, and beat rounds on
    {(versus["Random, 10%"] < versus["In rounds"]).sum()}.
""")

# %% [markdown]
# ## Error against budget
#
# The law supplies the trend from a few rows. What remains is local, and takes many rows to learn, so the
# error falls slowly. These two bundled tables guided the planner, and may flatter it.

# %% tags=["show-input"]
bundled = runs.query("role == 'bundled'").eval("percent = 100 * share")
axes = plots.figure(2)
for ax, (name, rows) in zip(axes, bundled.groupby("table"), strict=True):
    sns.lineplot(
        rows, x="percent", y="mean", hue="strategy", palette=COLOURS,
        marker="o", errorbar=None, legend=name == "moe", ax=ax,
    ).set(title=name, ylim=(0, None))  # fmt: skip
    plots.log_axes(ax, "number", None)
    ax.set(xlabel="Rows measured (% of the table)", ylabel="Mean error (%)")
plots.legend(axes[0])
caption = "On the unchosen rows, over seeds. Three rounds were tried at one budget."
show_figure(ax, caption, "Mean error falls slowly with the share of rows measured.")

# %%
planned = new[new.strategy == "Planned"].groupby("table")[["median", "time"]].mean() / 100
say(f"""
    On the {len(planned)} other tables, a planned 5% leaves a median error of
    {percent(planned["median"].min())} to {percent(planned["median"].max())}. Twice the random rows have
    {(doubled / mean_error.Random).mean():.2f} of chance's mean error.
""")

# %% [markdown]
# These errors hold among the candidates, not beyond them. To see what your own budget buys, replay the most
# similar table that you have: set `table` and `budget`.
#
# ## Rows are not GPU-hours
#
# A budget counts rows, and rows differ in cost. Kernel time is not the whole bill either. A collector also
# allocates weights, compiles and warms up, and the tables record none of that. If it does so once for each
# model, a plan that visits many models saves less than its share of rows suggests.

# %%
say(f"""
    The example's rows take from {duration(sweep.latency.min())} to {duration(sweep.latency.max())}, and its
    planned {percent(budget / len(sweep))} hold {percent(measured.latency.sum() / sweep.latency.sum())} of the
    summed time. On the other tables, a planned 5% hold {percent(planned.time.min())} to
    {percent(planned.time.max())}.
""")

# %% [markdown]
# ## Exercises

# %%
half = max(8, budget // 2)
early = measured.head(half)
second = ks.plan(shapes, max(1, budget - half), measured=early)
unseen = rest.drop(second.index, errors="ignore")
half_error, whole_error, replanned_error = (
    percent(errors(known, unseen).mean())
    for known in (early, measured, sweep.loc[early.index.union(second.index)])
)
exercise(
    1,
    f"The slot ends after the first {count(half, 'row')} of the example's plan. What is lost?",
    f"Fit to `measured.head({half})`. The mean error is {half_error}, against {whole_error} for the whole "
    "plan, on rows that no plan on this page chose.",
)
exercise(
    2,
    "You get a second slot for the other half. Finish the list, or plan again?",
    f"Call `ks.plan(shapes, {len(second)}, measured=measured.head({half}))`. On the same rows, the mean "
    f"error is {replanned_error} after planning again, and {whole_error} after finishing the list. "
    "One replay is noisy, so trust the table above over this pair.",
)
