# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
table = "mla_decode"  # the path of your table, or a bundled name
family = ""  # the kernel family, if it is not recognised
earlier = ""  # an earlier table of the same family, to compare with
budget = 5  # how many more shapes you have time to measure

# %% [markdown]
# # Analyse your own measurements
#
# You have timed a kernel on your own GPU. Can you trust the numbers, and what can you estimate from them?
# One command answers on one page, like [this example](report.ipynb):
#
# ```console
# kernelscale report my_table.csv -o report.html
# ```
#
# This recipe takes the same steps in Python, so that you can keep the results. To run it on your file:
#
# ```console
# kernelscale run your_measurements -p table my_table.csv -o mine.ipynb
# ```
#
# ## 1. Read the table
#
# A table has a row for each timed call, in CSV, xlsx or Parquet. It needs the columns of its family's shape,
# and `latency` in milliseconds, or `latency_us` or `latency_s`. Add a `device` column, and rows are also
# checked against that GPU's peaks. [The reference](../book/reference/tables.md) has the details.

# %% tags=["show-input"]
import kernelscale as ks

rows = ks.load(table, family=family or None)
fastest_ms, slowest_ms = rows.latency.min(), rows.latency.max()
print(f"{len(rows):,} rows, from {fastest_ms:.3g} to {slowest_ms:.3g} ms")

# %%
import pandas as pd

from kernelscale.kernels import FAMILIES, recognise
from kernelscale.publish.phrases import listed
from kernelscale.publish.prose import code, count, folded, markdown_table, say, show_table

kind = recognise(rows)
say(f"""
    Check that range first: a wrong unit shows there. This table was read as {code(kind.name)}, whose
    shape is {listed(map(code, kind.dimensions))}. If yours is not recognised, name its `family`.
""")
needs = [(one.name, ", ".join(one.dimensions), ", ".join(one.text_columns)) for one in FAMILIES.values()]
folded(
    "The columns of each family", markdown_table(pd.DataFrame(needs, columns=["Family", "Shape", "Labels"]))
)

# %% [markdown]
# ## 2. Audit it
#
# [The audit](audit.ipynb) flags rows, and deletes none. Measure a flagged row again if you can. If you
# cannot, leaving it out is your decision; here we leave out only what cannot be true, and lone outliers.

# %% tags=["show-input"]
findings = ks.audit(rows)
doubtful = findings[findings.check.isin(["invalid", "impossible", "outlier"])]
kept = rows.drop(index=doubtful.row.unique())

print(f"Findings: {len(findings)}. Rows left out: {len(rows) - len(kept)}.")

# %%
if len(doubtful):
    show_table(doubtful[["row", "check", "detail"]], max_rows=3)

# %%
from kernelscale.analysis.curves import size_column

slowest = kept.nlargest(1, "latency")
size = size_column(slowest if len(kind.swept_columns(slowest.iloc[0])) == 1 else kept)
shape = slowest.filter([*kind.text_columns, *kind.number_columns]).to_dict("records")[0]
shape[size] *= 3
say(f"""
    ## 3. Fit, and estimate

    A shape uses the table's column names. We take the slowest row, and triple its {code(size)}:

    {code(f"shape = {shape}")}
""")

# %% tags=["show-input"]
model = ks.fit(kept)
print(model.estimate(**shape))

# %% [markdown]
# The brackets hold the 90% interval, and the word after them says how the shape relates to what was measured.
# `model.summary()` gives the law, and `model.save("mine.json")` keeps the fit for `kernelscale estimate`.
#
# ## 4. Find out how far to trust it
#
# Hide every third size, fit the rest, and predict what was hidden. This uses all the rows, flagged or not,
# since dropping the hard ones would flatter the score.

# %% tags=["show-input"]
try:
    errors = ks.held_out(rows, "gaps").error.abs()
    print(f"Median error {errors.median():.1%}, worst {errors.max():.0%}")
except ks.KernelscaleError as refusal:
    print(f"Too few rows are left for this test. {refusal}")

# %%
say(f"""
    Use `"beyond"` in place of `"gaps"` to test larger sizes, and `"unseen"` to test other architectures.
    [The accuracy chapter](accuracy.ipynb) explains each.

    ## 5. Choose what to measure next

    `candidates` proposes sizes that the table's curves lack, and [`plan`](plan.ipynb) picks the
    {count(budget)} that should cut the error most. Your own list of shapes works as well.
""")

# %% tags=["show-input"]
from kernelscale.analysis.plan.candidates import candidates
from kernelscale.tables import to_csv_text

wanted = ks.plan(candidates(rows), budget, measured=kept)
print(to_csv_text(wanted))

# %% [markdown]
# ## 6. Compare after a change
#
# After an upgrade, or on another GPU, `compare` pairs the shapes that both tables have. A ratio is new over
# old, so above 1 is slower.

# %%
backends = sorted(rows.kernel_source.unique()) if "kernel_source" in rows else []
if earlier:
    old, new = ks.load(earlier, family=kind), rows
elif len(backends) > 1:
    old, new = (rows[rows.kernel_source == backend] for backend in backends[:2])
    say(
        f"No `earlier` table was given, so {code(backends[0])} plays the old and {code(backends[1])} the new."
    )
else:
    old = new = rows
    say("No `earlier` table was given, so this compares the table with itself.")

# %% tags=["show-input"]
changes = ks.compare(old, new)
print(changes)

# %% [markdown]
# Each part is also a DataFrame, such as `changes.shared` and `changes.regressions`. In a collector's CI,
# these two commands exit with status 1 on a row that cannot be true, or on a kernel that got over 5% slower:
#
# ```console
# kernelscale audit new.csv
# kernelscale compare old.csv new.csv --fail-above 1.05
# ```
