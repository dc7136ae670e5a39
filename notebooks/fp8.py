# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
moe_table = "moe"  # each table is a bundled name, or the path of your own
bmm_table = "mla_bmm"
prefill_table = "prefill_attention"
stacks = ["h200_sxm/vllm/0.24.0", "b200_sxm/vllm/0.24.0"]  # from the collection, if it is installed
head_dim = 128  # the width of a head in decode attention
worthwhile = 0.1  # the share of the time that a switch must save to be worth it

# %%
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import kernelscale as ks
from kernelscale import plots
from kernelscale.analysis import pairs as pairing
from kernelscale.devices import find_device
from kernelscale.measurements import prepare
from kernelscale.publish import sections
from kernelscale.publish.phrases import TIE, against, amount, exercise, listed, software, times, wins_from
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
from kernelscale.tables import has_collection

warnings.simplefilter("ignore", ks.KernelscaleWarning)  # a shape measured twice counts once, at its median
MOE, BMM, PREFILL, GEMM, DECODE = "MoE", "MLA BMM", "Prefill attention", "GEMM", "Decode attention"
TOKENS = ("Tokens", lambda size: count(size, "token"))


def weights(size):
    return f"{number(size / 1e6, 2)}M weights" if size >= 1e6 else count(size, "weight")


AXES = {
    MOE: TOKENS,
    BMM: TOKENS,
    PREFILL: ("Prompt length (tokens)", TOKENS[1]),
    GEMM: ("Weights (n × k)", weights),
    DECODE: ("Cache in 16 bits (bytes)", lambda size: amount(size, "B")),
}


class Case(NamedTuple):
    """One way to use FP8 in one table: its pairs, and their median ratio at each size."""

    kernel: str
    form: str
    stack: str
    device: object
    pairs: pd.DataFrame
    medians: pd.Series


def octave(sizes, base=2.0):
    return base ** (np.log(sizes) / np.log(base)).round()


def cases_of(kernel, table, forms, along):
    ready = prepare(table)
    gpu = ready.stack.get("device", "")
    stack = f"{gpu.removeprefix('NVIDIA ')} {software(ready.stack)}".strip() or "your table"
    for form, narrow in forms.items():
        pairs = pairing.paired(ready.rows, dict.fromkeys(narrow, "float16"), narrow)
        if len(pairs := pairs.assign(along=along, form=form).dropna(subset="along")):
            yield Case(kernel, form, stack, find_device(gpu), pairs, pairs.groupby("along").ratio.median())


def part(case, pairs):
    return case._replace(pairs=pairs, medians=pairs.groupby("along").ratio.median())


def formats(column):
    return {form: {column: form} for form in ("fp8", "fp8_block")}


def cache_bytes(p):
    return octave(4 * p.batch_size * p.num_key_value_heads * p.head_dim * (p.step + p.isl), 4.0)


cache = {"kv_cache_dtype": "fp8"}
switches = {"cache": cache | {"attn_dtype": "float16"}, "cache and arithmetic": cache | {"attn_dtype": "fp8"}}
cases = [
    *cases_of(MOE, moe_table, formats("moe_dtype"), lambda p: octave(p.num_tokens)),
    *(  # the two products were measured to different sizes, so a pooled median would jump
        part(case, own.assign(form=product))._replace(form=product)
        for case in cases_of(BMM, bmm_table, {"fp8": {"bmm_dtype": "fp8"}}, lambda p: octave(p.num_tokens))
        for product, own in case.pairs.groupby("op_name", sort=False)
    ),
    *cases_of(PREFILL, prefill_table, switches, lambda p: p.isl),
]
all_widths = []
for stack in stacks if has_collection() else []:
    cases += cases_of(MOE, f"{stack}/moe", formats("moe_dtype"), lambda p: octave(p.num_tokens))
    cases += cases_of(GEMM, f"{stack}/gemm", formats("gemm_dtype"), lambda p: octave(p.n * p.k))
    all_widths += cases_of(
        DECODE, f"{stack}/decode_attention", {"cache": cache}, lambda p: cache_bytes(p)[p.window_size == 0]
    )
for case in all_widths:
    if len(own := case.pairs[case.pairs.head_dim == head_dim]):
        cases.append(part(case, own))
if not cases:
    raise ks.KernelscaleError("No table has a shape in both FP8 and 16 bits. Give one that has.")


def of(kernel):
    return [case for case in cases if case.kernel == kernel]


def draw(kernel, caption):
    """A panel for each table of a kernel. Says so, and returns False, if there is none."""
    panels = list(dict.fromkeys(case.stack for case in of(kernel)))
    if not panels:
        say("These tables have no such shape in both FP8 and 16 bits, so they cannot say.")
        return False
    axes = np.atleast_1d(plots.figure(len(panels), sharey=True, height=3.0))
    for ax, stack in zip(axes, panels, strict=True):
        pairs = pd.concat([case.pairs for case in of(kernel) if case.stack == stack], ignore_index=True)
        plots.curves(pairs, "form", x="along", y="ratio", ax=ax).axhline(1, color="black", linewidth=0.8)
        ax.set(title=plots.plain(stack), xlabel=AXES[kernel][0], ylabel="FP8 time / 16-bit time")
        plots.legend(plots.log_axes(ax, "number" if kernel in (GEMM, DECODE) else "size", "ratio"))
    if len(axes) > 1:
        sections.share_legend(max(axes, key=lambda ax: len(ax.get_legend().get_texts())))
    show_figure(
        axes[0],
        f"{caption} Below the black line, FP8 is faster. Lines are medians; bands hold the middle 80%.",
        f"FP8 time over 16-bit time against size for {kernel}, with a panel for each table.",
    )
    return True


def break_even(case):
    if (case.medians - 1).abs().max() < 1.5 * TIE:
        return "no difference"
    start = wins_from(case.medians)
    if start is None:
        return "wins at some sizes, not the largest" if case.medians.min() < 1 else "wins at no size"
    return f"wins from {AXES[case.kernel][1](start)}" if start > case.medians.index[0] else "wins throughout"


def verdict(case):
    (small, *_, large), size = [*case.medians.index, case.medians.index[-1]], AXES[case.kernel][1]
    return (
        f"- {text(case.stack)}, {code(case.form)}: **{break_even(case)}**; {times(case.medians[small])} at "
        f"{size(small)}, {times(case.medians[large])} at {size(large)}."
    )


largest = pd.Series([case.medians.iloc[-1] for case in cases])

# %%
h200, n, k = find_device("h200_sxm"), 7168, 8192
saved_ms = n * k / h200.memory_tb_per_s / 1e9
say(f"""
    # When FP8 pays: at large sizes it takes {times(largest.min())} to {times(largest.max())} the 16-bit time

    FP8 stores a number in one byte, not two, and recent GPUs multiply it twice as fast. Should you switch?

    A *pair* is one shape that a table timed both ways, and its ratio is the FP8 time over the 16-bit time.
    Below 1×, FP8 is faster. This chapter reads {count(sum(len(case.pairs) for case in cases), "pair")}, and
    judges by the median pair at each size. No fitted law is involved.

    :::{{important}}
    These tables measure time only. **Nothing here says whether a model's answers stay as good** in FP8.
    Evaluate that on your own task.
    :::

    ## What could FP8 save?

    Take a linear layer of Llama-3.1-70B, with {count(n)} × {count(k)} weights on one H200. A small batch
    waits for the weights. In 16 bits they are {amount(2 * n * k, "B")}, which takes
    {duration(2 * saved_ms)} at {h200.memory_tb_per_s} TB/s, and FP8 saves half: {duration(saved_ms)}. A large
    batch waits for arithmetic, whose peak rises from {count(h200.tflops_16bit)} to
    {count(h200.tflops_8bit)} TFLOP/s. On paper, then, the ratio is 0.5×.

    Three things work against it. The launch costs the same. Inputs and outputs stay 16 bits wide. And the
    input must be *quantised*: scaled and rounded to FP8, which is work that 16 bits never does. The saving
    grows with the size of the call, so expect a *break-even size*, below which FP8 loses.

    ## Mixture of experts

    Two formats appear. `fp8_block` keeps a scale for each block of 128 × 128 weights, and `fp8` far fewer.
""")

# %%
if draw(MOE, caption="MoE, over all models and splits in each table."):
    say("\n".join(map(verdict, of(MOE))))
    best, worst = (pick(of(MOE), key=lambda case: case.pairs.ratio.median()) for pick in (min, max))
    say(f"""
        Over all sizes, the best median is {times(best.pairs.ratio.median())}, for {code(best.form)} on
        {text(best.stack)}. The worst is {times(worst.pairs.ratio.median())}, for {code(worst.form)} on
        {text(worst.stack)}. [The MoE chapter](moe.ipynb) follows one model.
    """)
    rivals = [
        c for c in of(MOE) if (c.form, c.device) == (worst.form, worst.device) and c.pairs.ratio.median() < 1
    ]
    if worst.device and rivals and worst.pairs.ratio.median() > 1:
        say(f"""
            Notice that the same format on the same GPU has {times(rivals[0].pairs.ratio.median())} on
            {text(rivals[0].stack)}. **The software can decide the answer.** The tables differ in models too,
            so see [the upgrade recipe](check_upgrade.ipynb) for two versions shape by shape.
        """)

# %% [markdown]
# ## MLA's small matrix products

# %%
if draw(BMM, caption="The two products around MLA decode attention, over all head counts."):
    say("\n".join(map(verdict, of(BMM))))
    ratios = pd.concat([case.pairs.ratio for case in of(BMM)])
    say(f"""
        FP8 is slower in **{count((ratios > 1).sum())} of {count(len(ratios), "pair")}**.
        [These products](mla_bmm.ipynb) have small weights, so a larger batch adds bytes that FP8 does not
        shrink, and more input to quantise.
    """)

# %% [markdown]
# ## Prefill attention
#
# [Prefill attention](prefill_attention.ipynb) has no weights. You can store its cache in FP8, or run its
# arithmetic in FP8 as well. A long prompt does much arithmetic for each cached byte, so expect more from
# the second.

# %%
if draw(PREFILL, caption="Prefill attention, over all batches and head counts."):
    say("\n".join(map(verdict, of(PREFILL))))

# %%
if not (has_collection() and stacks):
    say(f"""
        ## Linear layers and the decode cache

        These are left out, because {"`stacks` is empty" if has_collection() else "the collection is absent"}.
        With the `upstream` extra and the default `stacks`, this chapter adds GEMM, decode attention and newer
        MoE tables on the H200 and B200.
    """)
else:
    say("""
        ## Linear layers

        In [a linear layer](gemm.ipynb), or GEMM, FP8 shrinks the weights, so we count those as its size.
    """)
    if draw(GEMM, caption="GEMM, over all batch sizes."):
        say("\n".join(map(verdict, of(GEMM))))

# %%
checks = []
for case in (case for case in of(GEMM) if case.device):
    decoding = case.pairs[case.pairs.m <= 16]
    tiny = decoding[decoding.along <= 2**20]
    extra_ms = (tiny.second_ms - tiny.first_ms).median()
    start = wins_from(decoding.groupby("along").ratio.median())
    if start and extra_ms > 0:
        checks.append((case.stack, case.form, extra_ms, extra_ms * case.device.memory_tb_per_s * 1e9, start))
checks = pd.DataFrame(checks, columns=["Stack", "Format", "Extra fixed cost", "By hand", "Measured"])
if len(checks):
    say("""
        Can the hand estimate explain where these lines cross? A tiny layer shows FP8's extra fixed cost. Each
        weight then saves a byte, so with a small batch FP8 should break even at
        **extra fixed cost × bandwidth** weights.
    """)
    show_table(
        checks,
        "Break-even at up to 16 tokens. The fixed cost is the median extra time on layers of up to about a "
        "million weights. Measured sizes are rounded to powers of two.",
        formats={"Extra fixed cost": duration, "By hand": weights, "Measured": weights},
    )
    miss = np.exp(np.log(checks["By hand"] / checks.Measured).abs().max())
    say(f"The rule is off by at most {times(miss)}. It is checked on the table that it came from.")

# %%
if all_widths:
    say("""
        ## The cache in decode attention

        [Decode attention](decode_attention.ipynb) reads the whole cache at every step, so an FP8 cache halves
        nearly all of its bytes.
    """)
    if draw(DECODE, caption=f"Decode attention with heads {count(head_dim)} wide, and no window."):
        say("\n".join(map(verdict, of(DECODE))))
    for case in all_widths:
        full = case.pairs[case.pairs.along == case.pairs.groupby("head_dim").along.transform("max")]
        by_width = full.groupby("head_dim").ratio.median()
        if by_width.min() < 1 < by_width.max():
            widths = listed(f"{times(ratio)} at {count(width)}" for width, ratio in by_width.items())
            say(f"""
                **Check your head width.** On {text(case.stack)}, the ratio for the largest caches depends on
                it: {widths}.
            """)

# %%
labelled = ks.load("mla_decode")
say(f"""
    ## One FP8 label is false

    All {count((labelled.kv_cache_dtype == "fp8").sum(), "row")} of the bundled MLA decode table say that the
    cache is `fp8`. The program that collected them writes that label as a constant, and never asks for an FP8
    cache. [The timings fit a 16-bit one](mla_decode.ipynb). That table says nothing about an FP8 cache, and
    is left out here.

    ## What is measured, and what is a guess?

    The ratios and the break-even sizes are measured. The bytes and FLOPs that FP8 could save are counted. The
    causes are guesses, because each row times a whole call and nothing inside it:

    - Where small calls lose, we suspect the launch of the quantising kernel. A fixed cost of tens of
      microseconds is too large for that, and may come from the benchmark itself.
    - Where large calls fall short of 0.5×, we suspect the parts that stay wide, such as activations and
      attention's softmax.
    - Where one version, GPU or head width stands apart, we suspect a kernel that was not tuned for it.

    ## What to remember

    Halving the bytes always saves memory, and only sometimes time. Find your kernel below, then time it.
""")


# %%
def pays(case):
    """The longest run of sizes at which the median saves enough."""
    good, size = case.medians <= 1 - worthwhile, AXES[case.kernel][1]
    if good.all() or not good.any():
        return "every size" if good.all() else "no size"
    run = max((run.index for _, run in good[good].groupby((~good).cumsum())), key=len)
    if run[-1] == good.index[-1]:
        return f"from {size(run[0])}"
    return size(run[0]) if len(run) == 1 else f"{size(run[0]).split()[0]} to {size(run[-1])}"


decisions = pd.DataFrame(
    {
        "Kernel": kernel,
        "Variant": case.form,
        "Stack": case.stack,
        f"Saves {percent(worthwhile)} at": pays(case),
        "At the largest": case.medians.iloc[-1],
    }
    for kernel in AXES
    for case in of(kernel)
)
show_table(
    decisions,
    "The longest stretch of sizes in which the median pair saves enough, and its ratio at the largest size "
    "measured. A row holds only for its stack, and for the sizes in its figure.",
    formats={"At the largest": times},
)

# %% [markdown]
# To look up shapes of your own, pair the rows of a table and filter them:

# %% tags=["show-input"]
import kernelscale as ks
from kernelscale.analysis.pairs import paired

rows = ks.load(moe_table)
pairs = paired(rows, {"moe_dtype": "bf16"}, {"moe_dtype": "fp8"})
mine = pairs.query("num_experts == 128 and 64 <= num_tokens <= 512")
print(f"{len(mine)} pairs, with a median ratio of {mine.ratio.median():.2f}")

# %%
extra_ms = 0.003
exercise(
    1,
    f"Suppose that FP8 adds a fixed {duration(extra_ms)} to the Llama layer above. You slice the layer over "
    "more GPUs. At a small batch, when does FP8 stop paying?",
    f"""
    FP8 saves {duration(saved_ms)} now, and each halving of the layer halves that. The saving equals the fixed
    cost at {number(saved_ms / extra_ms, 2)} times as many GPUs, when each has
    {weights(extra_ms * h200.memory_tb_per_s * 1e9)}. Wider splits and FP8 chase the same microseconds.
    """,
)
for case in of(MOE)[:1]:
    models = case.pairs.groupby(["hidden_size", "inter_size", "topk", "num_experts"]).ratio.median()
    exercise(
        2,
        f"On {text(case.stack)}, the median MoE shape in {code(case.form)} takes "
        f"{against(case.pairs.ratio.median())} in 16 bits. Can you plan with that figure for any model?",
        f"""
        Group the pairs by model first. Over the table's {count(len(models), "model")}, the median runs from
        {times(models.min())} to {times(models.max())}, and the middle 80% of single shapes from
        {times(case.pairs.ratio.quantile(0.1))} to {times(case.pairs.ratio.quantile(0.9))}. To plan,
        [estimate your own shape](one_shape.ipynb) in both formats.
        """,
    )
