"""``kernelscale estimate``: the latency of one shape, or of a file of shapes."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelscale.cli import common
from kernelscale.errors import KernelscaleError

if TYPE_CHECKING:
    import pandas as pd

    from kernelscale.estimator import Estimator


def estimate(
    table: Annotated[
        str, typer.Argument(help="A bundled name such as moe, a table's path, or a saved estimator (.json).")
    ],
    pairs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The shape; with --shapes, what every row shares."),
    ] = None,
    shapes: Annotated[
        Path | None, typer.Option("--shapes", help="A CSV, xlsx or Parquet file with one shape in each row.")
    ] = None,
    form: common.FormatOption = None,
    level: common.LevelOption = 0.9,
    family: common.FamilyOption = None,
    only: common.OnlyOption = None,
    output: common.OutputOption = None,
) -> None:
    """Estimate latency, with an interval.

    Times are milliseconds for one call, of one layer, on one GPU. A table is fitted once, then cached.

    Example: kernelscale estimate mla_bmm op_name=mla_gen_pre bmm_dtype=bf16 num_heads=16 num_tokens=300
    """
    from kernelscale.checks import check_level

    check_level(level)
    shape, inputs = common.parse_pairs(pairs), common.input_paths(table, shapes)
    for name in shape.keys() & {"level", "family", "self"}:
        way_out = "Leave it out" if name == "self" else f"Write --{name} {shape[name]}"
        raise KernelscaleError(f"{name!r} is not a column of a shape. {way_out}.")
    form = common.choose_format(form, output, inputs)
    rows = _read_rows(shapes, shape) if shapes else None
    model = common.open_estimator([table], family, **common.parse_only(only))
    asked, found = _answer(model, shape, rows, level)
    title = ""
    if form == common.Format.TABLE:  # what every row shares is said once, which keeps the table narrow
        shared = [column for column in asked if asked[column].nunique(dropna=False) == 1]
        said = " ".join(f"{column}={asked[column].iloc[0]}" for column in shared if column not in model.stack)
        about = ", ".join([model.family.title, *model.stack.values()])
        title, asked = f"{about}; {100 * level:g}% interval\n{said}".strip(), asked.drop(columns=shared)
    common.emit(common.render(asked.join(found), form, title), output, inputs)


def _read_rows(path: Path, shape: dict[str, str]) -> "pd.DataFrame":
    from kernelscale.estimator import Estimate
    from kernelscale.tables import read_shapes

    # An earlier result can be asked again; its old answers are dropped.
    rows = read_shapes(path).drop(columns=[field.name for field in fields(Estimate)], errors="ignore")
    if twice := [column for column in shape if column in rows]:
        raise KernelscaleError(f"{twice[0]!r} is both a column of {path} and on the command line. Keep one.")
    return rows.set_axis(range(1, len(rows) + 1))  # messages count rows as people do


def _answer(
    model: "Estimator", shape: dict[str, str], rows: "pd.DataFrame | None", level: float
) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """The shapes as they were asked, with numbers as numbers, and their estimates."""
    import pandas as pd

    from kernelscale.checks import as_number

    family = model.family
    numbers = {
        column: as_number(column, value)
        for column, value in shape.items()
        if column in family.number_columns or (column in family.derived and value.isdecimal())
    }
    typed = shape | {column: int(value) if value.is_integer() else value for column, value in numbers.items()}
    if rows is None:
        found = pd.DataFrame([asdict(model.estimate(level=level, **shape))])
        return pd.DataFrame([typed]), found.astype({"measured_ms": float})
    rows = rows.assign(**typed)
    return rows, model.predict(rows, level=level)
