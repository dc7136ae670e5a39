# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sweep many shapes
#
# How does the time grow with the size, and what is the largest size that fits a budget? `predict` takes a
# DataFrame with one shape in each row. The defaults sweep prefill attention for Qwen3-32B over four GPUs,
# from a short prompt to one far longer than any that was measured.

# %% tags=["parameters", "show-input"]
table = "prefill_attention"  # a bundled name, or the path of your own table
fixed = {  # what every shape shares
    "num_heads": 16,
    "num_key_value_heads": 2,
    "attn_dtype": "bf16",
    "kv_cache_dtype": "bf16",
}
along = "isl"  # the size to sweep
largest = 131072  # where the sweep ends
by = "batch_size"  # a second column, with a curve for each of its values
values = [1, 4, 16]
budget_ms = 10.0  # the most that one call may take

# %% tags=["show-input"]
import numpy as np
import pandas as pd

import kernelscale as ks

sizes = np.unique(np.geomspace(1, largest, 137).round().astype(int))
grid = pd.MultiIndex.from_product([values, sizes], names=[by, along])
shapes = grid.to_frame(index=False).assign(**fixed)

model = ks.cached_fit(table)
found = shapes.join(model.predict(shapes, warn=False))
print(found.basis.value_counts().to_string())

# %% [markdown]
# The result keeps the index of `shapes`, and has a column for each field of [an estimate](one_shape.ipynb).
# Without `warn=False`, shapes outside the measurements cause one warning. The `basis` column says which.
#
# ## Draw it

# %% tags=["show-input"]
from kernelscale import plots


def draw(found):
    ax = plots.figure()
    for value, colour in plots.palette(found[by]).items():
        curve = found[found[by] == value]
        x, name = curve[along], plots.plain(value)
        inside = curve.basis.isin(["measured", "interpolated"])
        ax.plot(x, curve.latency_ms.where(inside), c=colour, label=name)
        ax.plot(x, curve.latency_ms, ":", c=colour)
        ax.fill_between(x, curve.low_ms, curve.high_ms, fc=colour, alpha=0.2)
    ax.axhline(budget_ms, c="black", lw=0.8)
    ax.set(xlabel=plots.axis_name(along), ylabel="Estimated latency")
    return plots.legend(plots.log_axes(ax), by)


# %%
from kernelscale.publish.prose import count, duration, percent, say, show_figure, show_table

show_figure(
    draw(found),
    "Estimates with their 90% intervals. A line is solid among the measurements, and dotted outside them. "
    f"The black line is the budget of {duration(budget_ms)}.",
    f"Estimated latency against {along} on log axes, with a line and a band for each {by}.",
)
reach = (found.high_ms / found.latency_ms - 1).groupby(found.basis).median()
if {"interpolated", "extrapolated"} <= set(reach.index):
    say(f"""
        Notice the bands. The median interval reaches {percent(reach["interpolated"])} above an interpolated
        estimate, and {percent(reach["extrapolated"])} above an extrapolated one. That includes any sizes
        below the smallest measured, so read the band at your own size.
    """)

# %% [markdown]
# ## Find the largest size within the budget
#
# Test `high_ms`, not the estimate: about half of all shapes take longer than their estimate.

# %% tags=["show-input"]
within = found[found.high_ms <= budget_ms]
best = within.loc[within.groupby(by)[along].idxmax()]

# %%
if len(best):
    show_table(
        best[[by, along, "latency_ms", "high_ms", "basis", "bound"]],
        f"The largest of the {count(len(sizes))} sizes swept whose interval ends within "
        f"{duration(budget_ms)}.",
        formats={"latency_ms": duration, "high_ms": duration},
    )
else:
    say(f"No shape of this sweep fits within {duration(budget_ms)}.")

# %% [markdown]
# ## On the command line
#
# Put the columns that vary in a CSV, xlsx or Parquet file, and the rest after the table's name:
#
# ```console
# kernelscale estimate prefill_attention num_heads=16 num_key_value_heads=2 \
#     attn_dtype=bf16 kv_cache_dtype=bf16 --shapes shapes.csv -o found.csv
# ```
