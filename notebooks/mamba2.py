# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "mamba2"  # a bundled name, or the path of your own table
seq_len = 8192  # tokens in the prompt
batch_size = 1  # prompts of that length
decode_batch = 64  # sequences in a decode step
nheads = 64  # heads; the defaults are Nemotron-3 Nano
head_dim = 64  # width of a head
d_state = 128  # numbers of state for each channel
n_groups = 8  # groups of heads that share their input and output vectors
chunk_size = 128  # tokens that the scan takes at a time

# %%
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.kernels.mamba2 import PHASES
from kernelscale.publish import sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.phrases import amount, exercise, listed, times
from kernelscale.publish.prose import count, duration, number, percent, say, show_figure, show_table
from kernelscale.publish.thumb import show_thumb

CONVOLUTION, SCAN, STEP, UPDATE = PHASES
NAMES = {CONVOLUTION: "convolution", SCAN: "scan", STEP: "convolution step", UPDATE: "state update"}
chapter = open_chapter(
    table, "mamba2", kernel_source=SCAN, seq_len=seq_len, batch_size=batch_size, nheads=nheads,
    head_dim=head_dim, d_state=d_state, n_groups=n_groups, chunk_size=chunk_size,
)  # fmt: skip
rows, shape = chapter.rows, chapter.shape
MODELS = {(64, 64, 128, 8, 128): "Nemotron-3 Nano", (128, 64, 128, 8, 128): "Nemotron-3 Super"}
name = MODELS.get(tuple(shape[column] for column in chapter.family.architecture))
name = name or f"a model with {count(shape['nheads'], 'head')}"
sizes = {
    "context": {"batch_size": batch_size, "seq_len": seq_len},
    "generation": {"batch_size": decode_batch, "seq_len": 1},
}
calls = {
    kernel: {"kernel_source": kernel, **sizes[phase]}
    for kernel, phase in PHASES.items()
    if chapter.label("kernel_source", kernel)
}
prefill, decode = ([kernel for kernel in calls if PHASES[kernel] == phase] for phase in sizes)


def total_ms(kernels, **changes):
    return sum(chapter.time_ms(**calls[kernel] | changes) for kernel in kernels)


def measured(kernels, *free, **changes):
    found = pd.concat([chapter.like(*free, **calls[kernel] | changes) for kernel in kernels])
    return found.assign(Kernel=found.kernel_source.map(NAMES))


prompts = f"{count(batch_size, 'prompt')} of {count(seq_len, 'token')}"
title = f"Mamba2's {NAMES[shape['kernel_source']]} takes {chapter.headline()} in {name}"
if len(calls) == len(PHASES):
    hedge = "" if all(chapter.at(**call).measured_ms for call in calls.values()) else "an estimated "
    title = (
        f"Mamba2: {hedge}{duration(total_ms(prefill))} to prefill {count(batch_size * seq_len, 'token')}, "
        f"{duration(total_ms(decode))} to decode {count(decode_batch, 'sequence')}"
    )

# %%
inner = shape["nheads"] * shape["head_dim"]
state_bytes = 2 * inner * shape["d_state"]
say(f"""
    # {title}

    Mamba2 promises a layer whose cost does not grow with the conversation. What does it cost instead?

    Attention keeps every past token. A Mamba2 layer keeps a *state* of fixed size, and folds each token into
    it. In {name} that is {count(shape["d_state"])} numbers for each of {count(inner, "channel")}, or
    {amount(state_bytes, "B")} per sequence and layer. Decoding *updates* the state once per token. Prefill
    would be slow that way, so a *scan* cuts the prompt into chunks of {count(shape["chunk_size"], "token")},
    uses matrix products within each, and hands the state from one chunk to the next. In both phases a short
    convolution over the last {count(shape["d_conv"], "token")} comes first.

    ## What was timed?

    Each row is one kernel of the four, on one GPU, in 16 bits. The projections, gating and normalisation
    around them are **left out**, so this is the core of a layer and not all of it.
""")
sections.show_source(chapter)

# %%
say(f"## What does Mamba2 cost in {name}?")
costs = pd.DataFrame(
    {
        "Phase": "prefill" if kernel in prefill else "decode",
        "Kernel": NAMES[kernel],
        "kernel_source": kernel,
        "Latency": chapter.time_ms(**call),
        "Basis": chapter.at(**call).basis,
    }
    for kernel, call in calls.items()
)
show_table(
    costs,
    f"Prefill of {prompts}, and a decode step for {count(decode_batch, 'sequence')}.",
    formats={"Latency": duration},
)
for phase, kernels in (("Prefill", prefill), ("A decode step", decode)):
    if len(kernels) == 2:
        say(f"""
            {phase} takes **{duration(total_ms(kernels))}** per layer, and the {NAMES[kernels[1]]} is
            {percent(total_ms(kernels[1:]) / total_ms(kernels))} of it.
        """)
if lacking := [NAMES[kernel] for kernel in PHASES if kernel not in calls]:
    say(f"The table lacks the {listed(lacking)}, so it cannot give a whole layer's cost.")

# %% [markdown]
# To price a phase at sizes of your own, ask for each of its kernels and add them up:

# %% tags=["show-input"]
for kernel in decode or prefill:
    call = shape | calls[kernel] | {"batch_size": 48}
    print(kernel, ks.estimate(table, **call), sep="\n  ")

# %%
lead = shape["kernel_source"]
counting = "The convolution reads and writes each channel once, with a few FLOPs for each value."
if lead == SCAN:
    counting = """The scan must read each token's inputs and write its output. Within a chunk it compares
    tokens in pairs, as attention does, but a chunk never grows, so FLOPs are linear in the prompt."""
elif lead == UPDATE:
    counting = "The update reads and writes each sequence's state, with a few FLOPs for each value."
say(f"""
    ## How long should the {NAMES[lead]} take?

    {counting}
""")
sections.show_roofline(chapter)
if lead == SCAN and chapter.time_ms() > 4 * chapter.roofline().ideal_ms:
    say("""
        That is a wide gap. Our count assumes a single pass, but the scan is a chain of several kernels that
        write their intermediate results to memory. That is the likely cause; the table cannot separate them.
    """)

# %%
if prefill:
    say("## Is a token always the same price?")
    panels = pd.Series(plots.figure(len(prefill), sharey=True))
    for ax, kernel in zip(panels, prefill, strict=True):
        points = measured([kernel], "batch_size", "seq_len")
        plots.curves(points, "batch_size", x="seq_len", ax=ax).set_title(NAMES[kernel].capitalize())
    sections.share_legend(panels[0])
    show_figure(
        ax,
        f"The prefill kernels of {name}, by batch size.",
        "Latency of each prefill kernel against prompt length on log axes, with a line for each batch size.",
    )
    packings = pd.DataFrame({"Prompts": [1, 8, 64], "Tokens each": [4096, 512, 64]})
    for kernel in prefill:
        packings[NAMES[kernel].capitalize()] = [
            total_ms([kernel], batch_size=many, seq_len=4096 // many) for many in packings.Prompts
        ]
    show_table(
        packings,
        "Three ways to bring 4,096 tokens: measured where the table has them, and otherwise estimated.",
        formats=dict.fromkeys(packings.columns[2:], duration),
    )
    spread = packings.iloc[-1, 2:] / packings.iloc[0, 2:]
    dearer = listed(f"{times(ratio)} as much in the {kernel.lower()}" for kernel, ratio in spread.items())
    say(f"""
        Look at where each curve leaves its floor, and at how the floors stack by batch. As 64 short prompts,
        the same tokens cost {dearer}.
        A sequence seems to pay for a whole block of work however little of it is filled, so the law counts
        sequences and chunks as well as tokens.
    """)

# %%
if decode:
    say("## Does batching make decode cheaper?")
    points = measured(decode, "batch_size")
    left, right = plots.figure(2)
    plots.curves(points, "Kernel", x="batch_size", ax=left)
    each = points.assign(each_ms=points.latency / points.batch_size)
    plots.curves(each, "Kernel", x="batch_size", y="each_ms", ax=right).set_ylabel("Latency per sequence")
    show_figure(
        left,
        "The decode kernels: a whole step (left), and each sequence's share of it (right).",
        "Decode latency, and latency per sequence, against batch size on log axes.",
    )
if UPDATE in calls:
    ideal, update_ms = chapter.roofline(**calls[UPDATE]), total_ms([UPDATE])
    larger_ms = total_ms([UPDATE], batch_size=4 * decode_batch)
    say(f"""
        Batching spreads the launch, but not the state: unlike weights, each sequence has its own. The update
        reads and writes {amount(ideal.bytes, "B")} for {count(decode_batch, "sequence")}, which at
        {ideal.tb_per_s:.3g} TB/s would take {duration(ideal.memory_ms)}. It takes {duration(update_ms)},
        a rate of {number(ideal.bytes / update_ms / 1e9)} TB/s. Four times the batch takes
        {times(larger_ms / update_ms)} as long. The length of the conversation appears nowhere.
    """)

# %% [markdown]
# ## Which law fits?

# %%
sections.show_baseline(chapter)
say(f"""
    Each kernel has its own law; this is the {NAMES[lead]}'s. Take the exponents above lightly: the table has
    {count(chapter.kernel_rows.groupby(list(chapter.family.architecture)).ngroups, "architecture")}, so
    widths that change together cannot be told apart. The law needs no such exponents, because its counts
    already say how width enters.
""")

# %%
sections.show_fitted_law(chapter)
sections.show_worked(chapter)

# %% [markdown]
# ## Where does the law fail?

# %%
sections.show_failures(chapter, "seq_len", "batch_size")
errors = sections.law_errors(chapter, rows).law_error.abs().groupby(rows.kernel_source).median()
say(f"""
    By kernel, the law's median error in sample is
    {listed(f"{percent(errors[kernel])} for the {NAMES[kernel]}" for kernel in calls)}.
""")
own = sections.law_errors(chapter, chapter.kernel_rows)
bias = own.groupby(list(chapter.family.architecture)).law_error.median()
if len(bias) > 1:
    say(f"""
        The map pools the architectures. Taken one at a time, their median errors run from
        {percent(bias.min())} to {percent(bias.max())}. The correction takes up such offsets for a measured
        model, but not for a new one: see [the accuracy chapter](accuracy.ipynb).
    """)

# %% [markdown]
# ## What to remember
#
# Prefill pays by the token, with a minimum for every prompt. Decode pays by the sequence, however long it is.

# %%
for phase, kernels, unit, least in (("prefill", prefill, "tokens", 1024), ("decode", decode, "sequences", 1)):
    if kernels:
        together = measured(kernels, "batch_size", "seq_len").groupby(["batch_size", "seq_len"]).latency
        whole = together.sum(min_count=len(kernels)).dropna().reset_index().query(f"seq_len >= {least}")
        tokens = whole.batch_size * whole.seq_len
        limit = f", up to {count(tokens.max())} {unit} in a batch" if len(whole) else ""
        show_thumb(
            whole,
            {unit: (tokens, "each")},
            f"the {listed(NAMES[kernel] for kernel in kernels)} of {name}"
            + (f" on prompts of {count(least)} tokens or more" if least > 1 else "")
            + limit,
            subject=phase,
        )

# %%
token_bytes = 2 * 2 * 128 * 2
exercise(
    1,
    "An attention layer with 2 KV heads of width 128 reads its whole 16-bit cache at each decode step. At "
    "what length does it move as many bytes as this layer's state update?",
    f"""
    A cached token is a key and a value in 2 heads: {count(token_bytes)} bytes. The update reads and writes
    {amount(state_bytes, "B")}, so they match at **{count(2 * state_bytes / token_bytes, "token")}**. Below
    that, Mamba2 moves more. Equal bytes need not take equal time: for that you need both kernels timed on
    one GPU.
    """,
)
kernels = prefill or decode
doubled = {"batch_size": 2 * calls[kernels[0]]["batch_size"]}
longer = ""
if prefill:
    longer = f"""Doubling the length instead gives {duration(total_ms(prefill, seq_len=2 * seq_len))}. For
    attention, longer prompts would be twice the arithmetic of the larger batch. Here they are no more."""
exercise(
    2,
    "Which costs more here: twice as many sequences, or sequences twice as long?",
    f"""
    Doubling the batch takes the {listed(NAMES[kernel] for kernel in kernels)} from
    {duration(total_ms(kernels))} to {duration(total_ms(kernels, **doubled))}.
    {longer or "Length does not enter a decode step at all."}
    """,
)
