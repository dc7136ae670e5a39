# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters", "needs-collection"]
table = "h200_sxm/vllm/0.24.0/custom_allreduce"  # a name or a path: a custom all-reduce's table, or NCCL's
other_table = ""  # a table of the other kind; by default the collection's newest for the same GPU
message_size = 524288  # elements in each GPU's buffer: 64 tokens of Llama-3.1-70B
num_gpus = 8  # GPUs that take part
dtype = "bfloat16"  # precision of an element
hidden_size = 8192  # the model's width, to turn elements into tokens
num_layers = 80  # the model's layers, each with two all-reduces

# %%
import warnings
from contextlib import suppress

import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.dtypes import precision
from kernelscale.kernels import Shape
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import against, amount, exercise, software, times, wins_from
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
from kernelscale.publish.thumb import show_thumb
from kernelscale.tables.collection import is_name

warnings.simplefilter("ignore", ks.KernelscaleWarning)  # the note under "What was timed?" gives them


def backends(found, word):
    return [one for one in found.rows.get("backend", pd.Series()).unique() if word in one.lower()]


def opened(source, families):
    """Follow the all-reduce, in a graph where the table has a choice."""
    found = open_chapter(source, families)
    labels = {"op_name": "all_reduce", found.family.dtype: dtype}
    labels = {column: label for column, label in labels.items() if set(found.rows[column]) != {"unspecified"}}
    if graphed := backends(found, "graph"):
        labels["backend"] = graphed[0]
    return found.follow(**labels, message_size=message_size, num_gpus=num_gpus)


def sent_bytes(found, rows):
    """What each GPU sends, for rows with the labels of the shape followed."""
    sizes = {"message_size": rows["message_size"], "num_gpus": rows["num_gpus"]}
    return found.family.counts(Shape(**found.shape | sizes))["link_traffic"]


chapter = opened(table, ["custom_allreduce", "nccl"])
shape, device, gpus = chapter.shape, chapter.model.device, chapter.shape["num_gpus"]
missing, usual = ("nccl", "nccl") if chapter.family.name != "nccl" else ("custom_allreduce", "vllm")
tables = {chapter.family.name: chapter}
if other_table:
    tables[missing] = opened(other_table, missing)
elif device:
    with suppress(ks.KernelscaleError):  # no collection, or no such table in it: the sections say so
        tables[missing] = opened(f"{device.name}/{usual}/{missing}", missing)
custom, nccl = tables.get("custom_allreduce"), tables.get("nccl")

element_bytes = precision(shape[chapter.family.dtype]).stored_bytes
own = chapter.kernel_rows.assign(sent=lambda rows: sent_bytes(chapter, rows))
own["gb_per_s"] = own.sent / own.latency / 1e6
curve = own[own.num_gpus == gpus].set_index("message_size").sort_index()
floor_ms, best = curve.latency.head(3).median(), curve.gb_per_s.max()
name = "Llama-3.1-70B" if (hidden_size, num_layers) == (8192, 80) else "your model"
sent = sent_bytes(chapter, shape)
even = floor_ms * best * 1e6 / sent * message_size
has_both_ends = 8 * curve.index[0] < even < curve.index[-1] / 8
title = f"{amount(message_size * element_bytes, 'B')} on {count(gpus, 'GPU')} takes {chapter.headline()}"
if has_both_ends:
    title = f"the fixed cost outweighs the bytes up to {amount(even * element_bytes, 'B')}"


def tokens(elements):
    return count(elements / hidden_size, "token") if elements >= hidden_size else "less than a token"


# %%
say(f"""
    # Collectives: {title}

    Tensor parallelism leaves each GPU with a part of every sum. Twice in each layer, after attention and
    after the feed-forward block, the GPUs stop and add their parts. What does that cost {name} on
    {count(gpus, "GPU")}, with a batch of {tokens(message_size)}?

    An exchange in which every GPU takes part is a *collective*. This one is an *all-reduce*: each GPU starts
    with a buffer, and each ends with the sum of all the buffers. NVIDIA's library NCCL provides it, and
    serving frameworks add a *custom all-reduce* of their own for small messages.

    ## What was timed?

    One collective, repeated back to back with no other work on the GPUs. `message_size` counts **elements,
    not bytes**. Since no GPU arrives late, the times leave out the waiting that uneven work would add.
""")
sections.show_source(chapter, described=is_name(table))

# %%
link = device.link_gb_per_s if device else own.gb_per_s.max()
rate = f"The {chapter.gpu}'s links carry {count(link)} GB/s each way"
if not device:
    rate = f"This GPU's peaks are not known, but the table's best rate is {count(link)} GB/s"
say(f"""
    ## How long should it take?

    Cut the buffer into $G$ pieces, one for each GPU. First every GPU sends away the $G - 1$ pieces that
    others will sum: a *reduce-scatter*. Then the sums are passed back: an *all-gather*. For a buffer of $n$
    bytes, each GPU sends $n(G - 1)/G$ in each half. More GPUs hardly add to that, and never reduce it.

    Our buffer is {amount(message_size * element_bytes, "B")}, so each GPU sends {amount(sent, "B")}. {rate},
    which asks for **{duration(sent / link / 1e6)}**. The call takes **{chapter.quote()}**, which is
    {times(chapter.time_ms() * link * 1e6 / sent)} that.
""")
left, right = plots.figure(2)
plots.curves(own, "num_gpus", x="message_size", ax=left)
plots.curves(own, "num_gpus", x="message_size", y="gb_per_s", ax=right).set_ylabel("Sent by each GPU (GB/s)")
right.axhline(link, color="black", linestyle="--", linewidth=1)
sections.share_legend(right)
show_figure(
    left,
    f"Measured latency (left), and the rate that it implies (right). The dashed line is {count(link)} GB/s.",
    "Latency and achieved link bandwidth against message size on log axes, for each number of GPUs.",
)
say(f"""
    Read the left panel as *latency plus bandwidth*: a fixed cost for the GPUs to signal each other, and then
    a price for each byte. On {count(gpus, "GPU")} the smallest messages take {duration(floor_ms)}, and the
    best rate is {number(best)} GB/s, or {percent(best / link)} of the dashed line.
""")
if has_both_ends:
    say(f"""
        At that rate, the two costs are equal for a buffer of {amount(even * element_bytes, "B")}, which for
        {name} is **{tokens(even)}**. Well below that, a faster link would hardly help.
    """)
if best > link:
    say("""
        No link beats its own peak, so our count of bytes must be too high there. A likely cause is a switch
        that adds the buffers as they pass, so that each GPU sends its own only once.
    """)

# %% [markdown]
# ## Graph or eager?
#
# In *eager* mode the CPU launches each call as it comes. A *CUDA graph* records the launches once and replays
# them without the CPU.

# %%
graph, eager = (backends(custom, word)[:1] if custom else [] for word in ("graph", "eager"))
modes = custom.pairs({"backend": graph[0]}, {"backend": eager[0]}) if graph and eager else []
if len(modes):
    modes = modes[modes.num_gpus == custom.shape["num_gpus"]].sort_values("message_size")
if len(modes):
    show_figure(
        plots.curves(custom.like("message_size", "backend", "kernel_source"), "backend", x="message_size"),
        f"The custom all-reduce on {count(custom.shape['num_gpus'], 'GPU')}, launched both ways.",
        "Latency against message size on log axes, in a graph and in eager mode.",
    )
    small, big = modes.iloc[0], modes.iloc[-1]
    say(f"""
        For the smallest message, **eager takes {against(small.ratio)} a graph**: {duration(small.second_ms)}
        against {duration(small.first_ms)}. For the largest it takes {against(big.ratio)} a graph. Use the
        rows of the mode that your server runs in; decode steps are usually graphed.
    """)
else:
    say("There is no table here that measures both, so we cannot say.")

# %% [markdown]
# ## Custom all-reduce or NCCL?

# %%
duel = pd.DataFrame()
if custom and nccl and all(
    (one.shape["num_gpus"], precision(one.shape[one.family.dtype]).stored_bytes) == (gpus, element_bytes)
    and one.shape["op_name"] in ("all_reduce", "unspecified")
    for one in (custom, nccl)
):  # fmt: skip
    sides = {"Custom": custom.like("message_size"), "NCCL": nccl.like("message_size")}
    duel = pd.DataFrame(
        {side: rows.set_index("message_size").latency for side, rows in sides.items()}
    ).dropna()
if len(duel):
    show_figure(
        plots.curves(pd.concat(sides, names=["Library"]).reset_index(), "Library", x="message_size"),
        f"All-reduce on {count(gpus, 'GPU')}. Custom: {text(software(custom.model.stack))} on the "
        f"{custom.gpu}. NCCL: version "
        f"{text(nccl.model.stack.get('version', 'unknown'))} on the {nccl.gpu}.",
        "Latency against message size on log axes, for the custom all-reduce and for NCCL.",
    )
    ratio = (duel.Custom / duel.NCCL).sort_index()
    level = wins_from(0.95 / ratio)
    ending = "It is more than 5% ahead at the largest size."
    if level:
        ending = (
            f"From {amount(level * element_bytes, 'B')} on ({tokens(level)}), it is never more than 5% "
            "ahead. Where the curves coincide, the framework is probably handing the message to NCCL."
        )
    say(f"""
        At {amount(ratio.index[0] * element_bytes, "B")}, **the custom all-reduce takes
        {against(ratio.iloc[0])} NCCL**. {ending} The two tables come from different benchmarks, so some of
        the gap in small messages may lie in how the calls were launched.
    """)
else:
    say("That needs a table of each kind with the same all-reduce. Name the second with `other_table`.")

# %% [markdown]
# ## What about the other collectives?
#
# NCCL also offers the two halves on their own, and an *all-to-all*, in which each GPU sends a different piece
# to every other, as expert parallelism does. For the same full buffer, each of the three sends half the bytes
# of an all-reduce.

# %%
operations = nccl.like("message_size", "op_name") if nccl else pd.DataFrame({"op_name": []})
if operations.op_name.nunique() > 1:
    show_figure(
        plots.curves(operations, "op_name", x="message_size"),
        f"NCCL on {count(nccl.shape['num_gpus'], 'GPU')}, in {code(nccl.shape['nccl_dtype'])}.",
        "Latency against message size on log axes, with a line for each of NCCL's operations.",
    )
    ends = []
    for one, rows in operations.sort_values("message_size").groupby("op_name"):
        rates = sent_bytes(nccl.follow(op_name=one), rows) / rows.latency / 1e6
        ends.append((one, rows.latency.head(3).median(), nccl.time_ms(op_name=one), rates.max()))
    show_table(
        pd.DataFrame(ends, columns=["Operation", "Smallest messages", "Our message", "Best GB/s"]),
        "Each operation's floor, its time for our buffer, and its best rate of sending.",
        formats={"Smallest messages": duration, "Our message": duration, "Best GB/s": number},
    )
    wide = operations.pivot_table(index="message_size", columns="op_name", values="latency").dropna()
    if len(wide) and {"all_reduce", "all_gather", "reduce_scatter"} <= set(wide):
        halves = wide.all_reduce / (wide.all_gather + wide.reduce_scatter)
        say(f"""
            An all-reduce takes {against(halves.iloc[0])} its two halves run one after the other at the
            smallest size, and {against(halves.iloc[-1])} they do at the largest. By bytes alone they would
            tie. One call saves a launch, and adding in the switch may save traffic too; the table
            does not record which algorithm ran.
        """)
else:
    say("There is no table here with several of NCCL's operations, so we cannot say.")

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)

# %% [markdown]
# A straight line cuts the corner between the floor and the climb. The law keeps the two apart, and lets the
# bandwidth build up as the message grows. In the right panel, time on the links counts as memory.

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "message_size", "num_gpus")
say(f"""
    Libraries switch algorithms at set sizes, and one smooth law cannot follow the kinks. The table stops at
    {count(own.num_gpus.max(), "GPU")}. A larger group may cross to another node over a slower network, of
    which these rows say nothing, so do not trust an estimate there.

    ## What to remember

    A floor, plus the bytes that each GPU sends over a bandwidth. For an all-reduce, those are nearly twice
    the buffer.
""")
show_thumb(
    curve,
    {"bytes sent": (curve.sent, "link byte")},
    f"this {text(chapter.family.title)} on {count(gpus, 'GPU')}, with buffers from "
    f"{amount(curve.index[0] * element_bytes, 'B')} to {amount(curve.index[-1] * element_bytes, 'B')}",
)

# %% [markdown]
# For a batch of your own, multiply its tokens by the model's width:

# %% tags=["show-input"]
batch = shape | {"message_size": 100 * hidden_size}
print(ks.estimate(table, **batch))

# %%
calls = 2 * num_layers
exercise(
    1,
    f"With {count(num_layers, 'layer')}, how much of each decode step goes to these calls? How much for one "
    "user alone?",
    f"""
    There are {count(calls, "call")} of {chapter.quote()}, or {duration(calls * chapter.time_ms())} a step.
    One token's call takes {chapter.quote(message_size=hidden_size)}, or
    {duration(calls * chapter.time_ms(message_size=hidden_size))} a step. Unless they overlap with other work,
    that alone limits the user to {count(1000 / calls / chapter.time_ms(message_size=hidden_size), "token")} a
    second.
    """,
)
prompt = {"message_size": 8192 * hidden_size}


def halved(size):
    return against(chapter.time_ms(message_size=max(size // 2, 1)) / chapter.time_ms(message_size=size))


exercise(
    2,
    "Suppose that you could halve the bytes. Would it matter more for one token, or for a prompt of 8,192?",
    f"""
    The prompt's call takes {chapter.quote(**prompt)}, and half of it takes {halved(8192 * hidden_size)}
    that. Half of one token's message takes {halved(hidden_size)} the whole. Fewer bytes help only where
    bandwidth is the larger cost.
    """,
)
