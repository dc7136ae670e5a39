# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
recompute = False  # True predicts every run afresh, which needs the collection and takes several minutes

# %%
import numpy as np
import pandas as pd

from kernelscale import plots
from kernelscale.experiments.scorecard import OURS, PEER, published
from kernelscale.publish.phrases import FRAMEWORKS, exercise, listed, times
from kernelscale.publish.prose import code, count, duration, percent, say, show_figure, show_table, text
from kernelscale.serving import calibration
from kernelscale.serving.calibration import MAIN, errors

METHODS = {"": "Ours", "uncalibrated_": "Ours, uncalibrated", "peer_": "AIConfigurator"}
STYLES = {
    "": {"marker": "o", "color": plots.colour(OURS)},
    "uncalibrated_": {"marker": "o", "color": plots.colour(OURS), "markerfacecolor": "white"},
    "peer_": {"marker": "D", "color": plots.colour(PEER)},
}
TIMES = {"tpot": "TPOT", "ttft": "TTFT"}

runs, constants = published("serving"), published("serving_constants").set_index("framework")
if recompute:
    timed = calibration.time_runs(runs)
    runs = runs.assign(**calibration.score_runs(timed))
    constants = pd.DataFrame(
        {name: calibration.fit_constants(timed, name)._asdict() for name in FRAMEWORKS}
    ).T
covered = calibration.is_covered(runs)
runs["ratio"] = runs.tpot_ms / runs.measured_tpot_ms
runs["Model"] = runs.model.str.removesuffix("-A22B-FP8")
runs["GPU"] = runs.gpu.str.removesuffix("_sxm").str.upper()
runs["Framework"] = runs.framework.map(FRAMEWORKS)
runs["Case"] = runs.Model + ", " + runs.Framework + ", " + runs.GPU
main = runs[runs["sample"] == MAIN]
shared = main.dropna(subset="peer_tpot_ms")


def error(rows, prefix=""):
    """The median error in each time. A run without an answer counts as missed by any margin."""
    return errors(rows, prefix).fillna(np.inf).median()


def both(found):
    return f"{percent(found.tpot, 1)} for TPOT and {percent(found.ttft, 1)} for TTFT"


ours, plain, peer = (error(shared, prefix) for prefix in METHODS)

# %%
say(f"""
    # Time per token is within {percent(ours.tpot)} for half of {count(len(shared), "measured serving run")}

    [The previous chapter](whole_model.ipynb) added kernels up into a server. A real server also schedules,
    samples and queues. How close does the sum come?

    AIConfigurator's package includes measurements of real servers. We take {count(len(main))} distinct runs
    of {listed(map(text, sorted(set(main.Model))))} on {listed(sorted(set(main.GPU)))} GPUs. In each, one
    server keeps a fixed number of requests in flight, and reports its *time to first token* (TTFT) and its
    *time per output token* (TPOT). AIConfigurator answers {count(len(shared))} of the runs, and we compare on
    those. Its predictions were recorded once, and the settings behind them were not kept.

    ## What was fitted to these runs?

    The kernel estimators never saw them. On top of the kernels come three constants for each framework:

    - **Step overhead** is the time in each step outside the kernels that we count.
    - **Request overhead** is the time before the first token outside any step, such as HTTP and tokenising.
    - **Burst share** is the share of requests that arrive together with all the others, and so find half of
      the other prompts ahead of them. The rest arrive evenly spread.
""")
names = {
    "step_overhead_ms": "Step overhead",
    "request_overhead_ms": "Request overhead",
    "burst_share": "Burst share",
}
show_table(
    constants.loc[list(FRAMEWORKS), list(names)]
    .rename(index=FRAMEWORKS, columns=names)
    .rename_axis("Framework"),
    "The constants, fitted to all of a framework's runs.",
    formats={"Step overhead": duration, "Request overhead": duration, "Burst share": percent},
)

# %% [markdown]
# We never score a run with constants that it helped to fit. Each model is predicted with constants from the
# *other* models of its framework. AIConfigurator is not calibrated on these runs, so we also show our error
# with all three constants at zero.
#
# One advantage remains. **We chose the formula, and which three constants to have, while looking at these
# runs.** A later section uses runs that played no such part.
#
# ## How close is it?

# %%
axes = plots.figure(2, 2, height=6.2, sharex="row", sharey="row")
colours = plots.palette(FRAMEWORKS.values())
for ax, (time, prefix) in zip(
    axes, [(time, prefix) for time in TIMES for prefix in ("", "peer_")], strict=True
):
    measured = f"measured_{time}_ms"
    for name, colour in colours.items():
        rows = shared[shared.Framework == name]
        ax.scatter(
            rows[measured], rows[f"{prefix}{time}_ms"], s=5, color=colour, alpha=0.5, linewidth=0, label=name
        )
    ax.tick_params(labelsize=7.5)
    ends = [shared[measured].min(), shared[measured].max()]
    ax.plot(ends, ends, color="black", linewidth=0.8)
    plots.log_axes(ax, "time", "time").set(
        title=f"{METHODS[prefix]}: {percent(error(shared, prefix)[time], 1)}",
        xlabel=f"Measured {TIMES[time]}",
        ylabel="" if prefix else f"Predicted {TIMES[time]}",
    )
axes[0].figure.legend(
    *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, markerscale=3
)
show_figure(
    axes[0],
    "Predicted against measured, with the median error above each panel. Below the line is too hopeful.",
    f"Four log-log scatter plots. Our median error is {both(ours)}; AIConfigurator's is {both(peer)}.",
)
summary = pd.DataFrame(
    {
        method: {
            f"{label} {name}": errors(shared, prefix)[time].quantile(share)
            for time, label in TIMES.items()
            for name, share in (("median", 0.5), ("90th percentile", 0.9))
        }
        for prefix, method in METHODS.items()
    }
).T
show_table(
    summary.rename_axis("Method"),
    "Error as a share of the measurement.",
    formats=dict.fromkeys(summary, ".1%"),
)
verdicts = {time: "lower" if plain[time] < peer[time] else "higher" for time in TIMES}
peak, raw_peak = error(shared, "peak_"), error(shared, "uncalibrated_peak_")
say(f"""
    Our median error is **{both(ours)}**, against AIConfigurator's {both(peer)}. Without calibration ours is
    {verdicts["tpot"]} than AIConfigurator's for TPOT, and **{verdicts["ttft"]} for TTFT**. A first token
    waits for the client, the web server and other prompts, and no kernel table knows about those.

    Do the kernel tables earn their keep? Replace every one with the GPU's peak rates, and the error in TPOT
    is {percent(raw_peak.tpot)}. Fit the three constants to that, and it is {percent(peak.tpot)}, or
    {times(peak.tpot / ours.tpot)} the error with tables.

    ## By model, GPU and framework
""")

# %%
groups = [(name, rows) for column in ("Model", "GPU", "Framework") for name, rows in shared.groupby(column)]
places = np.arange(len(groups)) + 0.6 * np.repeat(range(3), shared[["Model", "GPU", "Framework"]].nunique())
axes = plots.figure(2, height=4.2, sharey=True)
for ax, (time, label) in zip(axes, TIMES.items(), strict=True):
    for prefix, method in METHODS.items():
        values = [100 * error(rows, prefix)[time] for _, rows in groups]
        ax.plot(values, places, linestyle="", markersize=5, label=method, **STYLES[prefix])
    ax.set(xlabel=f"Median error in {label} (%)", xlim=(0, None), ylim=(places[-1] + 0.6, -0.6))
axes[0].set_yticks(places, [f"{name} ({len(rows)})" for name, rows in groups])
axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
show_figure(
    axes[0],
    "The same runs, grouped three ways, with the number of runs in brackets. Further left is better.",
    "Dot plots of median error in TPOT and TTFT for each model, GPU and framework, for three methods.",
)
lost = {
    label: listed(text(name) for name, rows in groups if error(rows)[time] > error(rows, "peer_")[time])
    for time, label in TIMES.items()
}
say(
    " ".join(
        f"In {label}, **we lose on {names}**." if names else f"In {label}, we lead in every group."
        for label, names in lost.items()
    )
)

# %%
campaigns = main.groupby("Case")
worst = pd.DataFrame(
    {
        "Runs": campaigns.size(),
        "Ours": campaigns.ratio.median(),
        "Uncalibrated": campaigns.apply(
            lambda rows: (rows.uncalibrated_tpot_ms / rows.measured_tpot_ms).median()
        ),
        "AIConfigurator": campaigns.apply(lambda rows: (rows.peer_tpot_ms / rows.measured_tpot_ms).median()),
    }
)
worst = worst.loc[np.log(worst.Ours).abs().nlargest(5).index]
say("## What do we miss?")
show_table(
    worst,
    "The five cases with the largest bias: the median of predicted over measured TPOT.",
    formats=dict.fromkeys(worst.columns[1:], times),
)
sglang = shared[shared.framework == "sglang"]
waits = (sglang.ttft_ms / sglang.measured_ttft_ms).groupby(sglang.Model).median()
measured_life_ms, least_life_ms = (
    main[f"{prefix}_ttft_ms"] + (main.osl - 1) * main[f"{prefix}_tpot_ms"]
    for prefix in ("measured", "uncalibrated_peak")
)
impossible = main[(measured_life_ms < least_life_ms) & (main.batch <= main.max_batch)]
undivided = shared[shared.dp == 1]
queued = main[main.batch > main.max_batch]
say(f"""
    **How requests arrive.** The burst share belongs to the load generator more than to the framework, and the
    runs do not record it. Take SGLang, which has only {count(sglang.Model.nunique(), "model")}
    here. With constants from the others, we predict {times(waits.max())} the measured TTFT for
    {text(waits.idxmax())} and {times(waits.min())} for {text(waits.idxmin())}. Our guess is that the first
    had spread-out arrivals and the second had bursts. Calibration
    takes SGLang's error in TPOT from {percent(error(sglang, "uncalibrated_").tpot)} to
    {percent(error(sglang).tpot)}. If you know your traffic, set `burst_share` yourself.

    **Versions.** The tables come from one recent version of each framework. The runs name
    {count(main.version.nunique())} versions, and {count(main.version.isna().sum())} runs name none. A kernel
    that has since been tuned makes us too hopeful about an old run.

    **Settings that were not recorded.** We assume an FP8 cache with quantised weights, 16-bit weights where
    the label is empty, and 8,192 prompt tokens a step. With a 16-bit cache everywhere, the error in TPOT
    would be {percent(error(shared, "wide_cache_").tpot, 1)}. Some labels count the GPUs twice, and we correct
    those by a rule in `benchmarks/serving.py`. They are the runs with data-parallel attention, and may have
    misled AIConfigurator. Without them its error in TPOT is {percent(error(undivided, "peer_").tpot, 1)},
    and ours {percent(error(undivided).tpot, 1)}.
""")
if len(impossible):
    (model, framework), most = next(iter(impossible.value_counts(["Model", "Framework"]).items()))
    say(f"""
        **Runs that beat the hardware.** In {count(len(impossible), "run")}, {count(most)} of them
        {text(model)} on {framework}, a request was over sooner than the stated work would allow at the
        GPU's peak rates. Our guess is that their prompts hit a prefix cache, or that fewer requests were in
        flight than stated. They stay in every score.
    """)
if len(queued):
    say(f"""
        **Full memory.** By our count, {count(len(queued), "run")} had more requests than fit, so that some
        had to queue. There TTFT hangs on the exact capacity, and our median error in it is
        {percent(error(queued).ttft)}.
    """)
rest = main.drop(shared.index)
say(f"""
    Of the {count(len(rest), "run")} that AIConfigurator does not answer, we answer
    {count(rest.tpot_ms.notna().sum())}, with a median error of {both(error(rest))}.
""")

# %%
fresh = runs[runs["sample"] != MAIN]
deepseek = fresh[fresh["sample"] == "DeepSeek-V3"]
say("""
    ## Runs that played no part in the design

    Two more sets of runs guided neither the formula nor the constants. One is DeepSeek-V3, whose latent
    attention and shared experts no model above has. The other is the models above on other GPUs. We have no
    predictions from AIConfigurator for either.
""")
table = pd.DataFrame(
    {"Case": case, "Runs": len(rows)}
    | {
        label: f"{percent(error(rows)[time])} ({percent(error(rows, 'uncalibrated_')[time])})"
        for time, label in TIMES.items()
    }
    for case, rows in fresh.groupby("Case")
)
show_table(table, "Median error on fresh runs, with the uncalibrated error in brackets.")
keys = ["model", "gpu", "framework", "dtype", "tp", "ep", "dp", "batch", "isl", "osl"]
twice = fresh.groupby(keys).filter(lambda rows: len(rows) == 2).groupby(keys).measured_tpot_ms
disagreement = twice.max() / twice.min()
erratic = disagreement.idxmax()
hardest = max((rows for _, rows in deepseek.groupby("Case")), key=lambda rows: error(rows).tpot)
say(f"""
    DeepSeek-V3's {count(len(deepseek), "run")} have a median error of **{both(error(deepseek))}**, and the
    {count(len(fresh) - len(deepseek))} on other GPUs {both(error(fresh.drop(deepseek.index)))}. DeepSeek-V3
    is worst on {hardest.Framework.iloc[0]} and {hardest.GPU.iloc[0]}. Had we assumed a 16-bit cache there,
    the {percent(error(hardest).tpot)} would be {percent(error(hardest, "wide_cache_").tpot)}, so name your
    `kv_dtype`. Some measurements are erratic themselves: one setting of {text(erratic[0])} on
    {code(erratic[1])} was run twice, with TPOTs {times(disagreement.max())} apart.

    **No run here checks windowed, sparse or linear attention, or the Mamba2 hybrids.** Treat an estimate for
    one as unvalidated. [The list of models](models.ipynb) says how much of each one's time a table backs.

    ## Does the interval hold?

    A framework's 90% interval spans the middle 90% of its held-out errors, and is never narrower than that of
    all frameworks together. We added that floor after seeing how often the interval missed without it. To
    test the interval, we build each model's from the other models' errors.
""")
sets = {**dict(list(main.groupby("Framework"))), "All of these": main, "Fresh runs": fresh}
coverage = pd.DataFrame({name: covered.loc[rows.index].mean() for name, rows in sets.items()}).T
show_table(
    coverage[list(TIMES)].rename(columns=TIMES).rename_axis("Runs"),
    "The share of runs inside their 90% interval.",
    formats=dict.fromkeys(TIMES.values(), percent),
)
weakest = coverage.tpot.idxmin()
say(f"""
    For a model that it has not seen, the interval on TPOT holds {percent(coverage.tpot["All of these"])} of
    the time. It is weakest for {weakest}, at {percent(coverage.tpot[weakest])}. Runs of one model miss
    together, so a handful of models says less than the number of runs suggests.

    ## What to remember

    Expect TPOT within {percent(ours.tpot)} half of the time, and within
    {percent(summary.loc["Ours", "TPOT 90th percentile"])} nine times in ten. For TTFT the figures are
    {percent(ours.ttft)} and {percent(summary.loc["Ours", "TTFT 90th percentile"])}: it depends on your client
    as much as on your GPU. Trust the interval on TPOT least for {weakest}, where it held
    {percent(coverage.tpot[weakest])} of the runs.

    Every run and prediction ships with the package, so you can score the slice that resembles your server.
""")

# %% tags=["show-input"]
mine = published("serving").query("framework == 'vllm' and batch >= 32")
typical = errors(mine).tpot.median()
print(f"Median error in TPOT over {len(mine)} runs: {typical:.1%}")

# %%
repeats = main.groupby(keys).filter(lambda rows: len(rows) > 1).groupby(keys)
spread = repeats[["measured_tpot_ms", "measured_ttft_ms"]].agg(lambda ms: ms.max() / ms.min() - 1).median()
exercise(
    1,
    "Some settings were measured more than once. How well do the measurements agree with each other?",
    f"""
    There are {count(repeats.ngroups)} such settings. In the median one, the slowest run is
    {percent(spread.measured_tpot_ms)} above the fastest in TPOT, and {percent(spread.measured_ttft_ms)} in
    TTFT. No estimate from these settings alone could remove that part of the error.
    """,
)
keys.remove("tp")
dense = main[(main.ep == 1) & (main.dp == 1)].groupby([*keys, "tp"])[["measured_tpot_ms", "tpot_ms"]].median()
gains = (dense / dense.groupby(keys).shift()).dropna()
exercise(
    2,
    "You want to know by what factor more GPUs would cut TPOT. Is that easier to predict than the time?",
    f"""
    Take the {count(len(gains), "pair")} of settings that differ only by one step in {code("tp")}. The median
    error in the ratio of their TPOTs is {percent(errors(gains).tpot.median())},
    against {percent(error(main).tpot)} in the times themselves. Whatever bias two runs share cancels in
    their ratio.
    """,
)
