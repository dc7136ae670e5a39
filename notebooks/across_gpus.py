# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
first = "h100_sxm"  # three GPUs of the collection, in the order in which you would upgrade
second = "h200_sxm"
third = "b200_sxm"
framework = "vllm"  # or "sglang" or "trtllm": the newest tables of these three GPUs are compared
recompute = False  # True repeats every trial of the transfer recipe, which takes a few minutes

# %%
import warnings

import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis.compare.changes import mean_ratio
from kernelscale.devices import DEVICES, find_device
from kernelscale.experiments.scorecard import geometric_mean, published
from kernelscale.experiments.transfer_trial import MAX_ROWS, trial
from kernelscale.kernels.base import BOUNDS
from kernelscale.kernels.mamba2 import PHASES
from kernelscale.measurements import prepare, select
from kernelscale.publish.phrases import FRAMEWORKS, against, amount, exercise, listed, times, wins_from
from kernelscale.publish.prose import (
    count,
    duration,
    folded,
    markdown_table,
    number,
    percent,
    say,
    show_figure,
    show_table,
    text,
)
from kernelscale.tables.collection import find_entry

KERNELS = {
    "gemm": "GEMM", "moe": "MoE", "decode_attention": "Decode attention",
    "prefill_attention": "Prefill attention", "mla_bmm": "MLA BMM",
}  # fmt: skip
SIXTEEN_BIT = {
    "gemm": {"gemm_dtype": "bf16"},
    "moe": {"moe_dtype": "bf16"},
    "decode_attention": {"attn_dtype": "bf16", "kv_cache_dtype": "bf16"},
    "prefill_attention": {"attn_dtype": "bf16", "kv_cache_dtype": "bf16"},
}
LARGE_BYTES = 5e8  # several times the largest L2 cache
warnings.filterwarnings("ignore", ".*rows with another version", ks.KernelscaleWarning)  # said in a caption


def name_of(gpu):
    return gpu.removesuffix("_sxm").removesuffix("_server").replace("_", " ").upper()


def step_name(old, new):
    return f"{name_of(old)} → {name_of(new)}"


def span(values, form):
    low, high = form(min(values)), form(max(values))
    return low if low == high else f"{low} to {high}"


def legend_above(ax):
    handles, labels = ax.get_legend_handles_labels()
    ax.figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), columnspacing=1)


steps = {step_name(*gpus): gpus for gpus in ((first, second), (second, third))}
gains = []
# A framework's very newest MoE table can be a small addition, so go by the version of its GEMM table.
versions = {gpu: find_entry(f"{gpu}/{framework}/gemm").version for gpu in (first, second, third)}
for family, labels in SIXTEEN_BIT.items():
    # Both comparisons start from the first GPU, so that a shape keeps its labels throughout.
    names = {gpu: f"{gpu}/{framework}/{version}/{family}" for gpu, version in versions.items()}
    one, two = (ks.compare(names[first], names[gpu], **labels).shared for gpu in (second, third))
    keys = list(one.columns[: one.columns.get_loc("kernel")])
    shared = one.merge(two[keys].assign(third_ms=two.new_ms))
    work, device = ks.work(shared[keys], family), find_device(first)
    shared["regime"] = pd.DataFrame({
        "overhead": shared.old_ms.quantile(0.01), "memory": work.bytes / device.memory_tb_per_s / 1e9,
        "compute": work.flops / device.tflops_16bit / 1e9,
    }).idxmax(axis=1)  # fmt: skip
    speedups = (shared.old_ms / shared.new_ms, shared.new_ms / shared.third_ms)
    for step, speedup in zip(steps, speedups, strict=True):
        for regime, part in shared.assign(ratio=speedup).groupby("regime"):
            gains.append({"step": step, "kernel": KERNELS[family], "regime": regime, **mean_ratio(part)})
gains = pd.DataFrame(gains).query("shapes >= 100")
gemm = gains[gains.kernel == "GEMM"].set_index(["step", "regime"]).ratio
early, late = steps

# %%
METHODS = {
    "transfer": "Transfer",
    "alone": "The 50 alone",
    "datasheet": "Datasheet",
    "one ratio": "One ratio",
}
CASE = ["role", "source", "target", "stack", "family", "seed"]
trials = published("transfer")
if recompute:
    warnings.filterwarnings("ignore", ".*measured more than once", ks.KernelscaleWarning)  # medians serve
    trials = pd.concat(
        trial(*(f"{case[gpu]}/{case['stack']}/{case['family']}" for gpu in ("source", "target")),
              seed=case["seed"]).assign(**case)
        for case in trials[CASE].drop_duplicates().to_dict("records")
    )  # fmt: skip
trials["pair"] = list(map(step_name, trials.source, trials.target))
test = trials[trials.role == "test"]
cells = trials.groupby(["role", "pair", "family", "method"], sort=False)["mean"].mean().unstack() / 100
errors = cells.loc["test"]
overall = errors.apply(geometric_mean)
by_pair = cells.groupby(["role", "pair"], sort=False).agg(geometric_mean)[list(METHODS)]

# %%
title = (
    f"A new GPU from 50 measurements: {percent(overall.alone)} error alone, "
    f"{percent(overall.transfer)} with another GPU's table"
)
say(f"""
    # {title}

    A new GPU's datasheet promises more bandwidth and more arithmetic. How much of that will your kernels see?
    And if you can borrow the GPU for only a few minutes, what should you measure?

    This chapter reads the public collection from which the five bundled tables come. It needs the `upstream`
    extra.

    ## How close does each GPU come to its datasheet?
""")
tables = {gpu.name: select(ks.load(f"{gpu.name}/vllm/gemm"), SIXTEEN_BIT["gemm"]) for gpu in DEVICES}
grid = pd.concat(rows[["m", "n", "k"]].drop_duplicates() for rows in tables.values()).value_counts()
grid = grid[grid == len(tables)].index.to_frame(index=False)
sheet = {}
for gpu, whole in tables.items():
    rows, device = whole.merge(grid), find_device(gpu)
    summary, work = ks.fit(rows, correction=False, calibrate=False).summary(), ks.work(rows)
    terms, tb_per_s = summary.coefficients.set_index("term"), work.bytes / rows.latency / 1e9
    sheet[name_of(gpu)] = {
        **terms.value, **terms.standard_error.add_suffix("_error"), "version": rows.version.iloc[0],
        "memory_peak": device.memory_tb_per_s, "memory_best": tb_per_s[work.bytes > LARGE_BYTES].max(),
        "memory_any": tb_per_s.max(),  "compute_peak": device.tflops_16bit,
        "compute_best": (work.flops / rows.latency / 1e9).max(),
        "floor_ms": rows.latency[work.bytes < 1e5].median(), "law_error": summary.kernels.median_error.max(),
    }  # fmt: skip
sheet = pd.DataFrame.from_dict(sheet, orient="index").rename_axis("GPU")
usual = sheet.version.mode()[0]
odd = [f"{text(version)} on the {gpu}" for gpu, version in sheet.version.items() if version != usual]


def fitted(term):
    def written(value, error):
        decimals = max(0, -int(np.floor(np.log10(error))))
        return f"{value:,.{decimals}f}±{error:.{decimals}f}"

    pairs = zip(sheet[term], sheet[f"{term}_error"], strict=True)
    return [written(value, error) if 0 < error < value else "not pinned down" for value, error in pairs]


say(f"""
    Take the plainest kernel, a 16-bit matrix product (GEMM), on the {count(len(grid), "shape")} that all
    {count(len(sheet), "GPU")} measured. The framework is vLLM {text(usual)}{f" ({listed(odd)})" * bool(odd)}.
    Three numbers answer to the name "bandwidth", and likewise for arithmetic:

    - **Peak:** the datasheet's rate without sparsity, as AIConfigurator lists it.
    - **Best:** the highest rate that any one row achieved. This is a measurement. For bandwidth,
      only rows that move over {amount(LARGE_BYTES, "B")} count, since they cannot sit in the GPU's L2 cache.
    - **Fitted:** the coefficient of weight traffic, or of arithmetic, in [the GEMM law](gemm.ipynb), with its
      standard error. This is the price of one term among several.
""")
show_table(
    pd.DataFrame({
        "Peak TB/s": sheet.memory_peak, "Best TB/s": sheet.memory_best,
        "Fitted TB/s": fitted("weight_traffic"), "Peak TFLOP/s": sheet.compute_peak,
        "Best TFLOP/s": sheet.compute_best, "Fitted TFLOP/s": fitted("math"),
    }),
    "Memory bandwidth and 16-bit arithmetic. Fitted values are ± one standard error.",
)  # fmt: skip

# %%
panels = plots.figure(2, sharey=True, sharex=True, height=3.6)
for ax, bound, term in zip(panels, ("memory", "compute"), ("weight_traffic", "math"), strict=True):
    peak = sheet[f"{bound}_peak"]
    ax.axvline(1, color="black", linewidth=0.8, label="Peak")
    ax.plot(
        sheet[f"{bound}_best"] / peak, sheet.index, "o", color=plots.colour("measured"), label="Best achieved"
    )
    ax.errorbar(
        sheet[term] / peak, sheet.index, xerr=2 * sheet[f"{term}_error"] / peak, fmt="D", mfc="none",
        color=plots.colour("law"), linewidth=1, label="Fitted, ± two standard errors",
    )  # fmt: skip
    ax.set_xlabel(f"Share of the datasheet's {'bandwidth' if bound == 'memory' else 'FLOP rate'}")
    ax.xaxis.set_major_formatter(lambda value, _: percent(value, 0))
ax.invert_yaxis()
legend_above(ax)
show_figure(
    ax,
    "The same rates, as shares of the datasheet.",
    "Achieved and fitted bandwidth and FLOP rate of ten GPUs, as shares of their datasheet peaks.",
)
reached = {bound: sheet[f"{bound}_best"] / sheet[f"{bound}_peak"] for bound in ("memory", "compute")}
excess, cached = sheet.weight_traffic / sheet.memory_peak, sheet.memory_any / sheet.memory_peak
say(f"""
    At their best the GPUs reach {span(reached["memory"], percent)} of their bandwidth, and
    {span(reached["compute"], percent)} of their FLOP rate. In arithmetic, the
    {reached["compute"].idxmin()} falls furthest short.
""")
say(f"""
    **A fitted rate is not a property of the hardware.** The rate for weights is above the datasheet's on
    {count((excess > 1).sum(), "GPU")}, and that for arithmetic on
    {count((sheet["math"] > sheet.compute_peak).sum())}. The same laws have another bandwidth, for the tokens'
    inputs and outputs, and that one is {span(sheet.token_traffic / sheet.memory_peak, times)} the peak.

    There are two likely reasons. Terms trade off: several grow with the same dimensions, and one can take
    another's time. And a benchmark rereads small matrices from L2: on the {cached.idxmax()}, one row appears
    to move data at {times(cached.max())} the peak. Standard errors know of neither bias. Use a coefficient
    inside its law, and the best achieved rate for a hand estimate.
""")

# %%
show_table(
    pd.DataFrame({
        "Measured floor (µs)": sheet.floor_ms * 1e3, "Fitted launch (µs)": fitted("launch"),
        "Fitted first wave (µs)": fitted("first_wave"), "The law's error": sheet.law_error,
    }),
    "Fixed costs, which no datasheet lists. The floor is the median time of shapes under 100 kB. The law's "
    "error is its median over all shapes, in sample.",
    formats={"The law's error": percent},
)  # fmt: skip
alike = sheet.floor_ms < 3 * sheet.floor_ms.median()
slow = listed(f"the {gpu} takes {duration(floor)}" for gpu, floor in sheet.floor_ms[~alike].items())
say(f"""
    The floor is {span(sheet.floor_ms[alike], duration)} on {count(alike.sum(), "GPU")} whose bandwidths are
    {times(sheet.memory_peak[alike].max() / sheet.memory_peak[alike].min())} apart{f"; {slow}" * bool(slow)}.
    In the law, every shape pays two fixed costs: a launch, which always adds, and a first wave of work, which
    larger shapes hide. Small shapes show only their sum, so read the two together.
""")

# %%
say(f"""
    ## What does an upgrade buy?

    That depends on the *regime*: whether overhead, memory traffic or arithmetic takes most of a call's time.
    We sort shapes by a hand estimate for the {text(name_of(first))}, so that no fit has a say. Overhead is
    the time of the kernel's fastest calls, memory is bytes over the datasheet's bandwidth, and compute is
    FLOPs over its rate. The largest of the three names the regime.

    Then we divide measured times, on the 16-bit shapes that all three GPUs ran under
    {FRAMEWORKS[framework]} {text(listed(sorted(set(versions.values()))))}.
""")
promised = {}
panels = plots.figure(2, sharey=True, sharex=True, height=3.6)
order = list(dict.fromkeys(gains.kernel))
for ax, (step, gpus) in zip(panels, steps.items(), strict=True):
    old, new = map(find_device, gpus)
    promised[step] = {
        "overhead": 1, "memory": new.memory_tb_per_s / old.memory_tb_per_s,
        "compute": new.tflops_16bit / old.tflops_16bit,
    }  # fmt: skip
    for shift, regime in enumerate(BOUNDS, -1):
        part, colour = gains[(gains.step == step) & (gains.regime == regime)], plots.colour(regime)
        places = part.kernel.map(order.index) + 0.22 * shift
        ax.axvline(promised[step][regime], color=colour, linestyle=":" if shift < 0 else "--", linewidth=1)
        ax.hlines(places, part.p10, part.p90, color=colour, linewidth=1.5)
        ax.plot(part.ratio, places, "osD"[shift], color=colour, markersize=5, label=f"{regime.title()}-bound")
    plots.log_axes(ax, x="ratio", y=None).set(title=step, xlabel="Speed-up")
    ax.grid(visible=False, axis="y")
ax.set_yticks(range(len(order)), order)
ax.invert_yaxis()
legend_above(ax)
show_figure(
    ax,
    "Speed-up on the same shape. Markers are geometric means, bars hold the middle 80% of shapes, and broken "
    "lines are what the datasheets promise. Left out: regimes with under 100 shapes, and rows "
    "labelled with another version.",
    "Speed-up of four kernels in three regimes for two GPU upgrades, beside the ratios of the datasheets.",
)
bought = gains.groupby(["step", "regime"]).ratio.agg(lambda ratios: span(ratios, times))
say("\n".join(
    f"- **{text(step)}.** The datasheets promise {times(promised[step]['memory'])} the bandwidth and "
    f"{times(promised[step]['compute'])} the arithmetic. From kernel to kernel, "
    + listed(f"{one}-bound shapes gain {bought[step, one]}" for one in BOUNDS if one in bought[step])
    + "."
    for step in steps
))  # fmt: skip
say("""
    A memory-bound call still spends some time on other things, so it need not gain the whole ratio. And a
    framework may run different kernels on different GPUs: these are the gains of hardware and software
    together, which is how a kernel can beat the datasheet.
""")
numbers = gains.assign(
    text=[f"{g.ratio:.2f} ({g.low:.2f} to {g.high:.2f})" for g in gains.itertuples()]
).pivot(index=["kernel", "regime", "shapes"], columns="step", values="text")[list(steps)]
folded(
    "The means, with 95% intervals",
    markdown_table(numbers.rename_axis(["Kernel", "Regime", "Shapes"]).reset_index()),
)

# %%
NANO_MAMBA = {"nheads": 64, "head_dim": 64, "d_state": 128, "n_groups": 8, "chunk_size": 128}
NANO_ATTENTION = {"num_heads": 32, "num_key_value_heads": 2}
LENGTHS = np.unique(np.geomspace(128, 2**18, 353).round().astype(int))
mamba = ks.cached_fit("mamba2")
attention = {
    phase: ks.cached_fit(
        f"gb200/trtllm/{family}", **SIXTEEN_BIT[family], head_dim=128, window_size=0, num_heads=[16, 32, 64]
    )
    for phase, family in (("Prefill", "prefill_attention"), ("Decode", "decode_attention"))
}


def race(phase, batch):
    """Both layers' estimates at each length."""
    is_prefill, sizes = phase == "Prefill", pd.DataFrame({"batch_size": batch}, LENGTHS)
    kernels = [kernel for kernel, own in PHASES.items() if (own == "context") == is_prefill]
    shapes = sizes.assign(**NANO_MAMBA, seq_len=LENGTHS if is_prefill else 1)
    parts = [mamba.predict(shapes.assign(kernel_source=kernel), warn=False) for kernel in kernels]
    state = sum(part[["latency_ms", "low_ms", "high_ms"]] for part in parts)
    state["outside"] = np.any([part.basis == "extrapolated" for part in parts], axis=0)
    shapes = sizes.assign(**NANO_ATTENTION, **{"isl": LENGTHS} if is_prefill else {"step": LENGTHS - 1})
    cache = attention[phase].predict(shapes, warn=False)
    return state, cache.assign(outside=cache.basis == "extrapolated")


def about(length):
    return count(float(f"{length:.2g}")) if length else f"over {count(LENGTHS[-1])}"


races = {(phase, b): race(phase, b) for phase, b in [("Prefill", 1), ("Prefill", 8)]}
races |= {("Decode", batch): race("Decode", batch) for batch in (1, 8, 64, 256)}
crossings = {case: wins_from(state.latency_ms / cache.latency_ms) for case, (state, cache) in races.items()}
say(f"""
    ## Where does Mamba2 overtake attention?

    Attention's cost grows with the context, and Mamba2's cost per token does not, so the two must cross.
    Nemotron-3 Nano has both kinds of layer: attention with {NANO_ATTENTION["num_heads"]} heads and
    {NANO_ATTENTION["num_key_value_heads"]} KV heads, and Mamba2 with {NANO_MAMBA["nheads"]} heads. We compare
    one layer of each on a GB200, in 16 bits and without the projections around them.

    **The versions differ.** Mamba2 was timed under TensorRT-LLM {text(mamba.stack["version"])}, and attention
    under {text(attention["Prefill"].stack["version"])}, because the newer Mamba2 table lacks the scan and the
    state update. If those have become faster since, the crossing comes sooner.
    [The next chapter](across_versions.ipynb) shows how far an upgrade can move a kernel.
""")
panels = plots.figure(2)
for ax, (phase, batch) in zip(panels, [("Prefill", 1), ("Decode", 64)], strict=True):
    layers = (found.loc[: 2**16] for found in races[phase, batch])
    for (label, colour), found in zip(plots.palette(["Mamba2", "Attention"]).items(), layers, strict=True):
        ax.plot(found.latency_ms.mask(found.outside), color=colour, label=label)
        ax.plot(found.latency_ms.where(found.outside), "--", color=colour)
        ax.fill_between(found.index, found.low_ms, found.high_ms, color=colour, alpha=0.2, linewidth=0)
    plots.log_axes(ax).set(title=f"{phase}, batch {batch}", xlabel="Context (tokens)", ylabel="Latency")
plots.legend(panels[0])
show_figure(
    ax,
    "Estimates with their 90% intervals. Dashed lines are extrapolated.",
    "Latency of Mamba2 and of attention against context length, in prefill and in decode.",
)
show_table(
    pd.DataFrame(
        {
            "Phase": phase,
            "Batch": batch,
            "Mamba2 wins from (tokens)": about(length := crossings[phase, batch]),
            "Earliest": about(wins_from(state.low_ms / cache.high_ms)),
            "Latest": about(wins_from(state.high_ms / cache.low_ms)),
            "Basis": "extrapolated"
            if not length or (state.outside | cache.outside)[length]
            else "interpolated",
        }
        for (phase, batch), (state, cache) in races.items()
    ),
    f"The crossings, searched from {LENGTHS[0]} tokens up. Earliest and latest set one layer's low end "
    "against the other's high end. They leave out the difference of versions.",
)
state_bytes = 2 * NANO_MAMBA["nheads"] * NANO_MAMBA["head_dim"] * NANO_MAMBA["d_state"]
token_bytes = 2 * 2 * NANO_ATTENTION["num_key_value_heads"] * 128
state_tb_per_s = 64 * 2 * state_bytes / races["Decode", 64][0].latency_ms.iloc[0] / 1e9
say(f"""
    One prompt is cheaper in Mamba2 from about **{about(crossings["Prefill", 1])} tokens**, and a decode batch
    of 64 from about **{about(crossings["Decode", 64])}**. A single decoding sequence is mostly overhead in
    both layers, so its crossing says little.

    Check decode by hand. A step reads and writes {amount(state_bytes, "B")} of state per sequence, and
    attention reads {amount(token_bytes, "B")} per cached token. The bytes are equal at
    {count(2 * state_bytes / token_bytes, "token")}. But the Mamba2 step moves its state at only
    {number(state_tb_per_s, 2)} TB/s of the GPU's {mamba.device.memory_tb_per_s:g}, which delays the crossing.
    A model with more KV heads would cross sooner.
""")

# %% [markdown]
# ## Can 50 measurements stand in for a table?
#
# You have a full table for one GPU, and a short slot on another. Measure 50 shapes there, and learn the
# *ratio* between the two GPUs. The ratio is often simpler than either latency, since much of a kernel's
# jagged behaviour is the same on both.
#
# `ks.transfer` fits the source's law, and regresses the log ratio on each term's share of the time: if only
# the bandwidth changed, the ratio would follow the share of memory traffic. A Gaussian process lets similar
# shapes share what is left. Intervals come from predicting each of the 50 from the other 49.

# %% tags=["show-input"]
bf16 = "gemm_dtype == 'bfloat16'"
source = ks.load(f"{first}/{framework}/gemm").query(bf16)
wanted = ks.plan(source, budget=50)[["m", "n", "k"]]
# Time these on your GPU. Here, the collection has already done so.
target = ks.load(f"{second}/{framework}/gemm").query(bf16)
carried = ks.transfer(source, target.merge(wanted))

# %%
hidden = carried[carried.measured_ms.isna()].merge(prepare(target).rows[["m", "n", "k", "latency"]])
say(f"""
    The result is the {text(name_of(first))}'s table, with `estimate_ms`, `low_ms` and `high_ms` for the
    {text(name_of(second))}.
    On the {count(len(hidden), "shape")} that were not revealed, its mean error is
    {percent((hidden.estimate_ms / hidden.latency - 1).abs().mean())}, and the 90% intervals hold
    {percent(hidden.latency.between(hidden.low_ms, hidden.high_ms).mean())} of the measurements.
""")

# %%
say(f"""
    ### Is it better than the 50 alone?

    One example proves little, so we repeat it for {count(test.pair.nunique(), "pair")} of GPUs,
    {count(test.family.nunique(), "kernel")} and {count(test.seed.nunique(), "seed")}. A seed draws up to
    {count(MAX_ROWS)} of the 16-bit shapes that both GPUs measured, in whole curves; `ks.plan` picks 50; and
    only the others are scored. A smaller table is used whole, so its seeds differ little.

    The method was designed on {listed(cells.loc["design"].index.unique("pair"))}, and fixed before the
    test pairs were run. The kernels' laws, though, were tuned on some of these tables. The rivals are:

    - **The 50 alone:** `ks.fit` on the same 50 measurements, without the source.
    - **Datasheet:** the source, with its memory and compute shares scaled by the ratios of the peaks. This
      needs no measurement.
    - **One ratio:** the source, times the median ratio of the 50.
""")
ax = plots.figure(height=4)
places = {pair: place for place, pair in enumerate(errors.index.unique("pair"))}
shown = dict(zip(list(METHODS)[:3], "osD", strict=True))
for shift, (method, colour) in enumerate(plots.palette(shown).items(), -1):
    heights = errors.index.get_level_values("pair").map(places) + 0.22 * shift
    ax.plot(errors[method], heights, shown[method], color=colour, alpha=0.8, label=METHODS[method])
ax.set_yticks(range(len(places)), list(places))
ax.invert_yaxis()
plots.log_axes(ax, x="number", y=None).set_xlabel("Mean error on the hidden shapes")
ax.xaxis.set_major_formatter(lambda value, _: percent(value, 0))
legend_above(ax)
show_figure(
    ax,
    "The test pairs. Each marker is one kernel, averaged over the seeds.",
    "Held-out error of three methods for each pair of GPUs, on a log axis.",
)
show_table(
    by_pair.rename(columns=METHODS)
    .rename_axis(["Role", "Pair"])
    .sort_index(level=0, ascending=False, sort_remaining=False),
    "Mean error on the hidden shapes: geometric means over the kernels.",
    formats=dict.fromkeys(METHODS.values(), percent),
)
edge = errors.transfer / errors.alone
edges = edge.groupby("pair").agg(geometric_mean)
worst_pair, worst_family = edge.idxmax()
ties = listed(edges.index[edges > 0.9])
ties = ties and f"For {ties} it saves under a tenth of the error: **there the source table adds little.**"
coverage, width = (test.groupby("method")[column] for column in ("coverage", "width"))
say(f"""
    In a geometric mean over the test pairs, transfer errs by **{percent(overall.transfer)}**, the 50 alone by
    **{percent(overall.alone)}**, and the datasheet by {percent(overall.datasheet)}. Against the 50 alone,
    transfer does best for {edges.idxmin()}, with {times(edges.min())} the error. {ties}

    Transfer beats the 50 alone in {count((edge < 1).sum())} of {count(len(edge))} cases. Its weakest is
    {KERNELS[worst_family]} for {worst_pair}: {percent(errors.transfer[edge.idxmax()])} against
    {percent(errors.alone[edge.idxmax()])}. Where the GPUs run different kernels, we suspect that the source's
    bumps mislead more than they inform. MoE tables also draw their routing afresh for each row, and a
    transfer inherits that noise.

    Its 90% intervals hold {percent(coverage.mean().transfer / 100)} of the hidden rows on average, but only
    {percent(coverage.min().transfer / 100)} in the worst trial: 50 points are few to calibrate on. Their
    length is typically {percent(width.median().transfer / 100)} of the estimate, against
    {percent(width.median().alone / 100)} for the 50 alone.
""")
by_kernel = errors.groupby("family", sort=False).agg(geometric_mean)[list(METHODS)]
folded(
    "The test pairs, by kernel",
    markdown_table(
        by_kernel.rename(index=KERNELS, columns=METHODS).rename_axis("Kernel"),
        formats=dict.fromkeys(METHODS.values(), percent),
    ),
)

# %%
say(f"""
    ## What to remember

    - For the best case of a large 16-bit GEMM, take {percent(reached["memory"].median())} of the datasheet's
      bandwidth and {percent(reached["compute"].median())} of its FLOP rate. Those are medians over
      {count(len(sheet), "GPU")}.
    - Find your regime before you buy. For {text(late)}, overhead-bound GEMMs gain
      {times(gemm[late, "overhead"])} and compute-bound ones {times(gemm[late, "compute"])}.
    - Scaling a table by datasheets errs by {span(by_pair.loc["test"].datasheet, percent)}, depending on the
      pair. With 50 measurements and `ks.transfer`, that is {span(by_pair.loc["test"].transfer, percent)}.
""")
mixed = sum(0.5 / gemm[late, regime] for regime in ("overhead", "memory"))
exercise(
    1,
    f"On the {text(name_of(second))}, your decode step spends half its time in overhead-bound GEMMs and "
    f"half in memory-bound ones. What does the {text(name_of(third))} buy?",
    f"""
    Divide each half by its speed-up: 0.5 / {gemm[late, "overhead"]:.2f} + 0.5 / {gemm[late, "memory"]:.2f} =
    {mixed:.2f}. The step takes {against(mixed)} before, a speed-up of {times(1 / mixed)}, where the ratio of
    the bandwidths is {times(promised[late]["memory"])}.
    """,
)
state, cache = races["Prefill", 1]
exercise(
    2,
    "Suppose that a new release makes Mamba2's prefill twice as fast. From what length does it then win?",
    f"""
    From about {about(wins_from(state.latency_ms / 2 / cache.latency_ms))} tokens, where it was
    {about(crossings["Prefill", 1])}. If attention were purely quadratic and Mamba2 purely linear, the
    crossing would halve exactly. But attention has fixed and linear costs too. Where the two curves run
    nearly parallel, a small shift moves the crossing far.
    """,
)
