# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Choose a TP / EP split
#
# How should an MoE layer be laid out over your GPUs? *Tensor parallelism* (TP) gives each GPU a slice of
# every expert, *expert parallelism* (EP) deals out whole experts, and the two can be mixed. This recipe ranks
# every split, and says which of them the data cannot tell apart. The default model is Qwen3-235B.
#
# The times are of the experts alone. **Communication is excluded**, and it differs between splits.

# %% tags=["parameters", "show-input"]
table = "moe"  # a bundled name, or the path of your own MoE table
gpus = 8  # GPUs that share the layer
num_tokens = 256  # tokens in the batch, over all GPUs
hidden_size = 4096  # the model's width
inter_size = 1536  # one expert's width, before any split
topk = 8  # experts that each token chooses
num_experts = 128  # experts in the layer
moe_dtype = "fp8"  # precision of the weights
distribution = "power_law_1.01"  # how unevenly tokens choose experts

# %% [markdown]
# ## Rank the splits
#
# TP must divide an expert's width, and EP the number of experts. A split stays a *contender* if its interval
# overlaps that of the leader.

# %% tags=["show-input"]
import pandas as pd

import kernelscale as ks

splits = [
    (gpus // ep, ep)
    for ep in range(1, gpus + 1)
    if gpus % ep == num_experts % ep == inter_size % (gpus // ep) == 0
]
if not splits:
    raise ks.KernelscaleError(f"No split fits {gpus} GPUs. Try another count.")

shapes = pd.DataFrame(splits, columns=["moe_tp_size", "moe_ep_size"]).assign(
    num_tokens=num_tokens,
    hidden_size=hidden_size,
    inter_size=inter_size,
    topk=topk,
    num_experts=num_experts,
    moe_dtype=moe_dtype,
    distribution=distribution,
)
found = shapes.join(ks.cached_fit(table).predict(shapes, warn=False))
found = found.sort_values("latency_ms")
found["contender"] = found.low_ms <= found.high_ms.iloc[0]

# %%
from kernelscale import plots
from kernelscale.publish.phrases import listed
from kernelscale.publish.prose import code, count, duration, say, show_figure, show_table

ranked = found.assign(split=[f"TP{row.moe_tp_size}×EP{row.moe_ep_size}" for row in found.itertuples()])
times_ms = ["latency_ms", "low_ms", "high_ms", "measured_ms"]
show_table(
    ranked[["split", *times_ms, "basis", "contender"]],
    f"{count(gpus, 'GPU')} at {count(num_tokens, 'token')} in {code(moe_dtype)}, fastest first.",
    formats=dict.fromkeys(times_ms, duration),
)
ax = plots.figure(height=1.2 + 0.35 * len(ranked))
for basis, own in ranked.reset_index().groupby("basis"):
    arms = [own.latency_ms - own.low_ms, own.high_ms - own.latency_ms]
    ax.errorbar(own.latency_ms, own.index, xerr=arms, fmt="o", c=plots.colour(basis), capsize=3, label=basis)
ax.axvline(ranked.high_ms.iloc[0], color="black", linestyle="--", linewidth=0.8)
ax.set_yticks(range(len(ranked)), ranked.split)
ax.set(xlabel="Estimated latency (ms)", ylim=(len(ranked) - 0.5, -0.5))
show_figure(
    plots.legend(ax, "basis", loc="upper left", bbox_to_anchor=(1, 1)),
    "Estimates with their 90% intervals. A bar that starts left of the dashed line overlaps the leader's.",
    "The estimated latency of each split as a point with an error bar, fastest at the top.",
)

# %%
leader, others = ranked.iloc[0], ranked.iloc[1:]
tied, beaten = others[others.contender], others[~others.contender]
say("## Decide")
if others.empty:
    say(f"{leader.split} is the only split that fits.")
elif len(tied):
    say(f"""
        {leader.split} has the lowest estimate, but **the intervals cannot tell it from
        {listed(tied.split)}**. Overlap is a cautious test, since two estimates from one law may err
        together. It does not mean that the splits are equally fast.
    """)
else:
    say(f"**{leader.split} is the fastest**, and no other split's interval overlaps its own.")
if len(beaten):
    say(f"""
        It is clearly ahead of {listed(beaten.split)}, by an estimated
        {duration(beaten.latency_ms.min() - leader.latency_ms)} a layer{" or more" * (len(beaten) > 1)}. If
        its communication costs that much extra, the lead is gone.
    """)
if len(unmeasured := ranked[ranked.basis == "transferred"]):
    say(f"""
        The table has no measurement of {listed(unmeasured.split)} for this layer at any batch size, so the
        estimate is borrowed from other splits or models. Time a borrowed contender before you choose it.
    """)

# %% [markdown]
# [The chapter on collectives](collectives.ipynb) prices communication, and [the MoE chapter](moe.ipynb)
# explains why splits differ. The ranking holds for one batch size and one framework version:
# [an upgrade can change it](across_versions.ipynb).
#
# ## On the command line
#
# ```console
# kernelscale run choose_split -p gpus 16 -p num_tokens 4096 -o split.html
# ```
