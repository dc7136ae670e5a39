"""``kernelscale compare``: what changed between two tables."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from kernelscale.cli import common
from kernelscale.errors import KernelscaleError

if TYPE_CHECKING:
    import pandas as pd

    from kernelscale.analysis.compare import Comparison

_PAIR = "COLUMN=VALUE"


def compare(
    old: Annotated[str, typer.Argument(help="The earlier table: a name or a path.")],
    new: Annotated[str, typer.Argument(help="The later table, of the same family.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            "--fail-above",
            metavar="RATIO",
            help="Exit with status 1 if any kernel's mean new/old is above this, such as 1.05.",
        ),
    ] = None,
    only: common.OnlyOption = None,
    only_old: Annotated[
        list[str] | None, typer.Option("--only-old", metavar=_PAIR, help="As --only, for OLD alone.")
    ] = None,
    only_new: Annotated[
        list[str] | None, typer.Option("--only-new", metavar=_PAIR, help="As --only, for NEW alone.")
    ] = None,
    family: common.FamilyOption = None,
    form: common.FormatOption = None,
    output: common.OutputOption = None,
) -> None:
    """Compare two tables on the shapes that both measured.

    CSV holds a row for each shared shape. JSON holds every table of the comparison, and its notes.

    Example: kernelscale compare before.csv after.csv --fail-above 1.05
    """
    if fail_above is not None and not (math.isfinite(fail_above) and fail_above > 0):
        raise KernelscaleError(f"--fail-above {fail_above} is not a ratio. For 5% slower, give 1.05.")
    inputs = common.input_paths(old, new)
    form = common.choose_format(form, output, inputs)
    from kernelscale.analysis.compare import compare as compare_tables

    tables = _open(old, family, only_old), _open(new, family, only_new)
    found = compare_tables(*tables, family=family, **common.parse_only(only))
    if form == common.Format.JSON:
        text = common.json_text({"headline": found.headline, "is_copy": found.is_copy, **vars(found)})
    elif form == common.Format.CSV:
        text = common.render(found.shared, form)
        common.tell("\n".join([found.headline, *found.notes]))
    else:
        text = f"{found}\n"
    common.emit(text, output, inputs)
    if fail_above is not None:
        _judge(found, fail_above)


def _open(table: str, family: str | None, only: list[str] | None) -> "pd.DataFrame":
    from kernelscale.labels import select
    from kernelscale.tables import load

    return select(load(table, family=family), common.parse_only(only))


def _judge(found: "Comparison", limit: float) -> None:
    if found.shared.empty:
        raise KernelscaleError("--fail-above has nothing to judge. Give tables that share a shape.")
    slower = found.by_kernel[found.by_kernel.ratio > limit]
    for kernel, ratio in zip(slower.kernel, slower.ratio, strict=True):
        common.tell(f"Above {limit:g}: {kernel} takes {ratio:.3f} times as long.")
    if len(slower):
        raise typer.Exit(1)
