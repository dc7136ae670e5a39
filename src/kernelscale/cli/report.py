"""``kernelscale report``: the whole analysis of one table, as one page."""

from pathlib import Path
from typing import Annotated

import typer

from kernelscale.cli import common
from kernelscale.errors import KernelscaleError
from kernelscale.files import check_output


def report(
    table: Annotated[str, typer.Argument(help="The path of your table, or a table's name.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A self-contained .html page, or an .ipynb notebook.")
    ],
    budget: Annotated[int, typer.Option("--budget", help="How many shapes to propose measuring next.")] = 20,
    only: common.OnlyOption = None,
    family: common.FamilyOption = None,
) -> None:
    """Write one page on a table: what was read, its audit, laws and held-out error, and what to measure next.

    Example: kernelscale report moe_perf.txt -o report.html
    """
    from kernelscale.cache import cached_fit
    from kernelscale.publish.run import require_book_extra, run_notebook

    check_output(output, inputs=common.input_paths(table))
    if output.suffix.lower() not in {".html", ".ipynb"}:
        raise KernelscaleError(f"Cannot tell what to write to {output}. End its name in .html or .ipynb.")
    if budget < 1:
        raise KernelscaleError(f"--budget {budget} is not a count. Use 1 or more.")
    if common.is_pipe(table):
        raise KernelscaleError(f"{table} is a pipe, and a report reads its table twice. Save it in a file.")
    require_book_extra("ipykernel", "jupytext", "papermill", "sphinx-mathjax-offline")
    chosen = common.parse_only(only)

    # Fitting here refuses a bad table before a notebook starts, and the notebook finds the fit in the cache.
    common.tell(f"[1/2] Reading {table} and fitting its laws")
    cached_fit(table, family=family, **chosen)
    common.tell("[2/2] Auditing, refitting without held-out rows, and planning")
    parameters = {"table": table, "family": family or "", "only": chosen, "budget": budget}
    run_notebook("report", output, parameters, progress=True)
    common.tell(f"Wrote {output}")
