# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "moe"  # a bundled name or a path, of any family: the measured sweep on which a plan is tried
budget = 700  # how many shapes there is time to measure; at most half of the table is used
recompute = False  # True replays the two bundled tables again, which takes a few minutes

# %%
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.experiments.plan_replay import replay
from kernelscale.experiments.scorecard import published
from kernelscale.measurements import prepare
from kernelscale.publish.phrases import exercise
from kernelscale.publish.prose import code, count, duration, percent, say, show_figure, show_table

TABLES = {"moe": "MoE", "prefill_attention": "Prefill attention"}
STRATEGIES = {"planned": "Planned", "rounds": "In rounds", "thinned": "Thinned", "random": "Random"}
STYLES = {"planned": ("o-", "kernelscale"), "thinned": ("s--", "interpolation"), "random": ("^:", "overhead")}
SHARE, GOOD_MEDIAN = 0.05, 3

runs = published("planning")
if recompute:
    cells = runs[runs.role == "bundled"].groupby(["table", "share", "strategy"]).size()
    again = [
        replay(name, [part], [strategy], seeds=int(seeds)).assign(table=name, role="bundled")
        for (name, part, strategy), seeds in cells.items()
    ]
    runs = pd.concat([*again, runs[runs.role != "bundled"]])
scores = runs.groupby(["table", "strategy", "share"])[["rows", "mean", "median", "p90", "time"]].mean()
short = scores.xs(SHARE, level="share")
errors = short["mean"].unstack()
ratios = errors.div(errors["random"], axis=0)
roles = runs.groupby("table", sort=False).role.first()
new = roles.index[roles == "new"]


def share(value):
    """The results hold percentages."""
    return percent(value / 100)


def span(values):
    return f"{share(values.min())} to {share(values.max())}"


def change(ratio):
    return f"{percent(abs(1 - ratio), 0)} {'less' if ratio < 1 else 'more'}"


def title_of(name):
    *stack, family = name.split("/")
    gpu = stack[0].removesuffix("_sxm").removesuffix("_server").replace("_", " ").upper() if stack else ""
    return ", ".join(filter(None, [TABLES[family], gpu]))


# %%
planned = short.xs("planned", level="strategy").loc[list(TABLES)]
new_medians = short["median"].xs("planned", level="strategy")[new]
say(f"""
    # A planned {percent(SHARE, 0)} of a new sweep gives the rest a median error of {span(new_medians)}

    You have a short GPU slot and a long list of shapes. Which should you measure, and how wrong will the
    estimates of the others be?

    Neighbouring rows of a sweep mostly repeat each other. Once you have timed 1,024 and 4,096 tokens, 2,048
    holds little news. `ks.plan` picks the rows that hold the most.

    ## Make a plan

    Try it on {code(table) if table in TABLES else "your table"}, which is already measured, so that the
    result can be checked. The planner sees only the shapes. We then look up the chosen rows' latencies,
    fit to them, and estimate all the other rows. That is a *replay*.
""")
ready = prepare(table)
sweep = ready.rows.assign(**ready.stack)
sweep.attrs["family"] = ready.family.name
budget = max(8, min(budget, len(sweep) // 2))

# %% tags=["show-input"]
shapes = sweep.drop(columns="latency")
# Or: kernelscale plan shapes.csv --budget 700 -o plan.csv
chosen = ks.plan(shapes, budget)

measured = sweep.loc[chosen.index]  # here you would run the kernels
model = ks.fit(measured, calibrate=False)

# %%
family = ready.family
varying = [column for column in family.text_columns + family.number_columns if sweep[column].nunique() > 1]
first = chosen[varying].head(4).astype(str).T.set_axis(range(1, 5), axis=1).rename_axis("Pick")
show_table(first, f"The first four of {count(budget, 'shape')}, chosen from {count(len(sweep))}.")
rest = sweep.drop(chosen.index)
error = (model.predict(rest, warn=False).latency_ms / rest.latency - 1).abs()
say(f"""
    On the {count(len(rest), "row")} that the fit never saw, the median error is {percent(error.median())} and
    the mean is {percent(error.mean())}. One row in ten is off by more than {percent(error.quantile(0.9))}.
    The list is in order of value, so if the slot ends early, what you have is still a good plan.
""")

# %% [markdown]
# ## How it chooses
#
# The estimator is a law with a correction, and the correction assumes that similar shapes miss the law in
# similar ways. That assumption says how much one measurement tells about every other shape, and it says so
# before anything is measured. The planner takes the shape that removes the most doubt, summed over all the
# candidates, notes what is then known, and repeats. Each kernel, such as one precision on one backend, gets a
# row before any gets a second.
#
# One thing cannot be known in advance: where the kernel behaves oddly. If you can measure in rounds, pass
# what you have as `measured=`. The planner then forecasts each measurement from the others, and spends more
# where those forecasts miss.
#
# ## Error against budget
#
# Two simpler ways to shorten a sweep serve as yardsticks. *Random* draws rows by lot. *Thinned* keeps evenly
# spaced sizes on each curve (the shapes that differ only in size), and starts each curve at another place.
# *In rounds* is the planner again, with its budget spent in three rounds.

# %%
axes = plots.figure(2, 2, height=5, sharex=True)
for ax, (measure, name) in zip(axes, [(m, n) for m in ("mean", "median") for n in TABLES], strict=True):
    for strategy, (style, colour) in STYLES.items():
        line = scores.loc[name, strategy][measure]
        ax.plot(100 * line.index, line, style, color=plots.colour(colour), label=STRATEGIES[strategy])
    ax.plot(100 * SHARE, short[measure][name, "rounds"], "D", color=plots.colour("law"), label="In rounds")
    plots.log_axes(ax, "number", None)
    ax.set(ylabel=f"{measure.capitalize()} error (%)", ylim=(0, None))
    ax.set(title=TABLES[name]) if measure == "mean" else ax.set(xlabel="Rows measured (% of the table)")
plots.legend(axes[0])
show_figure(
    axes[0],
    "Error on the rows that were not chosen, averaged over seeds. Three rounds were tried at one budget.",
    f"Error against the share of rows measured. At {percent(SHARE, 0)}, the plan's mean error is "
    f"{span(planned['mean'])}.",
)


def enough(name):
    medians = scores.loc[name, "planned"]["median"]
    good = medians.index[medians < GOOD_MEDIAN]
    if good.empty:
        return f"more than {percent(medians.index.max(), 0)} of the rows"
    return f"{percent(good.min(), 0)} of the rows ({count(scores.rows[name, 'planned', good.min()])})"


guided = published("sweep").set_index("name").guided.reindex(new, fill_value=False)
doubled = scores["mean"].xs(("random", 2 * SHARE), level=["strategy", "share"])
say(f"""
    Notice how little a doubled budget buys. Twice as many random rows leave
    {change(doubled["moe"] / errors["random"]["moe"])} mean error on MoE, and
    {change(doubled["prefill_attention"] / errors["random"]["prefill_attention"])} on attention. The law
    supplies the trend from a few rows; what remains is local, and takes many rows to learn.

    Of the budgets tried, the smallest at which a plan keeps the median error under {GOOD_MEDIAN}% is
    **{enough("moe")} for MoE** and **{enough("prefill_attention")} for attention**.

    ## Does planning beat chance?

    The planner was tuned on the two bundled tables and on two others, not shown. The {len(new)} tables marked
    *new* played no part in that{f", though {guided.sum()} of them guided the laws" * bool(guided.any())}.
    Large tables from other GPUs were cut to a sample of whole curves.
""")
versus = errors.loc[roles.index, list(STRATEGIES)].rename(columns=STRATEGIES)
versus[f"Random, {percent(2 * SHARE, 0)}"] = doubled
show_table(
    versus.assign(Role=roles)[["Role", *versus]].rename(index=title_of).rename_axis("Table"),
    f"Mean error on the unchosen rows with {percent(SHARE, 0)} measured, averaged over "
    f"{runs.seed.nunique()} seeds. The last column has twice the budget, and fewer seeds.",
    formats=dict.fromkeys(versus, share),
)
typical = ratios.loc[new].median()
clear = (ratios[["planned", "rounds"]] <= 0.9).sum()
halved = errors[["planned", "rounds"]].le(doubled, axis=0).sum()
say(f"""
    On the median new table, one plan has {change(typical["planned"])} error than a random choice, three
    rounds have {change(typical["rounds"])}, and thinning has {change(typical["thinned"])}.
    One plan is at least a tenth better than chance on {clear["planned"]} of all {len(roles)} tables, and
    rounds on {clear["rounds"]}. One plan does worst on “{title_of(ratios["planned"].idxmax())}”, with
    {change(ratios["planned"].max())} error than chance.

    Can planning stand in for twice the rows? One plan matches the last column on
    {halved["planned"] or "none"} of the {len(roles)} tables, and rounds on {halved["rounds"] or "none"}.

    ## Rows are not GPU-hours

    A budget counts rows, and rows differ in cost: those of the example run from
    {duration(sweep.latency.min())} to {duration(sweep.latency.max())}.
    Its {percent(budget / len(sweep))} of the rows hold
    {percent(measured.latency.sum() / sweep.latency.sum())} of the summed kernel time. Over all the replays at
    {percent(SHARE, 0)}, a plan's rows hold {span(short.time.xs("planned", level="strategy"))}.

    Kernel time is not the whole bill either. A collector also allocates weights, compiles and warms up, and
    the tables record none of that. If it does so once for each model, a plan that visits many models saves
    less than its share of rows suggests.

    ## What to remember

    - With {percent(SHARE, 0)} of a large sweep, expect a median error of
      {span(new_medians)} and a mean of {span(errors["planned"][new])}, as on the new tables. This holds among
      the candidates, not beyond them.
    - Against a random choice, one plan leaves about {change(typical["planned"])} error, and three rounds
      about {change(typical["rounds"])}.
    - To see what your own budget buys, replay the most similar table that you have: set `table` and `budget`.

    ## Exercises
""")

# %%
half = max(8, budget // 2)
early = sweep.loc[chosen.index[:half]]
second = ks.plan(shapes, max(1, budget - half), measured=early)
both = pd.concat([early, sweep.loc[second.index]])
unseen = rest.drop(second.index, errors="ignore")


def mean_error(rows):
    found = ks.fit(rows, calibrate=False).predict(unseen, warn=False)
    return percent((found.latency_ms / unseen.latency - 1).abs().mean())


exercise(
    1,
    f"The slot ends after the first {count(half, 'row')} of the example's plan. What is lost?",
    f"Fit to `measured.head({half})`. The mean error is {mean_error(early)}, against "
    f"{mean_error(measured)} for the whole plan, on rows that no plan on this page chose.",
)
exercise(
    2,
    "You get a second slot for the other half. Finish the list, or plan again?",
    f"Call `ks.plan(shapes, {len(second)}, measured=measured.head({half}))`. On the same rows, the mean "
    f"error is {mean_error(both)} after planning again, and {mean_error(measured)} after finishing the list. "
    "One replay is noisy, so trust the table above over this pair.",
)
