# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sheet of laws
#
# Each table below gives the time of one call, of one layer, on one GPU. To work a law by hand:
#
# 1. Pick your kernel's column, and work out each term's count.
# 2. Multiply the count by a time (µs, ns), or divide it by a rate (TB/s, GB/s, TFLOP/s).
# 3. Combine the terms by the formula, where $\text{roofline}(a, b) = (a^p + b^p)^{1/p}$ and $p$ is the
#    column's sharpness.
#
# **A value in brackets is not identified:** its standard error exceeds it, or it is a rate above the GPU's
# peak. It is no physics. Use it in the formula, within the measured range, and read nothing into it. Even the
# other rates are [coefficients of a fit](laws.ipynb), and no measurements of the hardware.
#
# The errors are those of the law alone, **in sample**. `ks.estimate` adds a correction, and
# [is scored on hidden rows](accuracy.ipynb). Never add times from different GPUs or frameworks.

# %% tags=["parameters"]
gpu = "h200_sxm"  # the GPU of the collection for the families that have no bundled table
framework = "trtllm"  # preferred; another is used for a family that it lacks
max_rows = 6000  # a larger table of the collection is cut to about this many rows, in whole curves

# %%
import warnings

import pandas as pd

import kernelscale as ks
from kernelscale.errors import choices
from kernelscale.kernels import FAMILIES, Shape
from kernelscale.kernels.moe import routing
from kernelscale.publish.law_sheet import NEGLIGIBLE, sheet_markdown, some_curves
from kernelscale.publish.phrases import listed, software
from kernelscale.publish.prose import code, count, duration, markdown_table, note, number, percent, say, text
from kernelscale.tables import BUNDLED, has_collection
from kernelscale.tables.collection import entries

warnings.simplefilter("ignore", ks.KernelscaleWarning)  # repeated shapes count once, at their median
names = {name: name for name in BUNDLED}
if has_collection():
    found = entries()
    if gpu not in (gpus := sorted({entry.gpu for entry in found})):
        raise ks.KernelscaleError(f"The collection has no GPU {gpu!r}. {choices(gpu, gpus)}")
    # The last one wins: the preferred framework, in its newest version.
    for entry in sorted(found, key=lambda entry: entry.framework == framework):
        if entry.gpu == gpu and entry.family not in BUNDLED:
            names[entry.family] = entry.name

whole = {family: ks.load(names[family]) for family in FAMILIES if family in names}
tables = {
    family: rows if family in BUNDLED else some_curves(rows, max_rows) for family, rows in whole.items()
}
laws = {family: ks.cached_fit(rows, correction=False, calibrate=False) for family, rows in tables.items()}

# %% [markdown]
# ## A worked example
#
# Take MLA's first batched GEMM in 16 bits. `explain` gives each term's count, and its time alone. The package
# rounds the corners of `max` and `min`, so near a corner your own sum will differ a little.

# %% tags=["show-input"]
law = ks.cached_fit(ks.load("mla_bmm"), correction=False, calibrate=False)
kernel = {"op_name": "mla_gen_pre", "bmm_dtype": "float16"}
steps = law.explain(**kernel, num_tokens=256, num_heads=128).set_index("term")
worked = law.estimate(**kernel, num_tokens=256, num_heads=128)

# %%
alone_us, traffic_bytes = 1000 * steps.alone_ms, steps["count"].token_traffic
p = law.summary().kernels.set_index(list(kernel)).sharpness[tuple(kernel.values())]
say(f"""
    Its `token_traffic`, the part that misses the L2 cache, is {number(traffic_bytes / 1e6)} MB, which at
    {number(traffic_bytes / alone_us.token_traffic / 1e6)} TB/s takes {number(alone_us.token_traffic)} µs.
    With the other terms and $p$ = {p:.2f}, the law gives {number(alone_us.launch)} +
    roofline({number(alone_us.first_wave)}, {number(alone_us.weight_traffic)} +
    {number(alone_us.token_traffic)} + {number(alone_us.l2_traffic)}, {number(alone_us["math"])}) =
    {duration(worked.latency_ms)}. The measurement is {duration(worked.measured_ms)}.

    The sheet has {count(sum(len(fit.kernels) for fit in laws.values()), "law")}. A dash is a term that the
    kernel lacks, or that never reaches {percent(NEGLIGIBLE)} of its time.
""")


# %%
def routing_note():
    """MoE's counts need three numbers that no short formula gives."""
    model = {"topk": 8, "num_experts": 128, "distribution": "power_law_1.01"}
    loads = {
        f"EP {ranks}": {
            f"T = {count(tokens)}": "; ".join(
                map(count, routing(Shape(num_tokens=tokens, moe_ep_size=ranks, **model)))
            )
            for tokens in (1, 16, 256, 4096)
        }
        for ranks in (1, 8)
    }
    return (
        "With even routing, A = T·k / moe_ep_size, X = min(A, E / moe_ep_size) and P = 0. This table's "
        f"routing is skewed. Here are A, X and P for k = {model['topk']}, E = {model['num_experts']} and "
        f"{code(model['distribution'])}; `model.explain` gives the counts of any shape.\n\n"
        + markdown_table(pd.DataFrame(loads).T)
    )


for family, law in laws.items():
    rows = count(len(tables[family]), "row")
    if len(tables[family]) < len(whole[family]):
        rows += f" of {count(len(whole[family]))}, as whole curves drawn with a fixed seed"
    title = law.family.title[0].upper() + law.family.title[1:]
    # A name from the collection already gives the software.
    stack = law.stack["device"] + (f", {software(law.stack)}" if family in BUNDLED else "")
    parts = [
        f"## {text(title)}",
        '<div class="law-sheet">',
        f"{code(names[family])}: {text(stack)}; {rows}.",
        sheet_markdown(law, tables[family]),
        routing_note() if family == "moe" else "",
        "</div>",
    ]
    say("\n\n".join(parts))

if missing := [code(family) for family in FAMILIES if family not in laws]:
    cause = (
        f"The collection has no such table for {code(gpu)}."
        if has_collection()
        else "They need the collection of tables. Install the `upstream` extra, and build the book again."
    )
    note(f"This sheet lacks the laws of {listed(missing)}. {cause}")
