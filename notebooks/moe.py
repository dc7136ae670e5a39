# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "moe"  # a bundled name, or the path of your own table
num_tokens = 256  # tokens in the batch, over all GPUs
hidden_size = 4096  # the model's width; the defaults are Qwen3-235B
inter_size = 1536  # one expert's width, before any split
topk = 8  # experts that each token chooses
num_experts = 128  # experts in the layer
moe_tp_size = 8  # GPUs that each expert is sliced over
moe_ep_size = 1  # groups that the experts are dealt into
moe_dtype = "fp8"  # precision of the weights
distribution = "power_law_1.01"  # how unevenly tokens choose experts
other_tokens = 300  # a second batch size, to estimate

# %%
import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.dtypes import precision
from kernelscale.kernels import Shape
from kernelscale.kernels.moe import routing
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.explorer_views import MOE_MODELS
from kernelscale.publish.phrases import against, amount, exercise, listed, times, wins_from
from kernelscale.publish.prose import code, count, duration, percent, say, show_figure, show_table
from kernelscale.publish.thumb import show_thumb

chapter = open_chapter(
    table, "moe", num_tokens=num_tokens, hidden_size=hidden_size, inter_size=inter_size, topk=topk,
    num_experts=num_experts, moe_tp_size=moe_tp_size, moe_ep_size=moe_ep_size, moe_dtype=moe_dtype,
    distribution=distribution,
)  # fmt: skip
rows, shape, s = chapter.rows, chapter.shape, Shape(**chapter.shape)


def name_of(shape):
    unnamed = f"a model with {count(shape['num_experts'], 'expert')}"
    return MOE_MODELS.get(tuple(shape[column] for column in chapter.family.architecture), unnamed)


def split_name(tp, ep):
    return " × ".join([f"TP{tp}"] * (tp > 1) + [f"EP{ep}"] * (ep > 1)) or "no split"


def split(tp, ep):
    return {"moe_tp_size": tp, "moe_ep_size": ep}


name, tokens = name_of(shape), count(num_tokens, "token")
gpus = s.moe_tp_size * s.moe_ep_size
splits = [
    (gpus // ep, ep)
    for ep in range(1, gpus + 1)
    if gpus % ep == 0 and s.num_experts % ep == 0 and s.inter_size % (gpus // ep) == 0
]
sliced, dealt = splits[0], splits[-1]
ends = [chapter.at(**split(*one)).measured_ms for one in (sliced, dealt)]
title = f"The MoE layer of {name} takes {chapter.headline()} at {tokens}"
if sliced != dealt and all(ends):
    title = f"MoE: {split_name(*sliced)} takes {against(ends[0] / ends[1])} {split_name(*dealt)} for {name}"

# %%
say(f"""
    # {title}

    You have {count(gpus, "GPU")} and a batch of {tokens}. How should you lay out the experts of {name},
    and how long will the layer take?

    A *mixture of experts* (MoE) replaces one large feed-forward block with many small ones. Here there are
    {count(s.num_experts)}, and a router sends each token to {count(s.topk)} of them. There are two ways to
    share them among GPUs. *Tensor parallelism* (TP) gives every GPU a slice of every expert. *Expert
    parallelism* (EP) deals whole experts out, so that each GPU, or *rank*, has a few. Both leave a GPU with
    the same number of weights. They differ in who waits for whom.

    ## What was timed?

    One fused call on one GPU: sort the tokens by expert, run each expert's matrix products, and add up the
    weighted results. The router, any shared expert and **all communication are left out**. Routing is
    drawn at random by the *collector*, the script that timed the table. Under EP it times the rank that
    receives the most tokens.
""")
sections.show_source(chapter)

# %%
load, ideal = routing(s), chapter.roofline()
matrices = 2 if "nongated" in s.kernel_source else 3
expert_weights = matrices * s.hidden_size * s.inter_size // s.moe_tp_size
expert_bytes = expert_weights * precision(s.moe_dtype).stored_bytes
local_experts = s.num_experts // s.moe_ep_size
say(f"""
    ## How long should it take?

    With {split_name(s.moe_tp_size, s.moe_ep_size)}, a GPU's part of one expert is {matrices} matrices of
    {count(s.hidden_size)} × {count(s.inter_size / s.moe_tp_size)} weights: {amount(expert_bytes, "B")} in
    {code(s.moe_dtype)}. It must be read in full if even one token chooses that expert.

    Call one token's visit to one expert an *assignment*. The GPU can expect {count(load.assignments)} of
    them, touching about {count(load.experts_touched)} of its {count(local_experts, "expert")}. So bytes
    follow the experts touched, and arithmetic, at two FLOPs a weight, follows the assignments.
""")
sections.show_roofline(chapter)

# %%
left, right = plots.figure(2, sharey=True)
plots.curves(chapter.like("num_tokens", "moe_dtype", "kernel_source"), "moe_dtype", ax=left)
plots.curves(chapter.like("num_tokens", "moe_tp_size"), "moe_tp_size", ax=right)
for ax in (left, right):
    ax.axvline(s.num_tokens, color=plots.colour("measured"), linewidth=0.8, linestyle=":")
show_figure(
    left,
    f"Measured latency of {name}, by precision (left) and by TP size (right). The dotted line is our batch.",
    "Two log-log plots of MoE latency against tokens, with a line for each precision and each TP size.",
)
curve = chapter.like("num_tokens").set_index("num_tokens").latency
ridge = ideal.tflops / ideal.tb_per_s * precision(s.moe_dtype).stored_bytes / 2
say(f"""
    The counts suggest three stretches. At first each new token wakes new experts. Once most are awake, more
    tokens share weights that are being read anyway. At the rates above, arithmetic takes over at
    {count(ridge)} assignments per expert, which is a batch of {count(ridge * s.num_experts / s.topk)} tokens;
    a kernel that falls short of that arithmetic rate gets there sooner.
""")
flat = curve[(curve.index * s.topk / s.num_experts).to_series(curve.index).between(4, 32)]
if len(flat) > 1:
    say(f"""
        The middle stretch is where batching pays. From {count(flat.index[0])} to
        {count(flat.index[-1], "token")}, the batch grows {times(flat.index[-1] / flat.index[0])} and the time
        {times(flat.iloc[-1] / flat.iloc[0])}.
    """)

# %% [markdown]
# ## What does routing do to the time?
#
# Tokens do not choose evenly, and that cuts both ways. Unpopular experts may go unread, which saves memory
# traffic. But under EP a layer is done only when its busiest rank is, and that rank holds the favourites.

# %%
sizes = np.geomspace(1, max(rows.num_tokens.max(), 2), 80)
left, right = plots.figure(2)
whole = routing(Shape(**shape | {"num_tokens": sizes, "moe_ep_size": 1}))
left.plot(sizes, np.minimum(sizes * s.topk, s.num_experts), "--", color="grey", label="As many as possible")
left.plot(sizes, whole.experts_touched, label="Expected")
plots.legend(plots.log_axes(left, y=None)).set(xlabel="Tokens", ylabel="Experts touched, all ranks")
imbalances = {}
for ep, colour in plots.palette(ep for ep in (2, 8, 32) if s.num_experts % ep == 0).items():
    busiest = routing(Shape(**shape | {"num_tokens": np.append(sizes, num_tokens), "moe_ep_size": ep}))
    right.plot(sizes, busiest.assignments[:-1] / (sizes * s.topk / ep), color=colour, label=f"EP{ep}")
    imbalances[ep] = f"{times(busiest.assignments[-1] / (num_tokens * s.topk / ep))} at EP{ep}"
plots.legend(plots.log_axes(right, y="ratio")).set(xlabel="Tokens", ylabel="Busiest rank / average rank")
show_figure(
    left,
    f"What the law expects of {code(s.distribution)} routing. These are computed, not measured.",
    "Experts touched against tokens, and the busiest rank's load over the average for several EP sizes.",
)
if imbalances:
    say(f"At {tokens}, the busiest rank's load over the average is {listed(imbalances.values())}.")
weight_bytes = (
    np.where(rows.kernel_source.str.contains("nongated"), 2, 3) * rows.hidden_size * rows.inter_size
    * rows.num_experts / rows.moe_tp_size / rows.moe_ep_size
    * rows.moe_dtype.map(lambda dtype: precision(dtype).stored_bytes)
)  # fmt: skip
per_expert = rows.num_tokens * rows.topk / rows.num_experts
if chapter.model.device:
    possible = rows.latency * ideal.tb_per_s * 1e9
    say(f"""
        The timings can test the left panel. Suppose that a batch touched as many experts as it could. Then
        {count((weight_bytes * per_expert.clip(upper=1) > possible).sum(), "row")} of the table would have
        read weights faster than the memory can deliver them. With the expected count, which only
        approximates the routing that each row drew, the number is {count((rows.bytes > possible).sum())}.
    """)

# %%
wide = chapter.follow(
    hidden_size=7168, inter_size=2048, topk=8, num_experts=256, moe_dtype="fp8_block", **split(1, 8)
)
along = rows.groupby([column for column in shape if column != "num_tokens"])
change = rows.latency / along.latency.shift() - 1
drops, steep = rows[change < -0.05], rows[change < -0.1]
tiny = steep[(steep.moe_ep_size > 1) & (steep.num_tokens <= 8)]
say(f"""
    ### Can more tokens take less time?

    A *curve* is one layer and layout, timed at every batch size. In
    {count(along.ngroup()[drops.index].nunique())} of the table's {count(along.ngroups, "curve")}, latency
    somewhere falls by over 5% from one batch size to the next.
""")
if len(tiny) > len(steep) / 2:
    worst = chapter.follow(**tiny.loc[change[tiny.index].idxmin(), list(shape)])
    start = worst.like("num_tokens", "moe_ep_size").query("num_tokens <= 128 and moe_ep_size <= 32")
    show_figure(
        plots.curves(start if len(start) else worst.like("num_tokens"), "moe_ep_size"),
        f"The table's steepest drop, {percent(-change[tiny.index].min())}: {name_of(worst.shape)} in "
        f"{code(worst.shape['moe_dtype'])} at EP{worst.shape['moe_ep_size']}, among other EP sizes.",
        "Latency against small token counts for several EP sizes, with a drop after the first few tokens.",
    )
    say(f"""
        Of the {count(len(steep), "fall")} over 10%, {count(len(tiny))} come under EP at 8 tokens or fewer.
        The likely cause is the benchmark, not the kernel. With so few tokens, every expert's share rounds to
        zero, and the collector hands the leftovers to the lowest-numbered experts, all on one rank. A real
        router would not, so distrust the peak before the drop. The law gives it a term, `pile_up`.
    """)

# %%
say(f"## TP or EP for {name} on {count(gpus, 'GPU')}?")
options = [
    (dtype, split_name(*one), chapter.at(moe_dtype=dtype, **split(*one)))
    for dtype in rows.moe_dtype.unique()
    for one in splits
]
choice = pd.DataFrame(
    {
        "Precision": dtype,
        "Split": label,
        "Latency": found.measured_ms or found.latency_ms,
        "90% interval": None
        if found.measured_ms
        else f"{duration(found.low_ms)} to {duration(found.high_ms)}",
        "Basis": found.basis,
    }
    for dtype, label, found in options
)
show_table(choice, f"Every way to split the layer, at {tokens}.", formats={"Latency": duration}, max_rows=60)
known = choice[choice.Basis != "transferred"]
best = (known if len(known) else choice).sort_values("Latency").iloc[0]
if sliced != dealt:
    say(f"""
        In {code(s.moe_dtype)}, {split_name(*sliced)} takes {chapter.quote(**split(*sliced))} and
        {split_name(*dealt)} takes {chapter.quote(**split(*dealt))}. Slices give every GPU the same work;
        with whole experts, uneven routing leaves one GPU more than its share.
    """)
say(f"""
    The fastest layout that the table covers is **{best.Split} in {code(best.Precision)}**, at
    {duration(best.Latency)}. A row marked *transferred* was not measured at any batch size. It borrows from
    other splits, so benchmark it before you prefer it.
""")
width = s.inter_size // sliced[0]
blocks = rows[rows.moe_dtype == "fp8_block"]
if len(blocks) and width % 128 and not (blocks.inter_size / blocks.moe_tp_size % 128).any():
    say(f"""
        `fp8_block` scales weights in blocks of 128 × 128, and this table has it only where a slice is a
        multiple of 128 wide. At {split_name(*sliced)} a slice is {count(width)} wide, so check that your
        framework can run it.
    """)
duel = chapter.pairs(split(*sliced), split(*dealt))
if sliced != dealt and len(duel):
    say(f"""
        Over all models, precisions and batches, {split_name(*sliced)} is the faster in
        {percent((duel.ratio > 1).mean())} of {count(len(duel), "measured pair")}. The two layouts also
        communicate differently, so add your own network's cost before you decide.
    """)

# %%
say(f"## How long at {count(other_tokens, 'token')}, and how sure?")

# %% tags=["show-input"]
estimate = ks.estimate(table, **shape | {"num_tokens": other_tokens})
print(estimate)

# %%
neighbours = pd.concat([curve[curve.index < other_tokens].tail(1), curve[curve.index > other_tokens].head(1)])
read = listed(f"{duration(latency)} at {count(size, 'token')}" for size, latency in neighbours.items())
say(f"""
    {read and f"Next to it, the table reads {read}."} The estimate is labelled *{estimate.basis}*, and its 90%
    interval reaches {percent(estimate.high_ms / estimate.latency_ms - 1)} above it. The interval is for
    another run of this benchmark. It knows nothing of how your traffic routes.
""")

# %%
say(f"## Where does more EP stop paying for {name_of(wide.shape)}?")
widths = sorted(wide.like("moe_ep_size", "num_tokens").moe_ep_size.unique())
scaling = pd.DataFrame({"EP": widths, "Latency": [wide.time_ms(moe_ep_size=ep) for ep in widths]})
scaling["GPU-ms"] = scaling.Latency * scaling.EP * wide.shape["moe_tp_size"]
scaling["Saved per doubling"] = 1 - (scaling.Latency / scaling.Latency.shift()) ** (
    1 / np.log2(scaling.EP).diff()
)
scaling["Basis"] = [wide.at(moe_ep_size=ep).basis for ep in widths]
show_table(
    scaling,
    f"{code(wide.shape['moe_dtype'])} at {tokens}. GPU-ms is latency times GPUs: what the layer costs. "
    f"Perfect scaling would save 50% per doubling. {wide.note}",
    formats={"Latency": duration, "Saved per doubling": lambda share: percent(share, 0)},
)
stalls = wins_from(scaling.set_index("EP")["Saved per doubling"].dropna() / 0.2)
if len(scaling) == 1:
    say("The table has only one EP size for this model, so it cannot say.")
elif stalls is None:
    say(f"Not within this table: the step to EP{widths[-1]} still saves at least a fifth per doubling.")
else:
    knee, last = scaling[stalls > scaling.EP].iloc[-1], scaling.iloc[-1]
    parts = chapter.model.explain(**wide.variant(moe_ep_size=last.EP)).set_index("term").contribution_ms
    unshared = parts.filter(["launch", "sorting", "depth", "token_traffic", "activation_traffic", "combine"])
    say(f"""
        **Past EP{knee.EP}, no doubling saves a fifth of the time.** EP{last.EP} takes
        {against(last.Latency / knee.Latency)} EP{knee.EP}, for {times(last["GPU-ms"] / knee["GPU-ms"])} the
        GPU time. By then the law puts {percent(unshared.sum() / parts.sum())} of the latency in terms that
        EP does not divide. Wider EP may still pay in another way: it frees memory for a larger batch.
    """)

# %%
say("## Does FP8 help at my shape?")
narrow = [dtype for dtype in rows.moe_dtype.unique() if dtype.startswith("fp8")]
gains = {dtype: chapter.pairs({"moe_dtype": dtype}, {"moe_dtype": "float16"}) for dtype in narrow}
gains = {dtype: pairs for dtype, pairs in gains.items() if len(pairs)}
if gains:
    say("FP8 halves the bytes, and doubles the peak arithmetic where the GPU supports it: 2× on paper.")
    ax = plots.curves(
        pd.concat(gains, names=["moe_dtype"]).reset_index(), "moe_dtype", x="num_tokens", y="ratio"
    )
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set_ylabel("Speed-up over 16 bits")
    show_figure(
        ax,
        "Speed-up on the same shape. Lines are medians over models and splits; bands hold the middle 80%.",
        "The speed-up of each FP8 format over 16 bits against tokens, with bands for the spread.",
    )
    for dtype, pairs in gains.items():
        here = chapter.time_ms(moe_dtype="float16") / chapter.time_ms(moe_dtype=dtype)
        bases = {chapter.at(moe_dtype=one).basis for one in (dtype, "float16")} - {"measured"}
        say(f"""
            {code(dtype)} gives a median of **{times(pairs.ratio.median())}** over
            {count(len(pairs), "pair")}, and is slower than 16 bits in {percent((pairs.ratio < 1).mean())} of
            them. At our shape it gives {times(here)} ({listed(sorted(bases)) or "measured"}).
        """)
else:
    say("The table has no shape in both FP8 and 16 bits, so it cannot say.")

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# One exponent cannot describe a curve that climbs, rests and climbs again. The law counts instead: weights
# for each expert touched, arithmetic for each assignment on the busiest rank, and padding, because an
# expert's tokens are multiplied in whole tiles. Every rank is handed the whole batch, so only the terms
# that count its own assignments or experts ($A$, $X$, $R$ and $P$ below) shrink under EP.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "num_tokens", "moe_ep_size")

# %% [markdown]
# Two things are beyond any count. Routing is drawn afresh for each row, so the busiest rank's load is
# partly luck. And frameworks ship tuned tile sizes for some shapes and not for others, which we suspect when
# one model's curve sits apart from the rest. The correction learns such offsets where they were measured,
# and can only guess them for a new model. [The accuracy chapter](accuracy.ipynb) puts a number on that.
#
# ## What to remember
#
# At decode batch sizes, count the weights on the GPU before you count tokens.

# %%
own = chapter.kernel_rows
plateau = own[per_expert[own.index].between(4, 32) & (own.topk == s.topk)]
show_thumb(
    plateau,
    {
        "expert bytes on the GPU": (weight_bytes[plateau.index], "byte"),
        "tokens × hidden size": (plateau.num_tokens * plateau.hidden_size, "each"),
    },
    f"{code(s.moe_dtype)} and top-{s.topk} routing, at 4 to 32 assignments per expert, which for {name} is "
    f"{count(4 * s.num_experts / s.topk)} to {count(32 * s.num_experts / s.topk, 'token')}",
)

# %%
larger_ms = chapter.time_ms(num_tokens=4 * num_tokens)
exercise(
    1,
    f"You let the batch grow from {count(num_tokens)} to {count(4 * num_tokens, 'token')}. What happens to "
    "the latency, and to the cost of a token?",
    f"""
    The experts touched go from about {count(load.experts_touched)} to
    {count(routing(Shape(**shape | {"num_tokens": 4 * num_tokens})).experts_touched)}, while assignments grow
    about fourfold. The call takes {chapter.quote(num_tokens=4 * num_tokens)}, or
    {times(larger_ms / chapter.time_ms())} as long. A token costs {duration(larger_ms / 4 / num_tokens)}
    where it cost {duration(chapter.time_ms() / num_tokens)}.
    """,
)
one = chapter.roofline(num_tokens=1)
exercise(
    2,
    "One user is decoding alone, so the batch is a single token. How long should reading its experts take, "
    "and would faster memory help?",
    f"""
    The GPU reads {amount(one.bytes, "B")}, which takes {duration(one.memory_ms)} at {one.tb_per_s:.3g} TB/s.
    The call takes {chapter.quote(num_tokens=1)}. Memory twice as fast would save about
    {duration(one.memory_ms / 2)}, or {percent(one.memory_ms / 2 / chapter.time_ms(num_tokens=1))} of it.
    """,
)
