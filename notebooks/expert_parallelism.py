# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Expert parallelism, with its communication
#
# Expert parallelism (EP) deals a layer's experts out over GPUs, and sends each token to the GPUs that hold
# its experts. Does the sending eat the gain?
#
# People add GPUs to serve more requests, so this chapter holds the batch *per GPU* fixed. Each GPU then has
# the same arithmetic to do at any width. But it holds fewer experts, so it reads fewer weights, and in decode
# those are most of the time. Against that stand the communication, and the wait for the GPU whose experts are
# most popular.

# %% tags=["parameters", "needs-collection"]
model = "DeepSeek-V3"  # a model with experts: a name in the collection, or the path of a config.json
batch_per_gpu = 64  # sequences that each GPU decodes
gpu = "h200_sxm"  # the GPU of one node
framework = "vllm"  # its framework
rack_gpus = [2, 4, 8, 16, 32, 64]  # widths on a GB200 rack, under TensorRT-LLM

# %% [markdown]
# ## Three ways to use one node
#
# | Layout | The experts | Tokens reach them by |
# | :-- | :-- | :-- |
# | TP | Every GPU holds a slice of each | Nothing; an all-reduce adds the slices' results |
# | EP, gather | Every GPU holds some, whole | An all-gather of all tokens, and a reduce-scatter back |
# | EP, all-to-all | The same | DeepEP's exchange, which sends a token only where it is needed |
#
# With EP, each GPU runs attention for its own sequences. We time one MoE layer of a decode step: its router,
# its shared and routed experts, and its communication.

# %% tags=["show-input"]
import pandas as pd
import seaborn as sns

from kernelscale import plots
from kernelscale.experiments.one_layer import time_layer

LAYOUTS = {
    "TP": lambda gpus: {"tp": gpus},
    "EP, gather": lambda gpus: {"dp": gpus, "ep": gpus, "all_to_all": False},
    "EP, all-to-all": lambda gpus: {"dp": gpus, "ep": gpus, "all_to_all": True},
}


def decode(split, gpus, batch=batch_per_gpu, **stack):
    rows = time_layer(model, "MoE", sequences=batch * gpus, cached=1, **split, **stack)
    rows["part"] = "router and the rest"
    rows.loc[rows.operation == "routed experts", "part"] = "experts"
    rows.loc[rows.group == "collectives", "part"] = "communication"
    return rows.assign(gpus=gpus, batch=batch)


node = pd.concat(
    decode(split(gpus), gpus, gpu=gpu, framework=framework).assign(layout=layout)
    for layout, split in LAYOUTS.items()
    for gpus in (2, 4, 8)
)
node_ms = node.pivot_table("total_ms", ["layout", "gpus"], "part", "sum", sort=False)
node_ms.loc["TP"].round(3)

# %%
from kernelscale.publish.phrases import against, times
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table, text

PARTS = ["experts", "communication", "router and the rest"]
COLOURS = [plots.colour("memory"), plots.colour("compute"), plots.colour("overhead")]


def bars(times_ms, ax):
    (1000 * times_ms[PARTS]).plot.bar(stacked=True, color=COLOURS, rot=0, legend=False, width=0.7, ax=ax)
    ax.set(xlabel="GPUs", ylabel="One layer (µs)")
    ax.grid(axis="x", visible=False)


axes = plots.figure(3, height=3.2, sharey=True)
for ax, layout in zip(axes, LAYOUTS, strict=True):
    bars(node_ms.loc[layout], ax)
    ax.set_title(layout)
ax.figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3)
show_figure(
    ax,
    f"Estimated time of one MoE layer, with {count(batch_per_gpu, 'sequence')} on each GPU.",
    "Stacked bars of the experts' time, communication and the rest, for three layouts on 2, 4 and 8 GPUs.",
)
totals = node_ms.sum(axis=1)
at_eight = totals.xs(8, level="gpus").sort_values()
talk = (node_ms.communication / totals).xs(8, level="gpus")
say(f"""
    On 8 GPUs, communication is {percent(talk.min())} to {percent(talk.max())} of the layer. The fastest
    layout is **{at_eight.index[0]}**, which takes {against(at_eight.iloc[0] / at_eight.iloc[1])}
    {at_eight.index[1]}. Under it, 8 GPUs take {against(at_eight.iloc[0] / totals[at_eight.index[0], 2])} 2,
    for four times the sequences.
""")
if at_eight.iloc[1] < 1.1 * at_eight.iloc[0]:
    say("A lead under a tenth is too small to choose by: kernel estimates can be off by as much.")

# %% [markdown]
# With the batch per GPU fixed, a shorter bar is both a quicker token and more tokens from each GPU. The bars
# ignore memory: a large model needs many GPUs just to hold its weights. They also add communication to
# computation, though a server may overlap the two.
#
# ## Across a rack
#
# A GB200 rack joins its GPUs by NVLink, and the collection times TensorRT-LLM's all-to-all across it. So here
# EP can grow far past one node.

# %% tags=["show-input"]
batches = [max(batch_per_gpu // 8, 1), batch_per_gpu, 4 * batch_per_gpu]
rack = pd.concat(
    decode({"dp": gpus, "ep": gpus}, gpus, batch, gpu="gb200", framework="trtllm")
    for batch in batches
    for gpus in rack_gpus
)
rack_ms = rack.pivot_table("total_ms", ["batch", "gpus"], "part", "sum")
speed = rack_ms.sum(axis=1).reset_index(name="total_ms")
speed["tokens_per_s"] = 1000 * speed.batch / speed.total_ms

left, right = plots.figure(2, height=3.4)
bars(rack_ms.loc[batch_per_gpu], left)
plots.legend(left).set_title(f"{batch_per_gpu} sequences a GPU")
style = {"palette": plots.palette(batches), "marker": "o", "ax": right}
sns.lineplot(speed, x="gpus", y="tokens_per_s", hue="batch", **style)
plots.log_axes(right, y="number").set_xticks(rack_gpus)
right.set(xlabel="GPUs", ylabel="Tokens a second per GPU, in this layer")
right.legend(title="Sequences a GPU", ncols=3, loc="lower right", columnspacing=1)
show_figure(
    left,
    "One MoE layer on a GB200 rack: its time, and what each GPU gets through.",
    "Bars of a layer's time by the width of EP, and lines of throughput per GPU.",
)

# %%
best = speed.loc[speed.groupby("batch").total_ms.idxmin()].set_index("batch")
start = min(rack_gpus, key=lambda gpus: abs(gpus - 8))
gains = pd.DataFrame(
    {
        "Best width": best.gpus,
        "Layer": best.total_ms,
        f"Speed-up over EP{start}": speed[speed.gpus == start].set_index("batch").total_ms / best.total_ms,
        "Communication": rack_ms.communication[list(zip(best.index, best.gpus, strict=True))].to_numpy()
        / best.total_ms,
    }
)
show_table(
    gains.rename_axis("Sequences a GPU"),
    "The fastest width for each batch, and the share of its time that is communication.",
    formats={"Layer": duration, f"Speed-up over EP{start}": times, "Communication": percent},
)

# %% [markdown]
# ## What ends the gain?
#
# Take the widest two settings at this chapter's batch, and see which part grew.

# %% tags=["show-input"]
widest = rack_ms.loc[batch_per_gpu].tail(2)
change_us = 1000 * (widest.iloc[-1] - widest.iloc[0])
change_us.round(1).to_frame("change (µs)").T

# %%
ends = rack_ms.loc[batch_per_gpu].iloc[[0, -1]]
say(f"""
    From EP{ends.index[0]} to EP{ends.index[1]}, communication goes from
    {" to ".join(map(duration, ends.communication))}, and the experts from
    {" to ".join(map(duration, ends.experts))}. In the last step, from EP{widest.index[0]}, the experts change
    by {change_us.experts:+.0f} µs and communication by {change_us.communication:+.0f} µs.
""")

# %% [markdown]
# Communication tends to level off, because a token goes to no more GPUs than it has experts. The experts'
# time stops falling once a GPU has few weights left to read. It can then rise: the tables time the busiest
# GPU, and with only a few experts on each, one popular expert is no longer averaged out.
#
# That last effect rests on the tables' routing, which is synthetic. A real router may be more even, and a
# server can copy its popular experts. [The MoE chapter](moe.ipynb) describes the routing.
#
# ## How much of this was measured?

# %%
both = pd.concat({"One node": node, "The rack": rack}, names=["Where"]).query("part != 'router and the rest'")
by_basis = both.pivot_table("total_ms", ["Where", "part"], "basis", "sum", fill_value=0)
shares = by_basis.div(by_basis.sum(axis=1), axis=0).rename_axis(["Where", "Part"])
show_table(
    shares,
    "What the times above rest on. A transferred one has a width or a split that its table lacks.",
    formats=dict.fromkeys(shares, lambda share: percent(share, 0)),
)
if stand_ins := sorted(set(both.stand_in) - {""}):
    say(" ".join(map(text, stand_ins)))

# %% [markdown]
# No measured serving run checks these layers as a whole. They are sums of kernels that were each timed alone.
#
# ## What to remember
#
# - Compare widths at a fixed batch per GPU. A fixed total batch leaves a wide layout nearly idle, and hides
#   what it is for.
# - EP gains by reading fewer weights on each GPU, so it gains most while the experts' time is bound by
#   memory.
# - Check both the communication and the busiest GPU before you widen it further.
#
# `ks.estimate_serving` counts the same communication in a whole model, with `dp`, `ep` and `all_to_all`.
