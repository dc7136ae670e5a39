# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "moe"  # the table to read closely: a bundled name, or the path of your own
row = 0  # the row, and so the shape, to follow; the first is 0

# %%
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import PercentFormatter

import kernelscale as ks
from kernelscale import plots
from kernelscale.devices import find_device
from kernelscale.dtypes import precision
from kernelscale.kernels import recognise
from kernelscale.kernels.mla_decode import CACHE_BYTES_PER_TOKEN
from kernelscale.measurements import is_usable, shape_columns, stack_of
from kernelscale.publish.phrases import software
from kernelscale.publish.prose import (
    code,
    count,
    duration,
    folded,
    number,
    percent,
    say,
    show_figure,
    show_table,
)
from kernelscale.tables import BUNDLED


def with_rates(frame):
    """Add each row's work, and the share of its GPU's peak bandwidth and arithmetic that it reached."""
    frame = frame[is_usable(frame)]
    kind, gpu = recognise(frame), find_device(stack_of(frame).get("device", ""))
    frame = frame.assign(**ks.work(frame))
    dtypes = frame[kind.dtype] if kind.dtype in frame else pd.Series("float16", frame.index)
    tflops = dtypes.map(lambda label: gpu.tflops(precision(label).math_bits)) if gpu else np.nan
    memory = frame.bytes / frame.latency / 1e9 / (gpu.memory_tb_per_s if gpu else np.nan)
    compute = frame.flops / frame.latency / 1e9 / tflops
    return frame.assign(memory=memory, compute=compute, of_peak=np.maximum(memory, compute))


five = {name: with_rates(ks.load(name)) for name in BUNDLED}
stacks = pd.DataFrame({name: stack_of(frame) for name, frame in five.items()}).T
everything = pd.concat(five, names=["table", "row"]).reset_index()

# %%
typical = everything.of_peak.median()
say(f"""
    # In {count(len(everything))} timings, the median call reaches {percent(typical)} of the GPU's peak

    What was measured, and what may you conclude from it?

    Five tables of kernel timings come with the package, and this chapter is about them. Later chapters add
    more from [the same collection](collection.ipynb). NVIDIA measured them all and published
    them with [AIConfigurator](https://github.com/ai-dynamo/aiconfigurator), under the Apache License 2.0.
    The credit for the measurements is NVIDIA's. We copied the files byte for byte and timed nothing
    ourselves; `data/README.md` gives each file's origin and checksum.
""")
overview = pd.DataFrame(
    {
        "Rows": {name: len(frame) for name, frame in five.items()},
        "GPU": stacks.device.str.removeprefix("NVIDIA "),
        "Framework": stacks.apply(software, axis=1),
        "Fastest": {name: frame.latency.min() for name, frame in five.items()},
        "Slowest": {name: frame.latency.max() for name, frame in five.items()},
    }
).rename_axis("Table")
show_table(overview, "The five tables.", formats={"Fastest": duration, "Slowest": duration})
say(f"""
    A *stack* is a GPU, a framework and a version of it. The five tables come from
    {count(len(stacks.drop_duplicates()), "different stack")}.

    **Never add these tables up into a model's latency.** The sum would describe a machine that does not
    exist. It would also leave out the dense matrix products and all communication, and count some work twice:
    `mla_decode` already contains the products that `mla_bmm` times.
""")

# %% [markdown]
# ## One row is one call, of one layer, on one GPU
#
# `load` returns a table as a pandas DataFrame, with the original column names. `work` counts what each row
# had to do.

# %% tags=["show-input"]
measured = ks.load(table)
work = ks.work(measured)  # columns: size, flops, bytes

# %%
rows, name = with_rates(measured), Path(table).name
if row not in rows.index:
    raise ks.KernelscaleError(
        f"row={row!r} is not a row with a latency. Choose one from {rows.index.min()} to {rows.index.max()}."
    )
family, shapes, one = recognise(measured), shape_columns(rows, recognise(measured)), rows.loc[row]
gpu = find_device(stack_of(measured).get("device", ""))


def spread(values):
    if pd.api.types.is_numeric_dtype(values) and values.nunique() > 3:
        return f"{values.nunique()} values, {count(values.min())} to {count(values.max())}"
    return "; ".join(count(v) if isinstance(v, int) else v for v in sorted(set(values.tolist())))


columns = [column for column in shapes if column in measured]
show_table(
    pd.DataFrame(
        {
            f"Row {row}": [spread(shapes.loc[[row], column]) for column in columns] + [duration(one.latency)],
            "Whole table": [spread(shapes[column]) for column in columns]
            + [f"{duration(rows.latency.min())} to {duration(rows.latency.max())}"],
        },
        index=pd.Index([*columns, "latency"], name="Column"),
    ),
    f"One row of {code(name)}, beside the range of each column.",
)
against_peak = (
    f"The GPU's peak is {number(gpu.memory_tb_per_s, 2)} TB/s, so this call used {percent(one.memory)} "
    f"of its bandwidth. It used {percent(one.compute)} of the peak arithmetic."
    if gpu
    else "The GPU's peaks are not known, so there is nothing to hold these rates against."
)
say(f"""
    The text columns are *labels*: they name an implementation, a precision or a kind of input. With the
    whole numbers they make up a *shape*. The file gives `latency` in milliseconds.

    Row {row} had to move about {number(one.bytes / 1e6)} MB and do {number(one.flops / 1e9)} billion
    floating-point operations (FLOPs), counting a multiply-add as two. In {duration(one.latency)}, that is
    {number(one.bytes / one.latency / 1e9)} TB/s and {number(one.flops / one.latency / 1e9)} TFLOP/s.
    {against_peak}
""")

# %% [markdown]
# ## How a row was timed
#
# AIConfigurator's *collectors* are scripts that build one layer with synthetic inputs and capture its call in
# a CUDA graph. They replay the graph a few times to warm up, and then report the mean of a few more calls.
# What follows comes from reading those scripts, not from running them.
#
# | Table | Inside the timer | Outside it | Calls averaged |
# | :-- | :-- | :-- | --: |
# | `moe` | The experts on the busiest GPU | Router, shared experts, communication | 10 |
# | `mla_decode` | One step of DeepSeek-V3's attention module | First projection, communication | 10 |
# | `mla_bmm` | One per-head matrix product, before or after attention | The other one of the pair | 10 |
# | `prefill_attention` | Attention over prompts of equal length | Projections; no prefix is cached | 6 |
# | `mamba2` | One kernel: a convolution, a scan or a state update | Projections, gating, normalisation | 10 |
#
# Three things follow from the method.
#
# - **No row has an error bar.** Only the mean was kept, so noise has to be judged from neighbouring rows.
# - **Small shapes run warm.** Nothing clears the GPU's L2 cache between calls. In a real model, the other
#   layers would push this one's weights out, so a small shape may well be slower there.
# - **The CPU is left out.** A graph replay skips the Python and most of the launch work of an eager call.
#   The exception is `mamba2`, whose collector falls back to eager calls, unrecorded, if the capture fails.
#
# ## What range the tables cover

# %%
shown = five if table in BUNDLED else {**five, name: rows}
colours = plots.palette(shown)
axes = plots.figure(3, 2, sharex=True, sharey=True)
for ax, (label, frame) in zip(axes, shown.items(), strict=False):
    dots = {"s": 3, "alpha": 0.3} if len(frame) > 2000 else {"s": 6, "alpha": 0.7}
    ax.scatter(frame.bytes, frame.latency, linewidth=0, color=colours[label], **dots)
    if device := find_device(stack_of(frame).get("device", "")):
        ends = np.array([everything.latency.min() * device.memory_tb_per_s * 1e9, frame.bytes.max()])
        ax.plot(ends, ends / device.memory_tb_per_s / 1e9, color=plots.colour("peak"), linewidth=0.9)
    plots.log_axes(ax, "number", "time").set_title(plots.plain(label))
    ax.tick_params(labelbottom=True)
for ax in axes[len(shown) :]:
    ax.remove()
axes[0].figure.supxlabel("Memory traffic (bytes)", fontsize=9.5)
axes[0].figure.supylabel("Latency", fontsize=9.5)
show_figure(
    axes[0],
    "Every row's latency against the bytes that it had to move. The line is the time at peak bandwidth.",
    "One scatter plot per table, on log axes. Latency has a floor, and rises with bytes for large shapes.",
)
near_floor = {label: (frame.latency < 2 * frame.latency.min()).mean() for label, frame in five.items()}
flattest = max(near_floor, key=near_floor.get)
say(f"""
    Notice that no cloud follows its line all the way down. Each table has a *floor*, below which less work
    no longer means less time. It lies between
    {duration(overview.Fastest.min())} and {duration(overview.Fastest.max())}, depending on the table. Many
    rows sit near it: {percent(near_floor[flattest])} of {code(flattest)} is within twice its fastest row.
    Notice too how tall some clouds are. Bytes alone do not settle the time.
""")


def largest(label, column):
    return count(five[label][column].max())


decode, attention, moe, mamba = (five[n] for n in ("mla_decode", "prefill_attention", "moe", "mamba2"))
mixed = ((moe.moe_tp_size > 1) & (moe.moe_ep_size > 1)).sum()
say(f"""
    The tables stop where many real workloads go on:

    - `moe` has {count(moe.groupby(list(recognise(moe).architecture)).ngroups, "architecture")} and reaches
      {largest("moe", "num_tokens")} tokens. {count(mixed, "row") if mixed else "None of its rows"} mixes
      tensor and expert parallelism.
    - `mla_decode` reaches a context of {largest("mla_decode", "isl")} tokens and a batch of
      {largest("mla_decode", "batch_size")}, but not both at once: the batch never holds more than
      {count((decode.isl * decode.batch_size).max())} cached tokens.
    - `mla_bmm` reaches {largest("mla_bmm", "num_tokens")} tokens and {largest("mla_bmm", "num_heads")} heads.
    - `prefill_attention` reaches prompts of {largest("prefill_attention", "isl")} tokens, and
      {count((attention.isl * attention.batch_size).max())} tokens in a batch.
    - `mamba2` reaches {largest("mamba2", "num_tokens")} tokens in a batch, for only
      {count(mamba.model_name.nunique(), "model")}.
""")

# %% [markdown]
# ## How close the rows get to the hardware's peak
#
# A GPU has two speed limits: the bytes that it can move in a second, and the FLOPs that it can do. We hold
# each row against both, and call the larger of the two shares its *share of peak*. The peaks are those that
# AIConfigurator lists for each GPU and precision. Our counts leave out padding and scratch buffers, so the
# hardware is busier than the share says.

# %%
known = {label: frame for label, frame in shown.items() if frame.of_peak.notna().any()}
ax = plots.figure()
for label, frame in known.items():
    sns.ecdfplot(x=frame.of_peak, color=colours[label], label=plots.plain(label), ax=ax)
ax.axvline(1, color=plots.colour("peak"), linewidth=0.9)
ax.set(xlabel="Share of peak", ylabel="Rows at or below that share", xlim=(0, None))
ax.xaxis.set_major_formatter(PercentFormatter(1))
ax.yaxis.set_major_formatter(PercentFormatter(1))
show_figure(
    plots.legend(ax, loc="lower right"),
    "How much of the nearer speed limit the rows use. The vertical line is the peak.",
    "Cumulative curves of the share of peak, one per table. Most rows lie far to the left of the peak.",
)
peaks = pd.DataFrame(
    {
        label: {
            "Median share": frame.of_peak.median(),
            "Best bandwidth": frame.memory.max(),
            "Best arithmetic": frame.compute.max(),
            "Rows above peak": (frame.of_peak > 1).sum(),
        }
        for label, frame in known.items()
    }
).T.rename_axis("Table")
show_table(peaks, "Shares of peak.", formats=dict.fromkeys(peaks.columns[:3], percent))
medians = everything.groupby("table").of_peak.median()
say(f"""
    Notice how early the curves rise. Only {percent((everything.of_peak > 0.5).mean())} of the bundled rows
    pass half of a peak. Work divided by the peak rate is therefore a poor estimate: the median row takes
    {number(1 / medians.max(), 2)} times as long in {code(medians.idxmax())}, and
    {number(1 / medians.min(), 2)} times in {code(medians.idxmin())}. These medians describe the shapes that
    were swept, many of them tiny, and not a production workload.
""")
if (too_fast := moe[moe.of_peak > 1]).size:
    say(f"""
        {count(len(too_fast), "row")} of `moe` seem to beat the peak, by up to
        {percent(too_fast.of_peak.max() - 1)}. Suspect our count before the timer. The table does not record
        how many experts its random routing touched, so we count the *expected* number, and a draw that
        touches fewer reads fewer weights.
    """)

# %% [markdown]
# ## Labels that mislead
#
# The package keeps every label as the file spells it. Some do not mean what they seem to.
#
# | Table | Label | What it means |
# | :-- | :-- | :-- |
# | `mla_bmm`, `prefill_attention` | `float16` | bfloat16. In `moe` it is IEEE half precision. |
# | `mla_decode` | `kv_cache_dtype` is `fp8` | Fixed text. The collector never asks for an FP8 cache. |
# | `mla_decode` | `isl` | Tokens already in the cache, not the length of a prompt. |
# | `moe` | `num_tokens`, `inter_size` | Values for the whole layer, before it is split among GPUs. |
# | `moe` | `distribution` | Synthetic routing. Later collectors changed the method and kept the labels. |
# | `mamba2` | `model_name`, `d_model` | Notes only. Neither reaches the kernel. |

# %%
names = ["kernel_source", "num_heads", "batch_size"]
cached = decode.assign(tokens=decode.isl * decode.batch_size).query("num_heads == num_heads.min()")
# The last doubling of each long curve: the floor and the weights cancel, and the cache remains.
steps = cached.sort_values("isl").groupby(names)[["tokens", "latency"]].diff()
steps = steps[steps.tokens == steps.tokens.max()]
token_ns = (steps.latency / steps.tokens).median() * 1e6
h200 = find_device(stacks.device["mla_decode"])
share = CACHE_BYTES_PER_TOKEN / token_ns / 1e3 / h200.memory_tb_per_s
say(f"""
    The timings can test the cache label. At the largest sizes with {count(cached.num_heads.min(), "head")},
    one more cached token costs {number(token_ns, 2)} ns. In 16 bits a token is {count(CACHE_BYTES_PER_TOKEN)}
    bytes, which makes that {percent(share)} of peak bandwidth; in FP8 it would be {percent(share / 2)}.
    {"The first is what a kernel that streams memory reaches." if 0.7 < share < 1.05 else ""}
    This is evidence and not proof, but it agrees with the collector, so we count a 16-bit cache.
""")

# %%
say(f"""
    ## What to remember

    - A row is the mean time of one call, of one layer, on one GPU, with warm caches.
    - Each table speaks for its own stack. Compare shapes within a table, and never add tables up.
    - The median row takes {number(1 / typical, 2)} times as long as the peak rates allow.
      The next chapter builds a law that accounts for the difference.

    ## Exercises

    **1.** Suppose that a GPU had unlimited bandwidth and arithmetic, and only the floor remained. Taking the
    fastest row of {code(name)} as the floor, how much faster could row {row} get?
""")
folded(
    "Solution",
    f"""
    From {duration(one.latency)} to {duration(rows.latency.min())}: {number(one.latency / rows.latency.min())}
    times. For the table's median row the limit is {number(rows.latency.median() / rows.latency.min())} times.
    """,
)
say("""
    **2.** No row has an error bar. But two models in `mamba2` differ only in `chunk_size`, which only the
    scan uses, so their other kernels were timed twice. How well do the repeats agree?
""")
same = [c for c in recognise(mamba).number_columns if c != "chunk_size"]
repeats = (
    mamba.query("kernel_source != 'mamba_chunk_scan_combined'").groupby(["kernel_source", *same]).latency
)
apart = (repeats.max() / repeats.min() - 1)[repeats.size() > 1]
folded(
    "Solution",
    f"""
    Group the other kernels' rows by every dimension but `chunk_size`. Of {count(len(apart), "pair")}, half
    agree within {percent(apart.median())} and 95% within {percent(apart.quantile(0.95))}. The worst is
    {percent(apart.max())} apart. A fit should trust most rows, and let no single row steer it.
    """,
)
