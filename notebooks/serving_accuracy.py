# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # How close is it to a real server?
#
# [The chapter on whole models](whole_model.ipynb) put a scheduler on top of the kernels. Here its *time per
# output token* (TPOT) and *time to first token* (TTFT) meet measured servers, beside NVIDIA's AIConfigurator
# 0.12.0. An *error* is the distance from the measurement, as a share of it.

# %% tags=["parameters"]
recompute = False  # True predicts the collection's runs afresh; it needs the collection and many minutes

# %% [markdown]
# ## On other people's benchmarks
#
# Two projects published runs that owe nothing to our tables. We keep only a summary of our errors on them.
#
# - **One server.** [llm-inferno's model-trainer](https://github.com/llm-inferno/model-trainer) ran
#   Llama-3.1-8B under vLLM, for one user or at an even rate. Its H100 and 16-bit weights are from a summary
#   of its paper. AIConfigurator takes no rate, so it is told the concurrency that was measured.
# - **Disaggregated.** [dstack's benchmarks](https://github.com/dstackai/benchmarks) ran gpt-oss-120b under
#   SGLang on H200s, with separate workers for prefill and decode.
#
# These runs set no constant. But we looked at them while choosing among variants of the model, so **they
# guided its form**, and your server may fare worse.

# %%
import numpy as np
import pandas as pd
import seaborn as sns

from kernelscale import plots
from kernelscale.experiments.scorecard import OURS, PEER, published
from kernelscale.publish.phrases import FRAMEWORKS, exercise, listed, times
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table, text
from kernelscale.serving import calibration

TIMES = {"tpot": "TPOT", "ttft": "TTFT"}


def both(shares):
    return f"{percent(shares.tpot, 1)} in TPOT and {percent(shares.ttft, 1)} in TTFT"


def show_shares(table, caption):
    show_table(table.rename(columns=TIMES), caption, formats=dict.fromkeys(TIMES.values(), ".1%"))


def summary(source, column):
    """One figure of an outside source, for each time."""
    return pd.Series({time: source[column.format(time)] for time in TIMES})


outside = published("serving_outside").set_index("source")
single, split = outside.loc["llm_inferno"], outside.loc["dstack_pd_ratio"]
FIGURES = {
    "Our median error": "{}_error",
    "AIConfigurator's": "peer_{}_error",
    "Our 90th percentile": "{}_error_90",
    "Inside our 90% interval": "{}_covered",
}
for name, source in (("One server", single), ("Disaggregated", split)):
    table = pd.DataFrame({label: summary(source, column) for label, column in FIGURES.items()}).T
    show_shares(table, f"{name}: {count(source.runs, 'run')}, of which we answer {count(source.answered)}.")
say(f"""
    On one server our median error is **{both(summary(single, "{}_error"))}**. On the disaggregated runs
    **our TPOT is {times(split.tpot_ratio)} the measured one**, and its interval holds only
    {percent(split.tpot_covered)} of them.
""")

# %% [markdown]
# We have not established the cause of the disaggregated error. Our guess is the experts, which are most of
# our decode step there. SGLang's table has only one kernel for them, and the same shape takes half as long in
# vLLM's table of that GPU. Measure such a deployment before you rely on its estimate.
#
# ## On the collection's runs
#
# AIConfigurator's package holds many more runs. Some are NVIDIA's, and the rest appear to be SemiAnalysis's
# [InferenceX](https://github.com/SemiAnalysisAI/InferenceX). Each keeps a fixed number of requests in flight.
# Those of one server set our constants, so we predict each model with constants from the *other* models.
#
# Their labels omit much. **Our headline uses server settings that we inferred** from InferenceX's launch
# scripts and AIConfigurator's generator, such as the tokens in a step and the cache's precision.
# AIConfigurator is not given those, and is not calibrated. "Labels only" is our error without them. In both
# we describe the client, with the true mean lengths where AIConfigurator gets the labelled ones, and assume
# an FP8 cache with quantised weights unless a script says otherwise.

# %%
runs, constants = published("serving"), published("serving_constants").set_index("framework")
if recompute:  # "Labels only" and AIConfigurator's answers stay as published
    timed = calibration.time_runs(runs)
    runs = runs.assign(**calibration.score_runs(timed))
    runs = runs.assign(**calibration.predict_runs(timed, "origin", "new_origin_"))
    runs = runs.assign(**calibration.is_covered(runs).add_suffix("_covered"))
    fitted = calibration.fit_frameworks(timed)
    constants = pd.DataFrame(fitted.values(), index=list(fitted))
runs["framework"] = runs.framework.map(FRAMEWORKS)

# %% tags=["show-input"]
from kernelscale.serving.calibration import errors

METHODS = {
    "": "Ours",
    "labels_only_": "Ours, labels only",
    "new_origin_": "Ours, one origin left out",
    "uncalibrated_": "Ours, with no constants",
    "peak_": "Peak rates, with constants",
    "uncalibrated_peak_": "Peak rates alone",
    "peer_": "AIConfigurator",
}
main = runs[runs["sample"] == "main"]  # the runs of one server
shared = main.dropna(subset=["tpot_ms", "peer_tpot_ms"])
medians = {name: errors(shared, prefix).median() for prefix, name in METHODS.items()}
medians = pd.DataFrame(medians).T

# %%
show_shares(medians[list(TIMES)], f"Median error on the {count(len(shared), 'run')} that both tools answer.")
say(f"""
    Of {count(len(main), "run")} of {count(main.model.nunique(), "model")}, we answer
    {count(main.tpot_ms.count())} and AIConfigurator {count(main.peer_tpot_ms.count())}. Our median error is
    **{both(medians.loc["Ours"])}**, or {both(medians.loc["Ours, labels only"])} from the labels only.
""")

# %% [markdown]
# Leaving out an *origin* predicts NVIDIA's runs from InferenceX's and the reverse. It is the nearer test of
# a new harness. *Peak rates* replace every kernel table by the GPU's datasheet, to show what the tables add.
#
# ### Where do we lose?


# %% tags=["show-input"]
def compare(rows):
    prefixes = ["", "labels_only_", "peer_"]
    table = {METHODS[prefix]: errors(rows, prefix).median() for prefix in prefixes}
    return pd.DataFrame(table).T.rename_axis("method")


groups = pd.concat(shared.groupby(by).apply(compare) for by in ["model", "framework"])
groups = groups.rename_axis(["group", "method"])


# %%
style = {"markers": ["o", "s", "D"], "linestyle": "", "markersize": 3.5, "dodge": 0.4}
colours = [plots.colour(OURS), plots.colour("overhead"), plots.colour(PEER)]
points = (100 * groups).reset_index()
axes = plots.figure(2, height=4.6, sharey=True)
for ax, (time, label) in zip(axes, TIMES.items(), strict=True):
    sns.pointplot(points, x=time, y="group", hue="method", palette=colours, ax=ax, **style)
    ax.set(xlabel=f"Median error in {label} (%)", ylabel="", xlim=(0, None))
    ax.get_legend().remove()
    ax.grid(axis="y", visible=True)
ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
show_figure(
    ax,
    "The same runs by model, then by framework. Further left is better.",
    "Dot plots of median error in TPOT and TTFT for each model and framework, ours beside AIConfigurator's.",
)


def losses(table, method="Ours"):
    """Each group and time in which AIConfigurator has the smaller error."""
    ours, peer = (table.xs(name, level="method").stack() for name in (method, "AIConfigurator"))
    return listed(
        f"{text(group)} in {TIMES[time]} ({percent(error, 1)} against {percent(peer[group, time], 1)})"
        for (group, time), error in ours[ours > peer].items()
    )


hardest = groups.xs("Ours", level="method").tpot.idxmax()
say(f"""
    We lose on **{losses(groups) or "no group"}**. From the labels only, we lose on
    {losses(groups, "Ours, labels only") or "no group"}. Our own worst TPOT is on {text(hardest)}.
""")

# %% [markdown]
# The causes of our misses are guesses, since the runs do not record them:
#
# - **Unlabelled features.** Some of DeepSeek's runs probably used speculative decoding or attention DP.
# - **Old frameworks.** The tables come from one recent version of each, and the runs from many.
# - **Runs that beat the hardware.** Their prompts may have hit a prefix cache, or fewer requests were in
#   flight than stated. They stay in every score, and we can count them:

# %%
measured_ms, least_ms = (
    main[f"{prefix}_ttft_ms"] + (main.osl - 1) * main[f"{prefix}_tpot_ms"]
    for prefix in ("measured", "uncalibrated_peak")
)
too_fast = (measured_ms < least_ms) & (main.batch <= main.max_batch)
say(f"In {count(too_fast.sum(), 'run')}, a request ended sooner than the GPU's peak rates allow.")

# %% [markdown]
# ### Disaggregated runs
#
# The collection's runs with prefill workers never set a constant.

# %% tags=["show-input"]
disaggregated = runs[runs["sample"] != "main"]
answered = disaggregated.dropna(subset=["tpot_ms", "peer_tpot_ms"])
by_framework = answered.groupby("framework").apply(compare)

# %%
table = pd.concat([pd.concat({"All": compare(answered)}), by_framework])
show_shares(
    table.drop("Ours, labels only", level=1)[list(TIMES)].rename_axis(["Framework", "Method"]),
    f"Median error on the {count(len(answered), 'run')} that both answer. Ours use the labels only.",
)
say(f"""
    We answer {count(disaggregated.tpot_ms.count())} of {count(len(disaggregated))}, with a median error of
    {both(errors(disaggregated).median())}. We lose on **{losses(by_framework) or "no framework"}**.
""")

# %% [markdown]
# ## Does the interval hold?
#
# A 90% interval is as wide as the errors on left-out models demand. It grows with experts and with many
# users, and in TTFT for a benchmark of equal lengths. To test it, we build each model's from the others'
# errors.


# %% tags=["show-input"]
def coverage(rows):
    return pd.Series({time: rows[f"{time}_covered"].mean() for time in TIMES})


kinds = {"One server": coverage(main), "Disaggregated": coverage(disaggregated)}
covered = pd.concat([pd.DataFrame(kinds).T, main.groupby("framework").apply(coverage)])
by_model = main.groupby("model").apply(coverage)

# %%
show_shares(covered, "The share of runs inside their 90% interval. The frameworks' rows are of one server.")
by_model.loc["the outside server"] = summary(single, "{}_covered")
shares = by_model.stack()


def named(cases):
    return listed(
        f"{text(name)} in {TIMES[time]} ({percent(share, 1)})" for (name, time), share in cases.items()
    )


say(f"""
    Runs of one model miss together. The interval is **too narrow**, holding under 80%, for
    {named(shares[shares < 0.8]) or "no model"}. It is **too wide**, holding over 98%, for
    {named(shares[shares > 0.98]) or "no model"}.
""")

# %% [markdown]
# A feature that no run behind the constants had, such as prefill workers, widens the interval by a guess. We
# raised that guess after seeing too few disaggregated TTFTs covered, so their coverage is no clean test.
#
# ## What was fitted?
#
# No constant belongs to a model or to a client. Each is a cost of the server that no kernel table times.

# %%
COSTS = {
    "kernel_gap_ms": "Gap between two kernels",
    "launch_ms": "Launch outside a CUDA graph",
    "sequence_overhead_ms": "Host's work per running request and step",
    "request_overhead_ms": "HTTP and the like, per request",
    "token_overhead_ms": "Tokenising, per token",
}
costs = constants[list(COSTS)].map(duration).rename(columns=COSTS)
costs.insert(3, "A prompt's kernels, slower by", constants.prefill_slowdown.map(percent))
show_table(costs.rename(index=FRAMEWORKS).T, "The constants. The last two are not fitted.")
others_ms = constants.launch_ms.drop("sglang").mean()
say(f"""
    SGLang's launch cost is {times(constants.launch_ms["sglang"] / others_ms)} the others'. It comes mostly
    from three large models with experts, so it may not suit a small dense one.
""")

# %% [markdown]
# A loaded server hides the last two. One is what remains of a published TTFT with almost no work on the GPU,
# and the other is our timing of a tokeniser; [Sources](../book/reference/sources.md) has both.
#
# ## What did the runs guide?
#
# Leaving a model out protects the constants' values, and nothing else. **The collection's runs also guided
# the model's form.** We chose which constants there are, which the frameworks share, and what widens an
# interval, while looking at the left-out scores of about 25 variants. So those scores are somewhat
# optimistic. We also changed seven rules of a step's time after seeing the runs. None has a fitted constant:
#
# 1. vLLM's latent decode module loses the floor that its unfused norms set.
# 2. Sparse prefill loses the host's floor that is in its rows.
# 3. Latent decode with an FP8 cache is no slower than with 16 bits.
# 4. A shared expert overlaps the routed ones, up to 256 tokens.
# 5. Block-FP8 GEMMs keep their quantising launch.
# 6. MiniMax's QK norm adds an all-reduce.
# 7. Experts behind an all-to-all use the tables for wide expert parallelism. This one followed the
#    disaggregated runs.
#
# ## What do five runs of your own buy?
#
# Calibrate on five of an outside source's runs, drawn at random, and predict the rest. Repeat that 20 times.

# %%
FIVE = {"Error before": "{}_error", "Error after": "five_{}_error", "Inside the interval": "five_{}_covered"}
table = {
    (name, label): summary(source, column)
    for name, source in (("One server", single), ("Disaggregated", split))
    for label, column in FIVE.items()
}
table = pd.DataFrame(table).T.rename_axis(["Runs", "Figure"])
show_shares(table, "Median error and coverage, in the median draw. Calibration can also make a time worse.")
say(f"""
    The choice of runs matters. In the worst draw, the error in TPOT is
    {percent(single.five_worst_tpot_error)} on one server and {percent(split.five_worst_tpot_error)} on the
    disaggregated runs.
""")

# %% [markdown]
# ## What to remember
#
# - Trust TPOT more than TTFT, which hangs on the client and on settings that people rarely record.
# - Trust one server more than a disaggregated deployment.
# - Give the estimate your server's real settings, and
#   [check it against your own benchmark](check_benchmark.ipynb).

# %%
keys = ["config", "gpu", "framework", "dtype", "tp", "ep", "dp", "batch", "isl", "osl"]
repeats = main[main.duplicated(keys, keep=False)].groupby(keys, dropna=False)
times_ms = repeats[["measured_tpot_ms", "measured_ttft_ms"]]
spread = np.median(times_ms.max() / times_ms.min() - 1, axis=0)
exercise(
    1,
    'Some settings in `published("serving")` were measured more than once. How well do they agree?',
    f"""
    There are {count(repeats.ngroups)} such settings. In the median one, the slowest run is above the fastest
    by {both(pd.Series(spread, list(TIMES)))}. No estimate from these settings alone could remove that.
    """,
)
