# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
old = ""  # the table from before the upgrade: a name or a path; leave both empty for an example
new = ""  # the table from after it
limit = 1.05  # the largest ratio of new to old that a kernel may have

# %% [markdown]
# # Check an upgrade for regressions
#
# You have timed the same kernels before and after an upgrade. Did anything get slower? To ask that of your
# own two tables:
#
# ```console
# kernelscale run check_upgrade -p old before.csv -p new after.csv -o upgrade.html
# ```

# %%
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kernelscale import KernelscaleError, cli, load, plots
from kernelscale.kernels import recognise
from kernelscale.publish.phrases import against, times
from kernelscale.publish.prose import code, count, duration, folded, percent, say, show_figure, show_table
from kernelscale.tables import has_collection

if bool(old) != bool(new):
    raise KernelscaleError(f"Only {'old' if old else 'new'} was given. Give both old and new, or neither.")
if not old and has_collection():
    old, new = "moe", "h200_sxm/vllm/0.24.0/moe"
    say(f"""
        The example is a real upgrade of vLLM on the H200: {code(f'old = "{old}"')} is the bundled table, and
        {code(f'new = "{new}"')} comes from the collection.
    """)
elif not old:
    scratch = TemporaryDirectory()
    old, new, invented = "mla_bmm", str(Path(scratch.name, "made_up.csv")), load("mla_bmm")
    invented["latency"] *= invented.bmm_dtype.map({"float16": 0.85, "fp8": 1.2})
    invented.assign(version="made-up").to_csv(new, index=False)
    say("""
        :::{warning}
        **This upgrade is made up**, because the collection of tables is not installed. `old` is the bundled
        `mla_bmm` table, and `new` is a copy in which we made 16 bits faster and FP8 slower.
        :::
    """)

# %% [markdown]
# ## Compare
#
# `compare` pairs the shapes that both tables measured. A ratio is new over old, so above 1 is slower.

# %% tags=["show-input"]
from textwrap import fill

import kernelscale as ks

changes = ks.compare(old, new)
too_slow = changes.by_kernel[changes.by_kernel.ratio > limit]

print(changes.title)
print(fill(changes.headline))
print(f"Kernels above {limit}: {len(too_slow)} of {len(changes.by_kernel)}")

# %%
kernels, shared = changes.by_kernel, changes.shared
if len(kernels):
    keys = {kernel: f"K{position}" for position, kernel in enumerate(kernels.kernel, 1)}
    show_table(
        kernels.assign(key=keys.values(), kernel=kernels.kernel.str.replace("_", "_\N{ZERO WIDTH SPACE}"))[
            ["key", "kernel", "shapes", "ratio", "low", "high"]
        ],
        "`changes.by_kernel`: the geometric mean ratio, and its 95% interval. An arrow marks a changed name.",
    )
    worst = kernels.loc[kernels.ratio.idxmax()]
    if len(too_slow) and (kernels.ratio < 1).any():
        say(f"""
            **Judge each kernel, not the total.** Overall the new table takes {against(changes.ratio)} the
            old, but gains offset losses: {keys[worst.kernel]} takes {against(worst.ratio)} before.
        """)
    family = recognise(ks.load(old))
    swept = {family.swept_columns(row)[0] for row in shared.drop_duplicates("kernel").itertuples()}
    along = swept.pop() if len(swept) == 1 else "size"
    sizes = ks.work(shared, family.name)["size"]
    by_size = shared.assign(size=2 ** np.log2(sizes).round(), kernel=shared.kernel.map(keys))
    ax = plots.curves(by_size.sort_values("kernel"), "kernel", x="size", y="ratio")
    ax.axhline(1, color="black", linewidth=0.8)
    ax.set(xlabel=plots.axis_name(along), ylabel="New time / old time")
    plots.legend(ax, "kernel", loc="upper left", bbox_to_anchor=(1, 1))
    show_figure(
        ax,
        "Above the black line, the new table is slower. Lines are medians; bands hold the middle 80%.",
        "The ratio of new to old latency against size, with a line and a band for each kernel.",
    )
    say(f"""
        A mean can pass while your shape does not: {percent((shared.ratio > limit).mean())} of the shared
        shapes are above the limit. Look yours up in `changes.shared`.
    """)
if len(changes.regressions):
    top = changes.regressions.iloc[0]
    say(f"""
        `changes.regressions` lists the worst. The first went from {duration(top.old_ms)} to
        {duration(top.new_ms)}, or {times(top.ratio)}. Each is a single timing, so measure it again before you
        report it.
    """)
say(f"""
    Not compared are {count(len(changes.only_old), "shape")} that only the old table has, and
    {count(len(changes.only_new))} that only the new one has. Read the notes too: a change in the benchmark
    looks just like a change in the kernel.
""")
fence = "`" * (3 + str(changes).count("`"))
folded("All of `print(changes)`, with the notes", f"\n{fence}text\n{changes}\n{fence}")

# %% [markdown]
# ## Make it a gate in CI
#
# ```console
# kernelscale compare before.csv after.csv --fail-above 1.05
# ```
#
# The command exits with status 1 if any kernel's mean ratio is above the limit, with 2 if it cannot judge,
# as when the tables share no shape, and otherwise with 0. `--only COLUMN=VALUE` keeps it to what you serve.
# On the tables above, it ends like this:

# %%
try:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as messages:
        cli.main(["compare", "--fail-above", str(limit), "--", old, new])
except SystemExit as ending:
    print(*map(fill, messages.getvalue().splitlines()), f"Exit status: {ending.code}", sep="\n")

# %% [markdown]
# Set the limit above your benchmark's noise: compare two runs of the *same* version first.
# [The chapter on versions](across_versions.ipynb) shows how far real upgrades move.
