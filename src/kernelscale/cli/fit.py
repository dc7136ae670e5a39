"""``kernelscale fit``: a table's scaling laws, and an estimator to keep."""

from pathlib import Path
from typing import Annotated

import typer

from kernelscale.cli import common
from kernelscale.errors import KernelscaleError
from kernelscale.files import check_output


def fit(
    tables: Annotated[
        list[str],
        typer.Argument(
            metavar="TABLE...",
            help="Bundled names or paths, of one family and stack; or one saved estimator.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also save the estimator in this .json file.")
    ] = None,
    law_only: Annotated[
        bool, typer.Option("--law-only", help="Estimate by the readable law alone, without its correction.")
    ] = False,
    only: common.OnlyOption = None,
    family: common.FamilyOption = None,
    form: common.FormatOption = None,
) -> None:
    """Fit a table and print its scaling laws.

    CSV holds the coefficients. JSON also holds the formulas, the measured ranges and the notes.

    Example: kernelscale fit mla_bmm --only bmm_dtype=fp8 -o bmm.json
    """
    options = common.parse_only(only) | ({"correction": False} if law_only else {})
    if output:
        check_output(output, inputs=common.input_paths(*tables))
        if output.suffix.lower() != ".json":
            raise KernelscaleError(
                f"-o saves the estimator, so {output} must end in .json. "
                "For the coefficients, use --format csv and redirect what is printed."
            )
    model = common.open_estimator(tables, family, **options)
    if output:  # before printing, so that a closed pipe does not cost the file
        model.save(output)
        common.tell(f"Wrote {output}")
    summary = model.summary()
    if form == common.Format.JSON:
        common.emit(common.json_text(vars(summary)))
    elif form == common.Format.CSV:
        common.emit(common.render(summary.coefficients, form))
    else:
        common.emit(common.printable(f"{summary}\n"))
