# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
model = "Qwen/Qwen3-32B"  # a name in the collection, or the path of a config.json
gpu = "h200_sxm"  # a GPU of the collection
framework = "vllm"  # vllm, sglang or trtllm; its newest complete version is used
dtype = "fp8"  # precision of the weights: bf16, fp8, fp8_block or nvfp4
kv_dtype = "auto"  # precision of the cache: bf16, fp8, or auto for what the checkpoint declares
tp = 2  # GPUs that each layer is sliced over
ep = 1  # groups of whole experts; divides tp × dp
dp = 1  # attention groups of tp GPUs each, for a model with experts
batch = 32  # requests in flight
isl = 4096  # tokens in each prompt
osl = 512  # tokens in each output
limit_ms = 30.0  # the slowest acceptable time per output token

# %%
import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.devices import find_device
from kernelscale.experiments.scorecard import published
from kernelscale.publish.phrases import against, amount, exercise, listed, times
from kernelscale.publish.prose import (
    code,
    count,
    duration,
    number,
    percent,
    say,
    show_figure,
    show_table,
    text,
)
from kernelscale.serving.calibration import MAIN, errors
from kernelscale.serving.memory import GIB
from kernelscale.serving.shapes import GROUPS

SIZES = [1, 2, 4, 8]
POWERS = [2**power for power in range(13)]
COLOURS = plots.palette([*GROUPS, "step overhead", "others' prompts"])
layout = ks.read_model(model)
server = {"gpu": gpu, "framework": framework, "dtype": dtype, "kv_dtype": kv_dtype}
lengths = {"isl": isl, "osl": osl}


def sweep(**changes):
    return ks.sweep_serving(layout, **server | lengths | split | changes)


def estimate(**changes):
    return ks.estimate_serving(layout, **server | lengths | split | {"batch": batch} | changes)


def split_name(row):
    parts = [f"{key.upper()}{row[key]}" for key in ("tp", "dp", "ep") if row[key] > 1]
    return " ".join(parts) or "TP1"


def gib(value):
    return f"{number(value)} GiB"


split, moved = {"tp": tp, "ep": ep, "dp": dp}, ""
here = estimate()
if not here.max_batch:
    roomy = sweep(tp=SIZES, ep=1, dp=1, batch=1).query("feasible")
    if roomy.empty:
        raise ks.KernelscaleError(f"{layout.name} does not fit on one node of {gpu}. {here.reason}")
    moved = f"The model does not fit with {split_name(split)}, so we follow TP{roomy.tp.min()}."
    split = {"tp": int(roomy.tp.min()), "ep": 1, "dp": 1}
    here = estimate()
settings, name = here.settings, text(layout.name)
device = find_device(settings["gpu"])
gpus = f"{settings['gpus']} × {device.name.removesuffix('_sxm').replace('_', ' ').upper()}"
running, overhead_ms = min(batch, here.max_batch), settings["step_overhead_ms"]

# Time never falls much as the batch grows, so every batch up to the largest that fits is worth a look.
curve = sweep(batch=np.unique(np.linspace(1, here.max_batch, 1000).astype(int))).set_index("batch")
curve["decode_only_ms"] = curve.decode_step_ms + overhead_ms


def largest(column):
    return max(curve.index[curve[column] <= limit_ms], default=0)


# %%
limit = f"{limit_ms:g} ms"
title = f"{name} on {gpus} serves about {count(largest('tpot_ms'), 'request')} at {limit} a token"
say(f"""
    # {title if largest("tpot_ms") else f"{name} on {gpus} cannot reach {limit} a token"}

    You serve {name} on {gpus}. Prompts have {count(isl, "token")} and answers {count(osl)}. How many requests
    can be in flight before a user waits more than {limit} for each token?

    The other chapters time one kernel. This one adds kernels up, which is only sound if all were measured on
    one *stack*: the same GPU, framework and version. Ours is {code(settings["framework"])}
    {text(settings["version"])}, with weights in {code(settings["dtype"])} and the KV cache in
    {code(settings["kv_dtype"])}. {moved}

    Two times matter to a user: the *time to first token* (TTFT), and the *time per output token* (TPOT) after
    it. Here are both, for {count(batch, "request")} in flight.
""")

# %% tags=["show-input"]
server = {"gpu": gpu, "framework": framework, "dtype": dtype, "kv_dtype": kv_dtype}
lengths = {"isl": isl, "osl": osl}
print(ks.estimate_serving(model, batch=batch, **server, **lengths, **split))

# %%
active = f", of which a token uses {layout.active_parameters / 1e9:.1f}" * bool(layout.moe_layers)
for_experts = bool(layout.moe_layers) * (
    "*Expert parallelism* (EP) deals whole experts out, and *data parallelism* (DP) lets groups of GPUs run "
    "attention for their own requests."
)
request_gib = here.cache_gib / -(-batch // split["dp"])
say(f"""
    The rest of the chapter shows where those numbers come from.

    ## What does one GPU hold?

    The model's `config.json` lists {listed(f"{n} {kind} layers" for kind, n in layout.kinds.items())}, all
    {count(layout.hidden)} wide. That makes {layout.parameters / 1e9:.1f} billion weights{active}.

    *Tensor parallelism* (TP) gives each GPU a slice of every matrix. {for_experts} With {split_name(split)},
    a GPU holds {gib(here.weights_gib)} of weights.

    Each request also keeps a *KV cache* of its past tokens, which grows to {gib(request_gib)} on a GPU by
    its last token. The framework takes only a share of the GPU, and activations and buffers come out of that
    first. This leaves {gib(here.usable_gib)} for weights and caches, so **memory has room for
    {count(here.max_batch, "request")}**. [The reference](../book/reference/serving.md#memory) has each
    framework's rule.

    ## How long is one decode step?
""")
operations = here.operations.set_index("phase")
decode, prefill = operations.loc["decode"], operations.loc["prefill"]
read_gib = here.weights_gib + request_gib * -(-running // split["dp"])
ideal_ms = read_gib * GIB / (device.memory_tb_per_s * 1e9)
say(f"""
    A decode step makes one token for every running request. By hand: it reads each weight and each cache at
    most once, which for {count(running, "request")} is {amount(read_gib * GIB, "B")}. At
    {device.memory_tb_per_s:g} TB/s that takes {duration(ideal_ms)}.
    {"A small batch needs less, since it leaves experts unread." * bool(layout.moe_layers)}

    Now from the tables. The config and the split give each kernel's shape on one GPU, and the kernel's
    estimator gives its time.
""")


def sizes(shape):
    if "m" in shape:
        return f"{shape['m']:,} × {shape['k']:,} × {shape['n']:,}"
    if "step" in shape:
        return f"{shape['batch_size']:,} × {shape['step']:,} tokens, {count(shape['num_heads'], 'head')}"
    if "message_size" in shape:
        return amount(2 * shape["message_size"], "B")
    if "bytes" in shape:
        return amount(shape["bytes"], "B")
    return count(
        next(shape[key] for key in ("num_tokens", "num_token", "batch_size") if key in shape), "token"
    )


shown = decode.assign(shape=decode["shape"].map(sizes))
shown = shown[["operation", "shape", "calls", "latency_ms", "total_ms", "basis"]].reset_index(drop=True)
show_table(
    shown.set_axis(["Operation", "Size", "Calls", "Each", "Total", "Basis"], axis=1),
    f"One decode step of {count(running, 'request')}, halfway through the output. Matrix products are "
    "tokens × inputs × outputs. QKV makes the queries, keys and values, and the output head scores every "
    "possible next token. Those scores are the logits.",
    formats={"Each": duration, "Total": duration},
)
shares = decode.groupby("basis").total_ms.sum() / here.decode_step_ms
top = decode.nlargest(1, "total_ms").iloc[0]
say(f"""
    The kernels add up to **{duration(here.decode_step_ms)}**, {times(here.decode_step_ms / ideal_ms)} the
    hand estimate. The largest is {top.operation}, at {percent(top.total_ms / here.decode_step_ms)}.

    Read the last column too. *Transferred* rows, whose widths the table lacks, make up
    {percent(shares.get("transferred", 0))} of the step. *Analytic* rows have no table at all: they count
    launches and bytes at the GPU's peak rate, and make up {percent(shares.get("analytic", 0))}.

    A table times a kernel alone, so a few rules bridge the gap to a server. Where several kernels were
    measured for one job, we take the fastest. Gathers come from the same GPU's table for NCCL, NVIDIA's
    library of [collectives](collectives.ipynb).
    {" ".join(map(text, here.notes))}
""")

# %%
stall_ms = abs(round(here.tpot_ms - here.decode_step_ms - overhead_ms, 9))
heaviest = prefill.groupby("group").total_ms.sum().sort_values(ascending=False) / here.prefill_ms
say(f"""
    ## Why is a token slower than a step?

    Because the GPUs also read prompts, which is called *prefill*. One prompt takes
    {duration(here.prefill_ms)} on an idle server:
    {listed(f"{percent(share)} in {group}" for group, share in heaviest.head(3).items())}.

    While you receive your {count(osl, "token")}, each of the other {count(running - 1, "request")} ends and
    is replaced, and you wait while its prompt is read. By hand, that is {count(running - 1)} ×
    {duration(here.prefill_ms)} / {count(osl)} = {duration((running - 1) * here.prefill_ms / osl)} a token.
    The estimate has {duration(stall_ms)}. It allows for prompts that share a step with other work, and for
    some that are read before your first token.

    Last, a server spends time outside the kernels that we count. For this framework, measured runs put that
    at {duration(overhead_ms)} a step. So TPOT is {duration(here.decode_step_ms)} + {duration(stall_ms)} +
    {duration(overhead_ms)} ≈ **{duration(here.tpot_ms)}**.

    ## Where does the time go as the batch grows?
""")
parts = {}
for size in [size for size in POWERS if size < here.max_batch] + [here.max_batch]:
    one = estimate(batch=size)
    parts[size] = one.operations.query("phase == 'decode'").groupby("group", sort=False).total_ms.sum()
    parts[size]["step overhead"] = overhead_ms
    parts[size]["others' prompts"] = one.tpot_ms - one.decode_step_ms - overhead_ms
parts = pd.DataFrame(parts).T.clip(lower=0)
fractions = parts.div(parts.sum(axis=1), axis=0)
left, right = plots.figure(2, height=3.6)
for ax, values in ((left, parts), (right, 100 * fractions)):
    ax.stackplot(
        values.index, values.T, labels=values.columns, colors=[COLOURS[c] for c in values], linewidth=0
    )
    ax.set_xlabel("Requests in flight")
    ax.margins(x=0)
left.axhline(limit_ms, color="black", linestyle="--", linewidth=0.8)
left.set_ylabel("Time per output token (ms)")
plots.log_axes(right, y=None).set(ylabel="Share of the time (%)", ylim=(0, 100))
left.figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=4)
show_figure(
    left,
    "Estimated TPOT by operation, up to the largest batch that fits: in milliseconds, with the limit dashed "
    "(left), and as shares, with the requests on a log axis (right).",
    "Two stacked area plots of time per token against requests in flight, with a band for each operation.",
)
first, last = fractions.iloc[0], fractions.iloc[-1]
say(f"""
    With one request, the largest band is {first.idxmax()}, at {percent(first.max())}. With
    {count(here.max_batch)}, it is {last.idxmax()}, at {percent(last.max())}. Requests share the weights,
    so batching makes those cheap. But each brings its own cache and its own prompt, and the bands for those
    grow in step with the batch.
""")

# %%
say(f"## What is the largest batch under {limit}?")
cases = {
    "Decode steps alone, with prompts read on other GPUs": "decode_only_ms",
    "With prompts read on these GPUs": "tpot_ms",
    "The same, if TPOT is at the high end of its interval": "tpot_high_ms",
    "The same, at the low end": "tpot_low_ms",
}
answers = pd.DataFrame({"Case": list(cases), "Largest batch": [largest(column) for column in cases.values()]})
answers["Limited by"] = np.where(answers["Largest batch"] == here.max_batch, "memory", "time")
show_table(answers, f"{name}, {split_name(split)}, prompts of {count(isl, 'token')}.")
runs = published("serving")
runs = runs[(runs["sample"] == MAIN) & (runs.framework == settings["framework"])]
missed = errors(runs).median()
say(f"""
    Decode steps alone would allow {count(largest("decode_only_ms"), "request")}. A server that also reads its
    prompts allows **{count(largest("tpot_ms"))}**.

    How sure is that? Against {count(len(runs), "measured run")} of this framework, the median error is
    {percent(missed.tpot)} for TPOT and {percent(missed.ttft)} for TTFT, with each model left out of the
    calibration in turn. The 90% interval comes from those errors, and it puts the answer between
    {count(largest("tpot_high_ms"))} and {count(largest("tpot_low_ms"))}. Use the estimate to choose what to
    benchmark. [The next chapter](serving_accuracy.ipynb) shows where it misses.

    ## Which split serves the most?

    More GPUs make a step shorter, but they must talk to each other, and each has less work to hide its
    overheads behind. A sweep tries every combination, and keeps the impossible ones with their reason.
""")

# %% tags=["show-input"]
batches = np.unique(np.geomspace(1, 4096, 100).astype(int))
splits = {"tp": [1, 2, 4, 8], "ep": [1, 2, 4, 8], "dp": [1, 2, 4, 8]}
options = server | lengths | splits
candidates = ks.sweep_serving(model, batch=batches, **options)
within = candidates.query("feasible and tpot_ms <= @limit_ms")

# %%
feasible = candidates[candidates.feasible]
feasible = feasible.assign(split=[split_name(row) for row in feasible.to_dict("records")])
best = (
    feasible.loc[within.index].sort_values("tokens_per_s_per_gpu", ascending=False).drop_duplicates("split")
)
frontier = feasible.sort_values("tpot_ms")
frontier = frontier[frontier.tokens_per_s_per_gpu == frontier.tokens_per_s_per_gpu.cummax()]
named = plots.palette(frontier.split.value_counts().index[:6].union([split_name(split)]))
if feasible.split.nunique() <= 6:
    named = plots.palette(feasible.split)
ax = plots.figure()
for label, rows in feasible.groupby("split"):
    style = {"color": named[label], "label": label} if label in named else {"color": "#D0D0D0", "zorder": 1}
    ax.plot(rows.tpot_ms, rows.tokens_per_s_per_gpu, **style)
ax.plot(frontier.tpot_ms, frontier.tokens_per_s_per_gpu, ".", color="black", markersize=3, label="Frontier")
ax.axvline(limit_ms, color="black", linestyle="--", linewidth=0.8)
plots.legend(plots.log_axes(ax, "time", None)).set(
    xlabel="Time per output token", ylabel="Output tokens per second per GPU", ylim=(0, None)
)
show_figure(
    ax,
    "Each line is one split, from one request to the most that fit. Dots mark the frontier: candidates that "
    "no other beats on both axes."
    + " Grey lines are other splits."
    * (len(named) < feasible.split.nunique()),
    "Throughput per GPU against time per token, with a line for each split and the limit dashed.",
)
quickest, cheapest = frontier.iloc[0], frontier.iloc[-1]
say(f"""
    Up and to the left is better. Teeth in a line follow steps in the kernels' timings, which we put down to a
    batch spilling into another tile.

    The quickest token, {duration(quickest.tpot_ms)}, comes from
    {quickest.split}. The most tokens, {count(cheapest.tokens_per_s_per_gpu)} a second per GPU, come from
    {cheapest.split}, at {duration(cheapest.tpot_ms)} each. Of {count(len(candidates), "candidate")},
    {count(candidates.max_batch.isna().sum())} are splits that this model or one node does not allow, and
    {count((candidates.batch > candidates.max_batch).sum())} run out of memory.
""")
if len(best):
    columns = {
        "split": "Split", "gpus": "GPUs", "batch": "Batch", "ttft_ms": "TTFT", "tpot_ms": "TPOT",
        "tokens_per_s_per_gpu": "Tokens/s per GPU",
    }  # fmt: skip
    show_table(
        best[list(columns)].head(6).rename(columns=columns),
        f"The best swept batch under {limit}, for the leading splits.",
        formats={"TTFT": duration, "TPOT": duration, "Tokens/s per GPU": count},
    )
if len(best) > 1:
    lead = best.tokens_per_s_per_gpu.iloc[0] / best.tokens_per_s_per_gpu.iloc[1] - 1
    verdict = "within" if lead < missed.tpot else "more than"
    say(f"""
        **{best.split.iloc[0]}** leads {best.split.iloc[1]} by {percent(lead)}, which is {verdict} our median
        error in TPOT.
    """)

# %%
by_hand_ms = curve.decode_only_ms + (curve.index - 1) * here.prefill_ms / osl
say(f"""
    ## What to remember

    **TPOT ≈ one decode step + (batch − 1) × one prefill / output length.** For this model and split, that
    stays within {percent((by_hand_ms / curve.tpot_ms - 1).abs().max())} of the full estimate from 1 to
    {count(here.max_batch, "request")}, with the step's overhead included.

    It describes a steady load of equal requests on one node. Prefix caching, speculative decoding and
    pipeline parallelism are not modelled, and TPOT is a mean: a token that waits for a prompt takes far
    longer.
""")
longer = estimate(isl=2 * isl)
exercise(
    1,
    f"Prompts double to {count(2 * isl, 'token')}. What happens to TPOT, and to the requests that fit?",
    f"""
    Memory now has room for {count(longer.max_batch, "request")}. A prompt takes
    {times(longer.prefill_ms / here.prefill_ms)} as long, and a decode step
    {times(longer.decode_step_ms / here.decode_step_ms)}. TPOT goes from {duration(here.tpot_ms)} to
    {duration(longer.tpot_ms)}.
    """,
)
together = estimate(constants={"burst_share": 1})
exercise(
    2,
    f"Your load generator sends all {count(batch, 'request')} at once, waits for them, and repeats. How do "
    "TTFT and TPOT change?",
    f"""
    The average request now finds half of the other prompts ahead of it, and only the other half falls between
    its tokens. With `constants={{"burst_share": 1}}`, TTFT goes from {duration(here.ttft_ms)} to
    {duration(together.ttft_ms)}, and a token takes {against(together.tpot_ms / here.tpot_ms)} before. The
    server is the same: compare two benchmarks only if their requests arrive alike.
    """,
)
