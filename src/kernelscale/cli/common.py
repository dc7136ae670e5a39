"""What the subcommands share: their options, ``key=value`` words, and printing or writing a result."""

import io
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelscale.errors import KernelscaleError
from kernelscale.files import PathLike, check_output, replacing, resource

if TYPE_CHECKING:
    import pandas as pd

    from kernelscale.estimator import Estimator

_RICH_ROWS = 500  # Rich measures every cell, which takes seconds for a long table
_FIT_ARGUMENTS = ("table", "family", "correction", "calibrate")


class Format(StrEnum):
    """How a result is laid out."""

    TABLE = "table"
    CSV = "csv"
    JSON = "json"


_SUFFIXES = {".csv": Format.CSV, ".json": Format.JSON, ".txt": Format.TABLE}

FormatOption = Annotated[
    Format | None, typer.Option("--format", help="A table for people (the default), or CSV or JSON.")
]
FamilyOption = Annotated[
    str | None, typer.Option("--family", metavar="NAME", help="The kernel family, if it is not recognised.")
]
OnlyOption = Annotated[
    list[str] | None,
    typer.Option(
        "--only", metavar="COLUMN=VALUE", help="Keep only the rows with this value. May be repeated."
    ),
]
LevelOption = Annotated[float, typer.Option("--level", help="The probability that an interval should hold.")]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Write to this .csv, .json or .txt file in place of printing."),
]


def printable(text: str, keep: str = "\n") -> str:
    r"""Spell out control characters, which a terminal would obey.

    >>> print(printable("a\x1b[2J"))
    a\x1b[2J
    """
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def tell(message: str) -> None:
    """Print on standard error as plain text: no markup is read, and control characters are spelt out."""
    typer.echo(printable(message), err=True)


def parse_pairs(words: Iterable[str] | None) -> dict[str, str]:
    """Read ``key=value`` words. Values stay text; the package reads the numbers among them.

    >>> parse_pairs(["num_tokens=300", "version=1.10"])
    {'num_tokens': '300', 'version': '1.10'}
    """
    pairs: dict[str, str] = {}
    for key, value in map(_split, words or []):
        if key in pairs:
            raise KernelscaleError(f"{key!r} is given twice. Keep one value.")
        pairs[key] = value
    return pairs


def parse_only(words: Iterable[str] | None) -> dict[str, Any]:
    """Read ``--only`` words as arguments for `fit`. A column that is named twice keeps both values.

    >>> parse_only(["num_heads=8", "num_heads=16"])
    {'num_heads': ['8', '16']}
    """
    only: dict[str, Any] = {}
    for column, value in map(_split, words or []):
        if column in _FIT_ARGUMENTS:
            raise KernelscaleError(f"--only cannot select by {column!r}. Name a column, such as version.")
        only.setdefault(column, []).append(value)
    return only


def input_paths(*sources: PathLike | None) -> list[PathLike]:
    """The files behind a command's inputs, bundled tables included, which an output must not replace."""
    from kernelscale.tables import BUNDLED

    return [resource("data") / BUNDLED[s] if s in BUNDLED else s for s in sources if s is not None]


def choose_format(form: Format | None, output: Path | None, inputs: Iterable[PathLike] = ()) -> Format:
    """The format asked for, or else the one that the output's suffix names.

    It also refuses an output that cannot be written, so call it before slow work.

    >>> choose_format(None, Path("out.csv")).value, choose_format(None, None).value
    ('csv', 'table')
    """
    if output is None:
        return form or Format.TABLE
    check_output(output, inputs=inputs)
    if chosen := form or _SUFFIXES.get(output.suffix.lower()):
        return chosen
    raise KernelscaleError(f"{output} names no format. End it in {', '.join(_SUFFIXES)}, or give --format.")


@contextmanager
def telling_fits() -> Iterator[None]:
    """Say on standard error when a fit starts, since it can take a while. A cached one says nothing."""
    log, handler = logging.getLogger("kernelscale.fitting"), logging.StreamHandler(sys.stderr)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def open_estimator(tables: Sequence[str], family: str | None = None, **options: Any) -> "Estimator":
    """Read a saved estimator (.json), or fit the tables through the cache with the `options` of `fit`."""
    from kernelscale.cache import cached_fit
    from kernelscale.estimator import Estimator
    from kernelscale.tables import load

    if saved := [table for table in tables if table.lower().endswith(".json")]:
        if family or options or len(tables) > 1:
            raise KernelscaleError(
                f"{saved[0]} stands for an estimator that is already fitted, so it takes no other table, "
                "--family, --only or --law-only. Give those to `kernelscale fit` with the measurements."
            )
        return Estimator.load(saved[0])
    source: Any = tables[0] if len(tables) == 1 else list(tables)
    if any(map(is_pipe, tables)):  # it can be read once, and the cache would read it twice
        source = load(source, family=family)
    with telling_fits():
        return cached_fit(source, family=family, **options)


def render(frame: "pd.DataFrame", form: Format, title: str = "") -> str:
    """A frame as text, without its index. Only a table has a `title`, and only a table rounds.

    >>> import pandas as pd
    >>> print(render(pd.DataFrame({"note": ["[red]"], "ms": [float("nan")]}), Format.JSON), end="")
    [ { "note": "[red]", "ms": null } ]
    """
    from kernelscale.tables import to_csv_text

    if form == Format.CSV:
        return to_csv_text(frame)
    if form == Format.JSON:
        return json_text(frame)
    return (f"{printable(title)}\n\n" if title else "") + _table_text(frame)


def json_text(value: object) -> str:
    """Strict JSON, in which a frame is a list of rows and what is missing or infinite is null."""
    return json.dumps(_plain(value), indent=2, allow_nan=False, default=str) + "\n"


def emit(text: str, output: Path | None = None, inputs: Iterable[PathLike] = ()) -> None:
    """Print `text`, or write it to `output` atomically and never over one of `inputs`."""
    if output is None:
        # color=True keeps Typer from editing what looks like a colour code in piped data.
        typer.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
        return
    with replacing(output, inputs=inputs) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    tell(f"Wrote {output}")


def _split(word: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in word.partition("="))
    if not key or not value:
        raise KernelscaleError(f"Cannot read {word!r}. Write key=value as one word, such as num_tokens=300.")
    return key, value


def is_pipe(name: str) -> bool:
    """Whether a path is a pipe, which can be read only once."""
    try:
        return Path(name).is_fifo()
    except OSError:  # the reader will say what is wrong with the path
        return False


def _plain(value: Any) -> Any:
    import numpy as np
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 9999.5 else f"{value:.4g}"
    return "-" if value is None else printable(str(value), keep="")


def _table_text(frame: "pd.DataFrame") -> str:
    import pandas as pd
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    names = [_cell(str(name)) for name in frame.columns]
    rows = [[_cell(value) for value in _plain(row)] for row in frame.itertuples(index=False, name=None)]
    if len(rows) > _RICH_ROWS:
        return pd.DataFrame(rows, columns=names).to_string(index=False) + "\n"
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, dtype in zip(names, frame.dtypes, strict=True):
        table.add_column(
            Text(name), justify="right" if dtype.kind in "iuf" else "left", max_width=80, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(Text, row))
    page = io.StringIO()
    # On a narrow terminal a long line is better than a number cut short.
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "".join(line.rstrip() + "\n" for line in page.getvalue().splitlines())
