# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
extras = ["book", "upstream"]  # the optional packages to list, beside those that kernelscale always needs

# %%
import hashlib
import os
import platform
import re
from importlib.metadata import PackageNotFoundError, requires, version

import jupytext
import pandas as pd

import kernelscale as ks
from kernelscale.experiments.scorecard import published
from kernelscale.files import resource
from kernelscale.publish.page import needs_collection
from kernelscale.publish.phrases import listed
from kernelscale.publish.prose import code, count, say, show_table, text
from kernelscale.saving import FORMAT_VERSION
from kernelscale.tables import BUNDLED, has_collection
from kernelscale.tables.collection import FOLDER_VARIABLE

data = resource("data")
stated_sums = dict(line.split()[::-1] for line in (data / "SHA256SUMS").read_text().splitlines())
readme = (data / "README.md").read_text(encoding="utf-8")
stated_rows = dict(re.findall(r"^\| `\w+` \| `(.+?)` \| ([\d,]+) \|", readme, re.MULTILINE))
files = pd.DataFrame(
    [
        (name, file, len(ks.load(name)), hashlib.sha256((data / file).read_bytes()).hexdigest())
        for name, file in BUNDLED.items()
    ],
    columns=["name", "file", "rows", "sha256"],
)
files["intact"] = (files.sha256 == files.file.map(stated_sums)) & (
    files.rows.map(count) == files.file.map(stated_rows)
)
dependent = [
    path.stem for path in sorted(resource("notebooks").glob("*.py")) if needs_collection(jupytext.read(path))
]
left_out = [] if has_collection() else dependent

# %%
verdict = "the data are intact" if files.intact.all() else "the data have been changed"
chapters = f"{count(len(left_out), 'chapter')} left out" if left_out else "no chapter left out"
say(f"""
    # Status: {verdict}, with {chapters}

    This page records what this copy of the book was built from: kernelscale {version("kernelscale")} on
    Python {platform.python_version()}, saving estimators in [format
    {FORMAT_VERSION}](../book/reference/saved_format.md). It holds no dates or run times, so two builds from
    the same sources and packages agree.

    ## The bundled tables

    Each file was hashed and read during the build. It is intact if its SHA-256 is the one in
    `data/SHA256SUMS` and it has the rows that `data/README.md` states.
""")
show_table(files[["name", "file", "rows", "intact"]].rename(columns=str.capitalize))
say("```text\n" + "\n".join(files.file + "\n  " + files.sha256) + "\n```")

# %%
say("## The collection")
if has_collection():
    tables = ks.catalogue()
    origin = (
        f"the folder that {code(FOLDER_VARIABLE)} names"
        if os.environ.get(FOLDER_VARIABLE)
        else "the `upstream` extra"
    )
    say(f"""
        The collection was present, from {origin}. It has {count(len(tables), "table")} of
        {count(tables.family.nunique(), "known family", "known families")}, with
        {count(tables.rows.sum(), "row")} from {count(tables.gpu.nunique(), "GPU")}. Without it, a build
        leaves out {listed([code(name) for name in dependent])}.
    """)
else:
    say(f"""
        The collection was absent, so these chapters were left out:
        {listed([code(name) for name in left_out])}. Others, such as [the sheet of laws](law_sheet.ipynb),
        show only the bundled tables. To build everything, install the `upstream` extra or set
        {code(FOLDER_VARIABLE)}, and run `make book` again.
    """)

# %%
machine = published("hardware").iloc[0]
say(f"""
    ## Stored results

    Results that take minutes, such as the comparison with AIConfigurator, are read from `benchmarks/results`.
    The build does not compute them again; `make bench` and `make sweep` do. The speeds there were measured on
    {count(machine.cores, "core")} of an {text(machine.processor)} under {text(machine.system)}, with Python
    {text(machine.python)} and AIConfigurator {text(machine["aiconfigurator-core"])}.

    ## Packages

    `constraints.txt` pins these packages, and all that they depend on.
""")


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


packages = []
for requirement in requires("kernelscale"):
    package, extra = re.match(r"[\w.-]+", requirement)[0], re.search(r"extra == .(\w+)", requirement)
    if not extra or extra[1] in extras:
        packages.append((package, installed(package), f"the {extra[1]} extra" if extra else "the package"))
show_table(pd.DataFrame(packages, columns=["Package", "Version", "Needed by"]), max_rows=len(packages))
