"""``kernelscale audit``: what looks wrong in a table, with an exit status for a collector's CI."""

from enum import StrEnum
from typing import Annotated

import typer

from kernelscale.cli import common


class FailOn(StrEnum):
    """The mildest finding that fails the command."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"
    NEVER = "never"


def audit(
    tables: Annotated[
        list[str], typer.Argument(metavar="TABLE...", help="Bundled names or paths, of one family.")
    ],
    fail_on: Annotated[
        FailOn, typer.Option("--fail-on", help="Exit 1 on a finding of this severity or a graver one.")
    ] = FailOn.ERROR,
    only: common.OnlyOption = None,
    family: common.FamilyOption = None,
    form: common.FormatOption = None,
    output: common.OutputOption = None,
) -> None:
    """Flag impossible, invalid, outlying, falling, conflicting and missing measurements.

    Errors cannot be true, warnings deserve a second measurement, and notes are for information.
    Findings are grouped for reading; CSV and JSON list each one. Rows are counted from 0, after the header.

    The exit status is 0 if the table passes, 1 if it does not, and 2 if it cannot be audited.

    Example: kernelscale audit mla_decode --fail-on warning
    """
    from kernelscale.analysis.audit import examine

    inputs = common.input_paths(*tables)
    form = common.choose_format(form, output, inputs)
    result = examine(tables[0] if len(tables) == 1 else tables, family=family, **common.parse_only(only))
    text = (
        common.printable(f"{result}\n")
        if form == common.Format.TABLE
        else common.render(result.findings, form)
    )
    common.emit(text, output, inputs)
    if fail_on != FailOn.NEVER and (failures := result.count(fail_on)):
        common.tell(f"Failed. Findings of severity {fail_on} or graver: {failures:,}.")
        raise typer.Exit(1)
