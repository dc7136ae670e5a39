"""What the subcommands share: their options, ``key=value`` words, and opening an estimator."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kernelscale.cli.printing import Format
from kernelscale.errors import KernelscaleError

if TYPE_CHECKING:
    from kernelscale.estimator import Estimator

PAIR = "COLUMN=VALUE"
_FIT_ARGUMENTS = ("table", "family", "correction", "calibrate")

FormatOption = Annotated[
    Format | None, Option("--format", help="A table for people (the default), or CSV or JSON.")
]
FamilyOption = Annotated[
    str | None, Option(metavar="NAME", help="The kernel family, if it is not recognised.")
]
OnlyOption = Annotated[
    list[str] | None, Option(metavar=PAIR, help="Keep only the rows with this value. May be repeated.")
]
OutputOption = Annotated[
    Path | None, Option("--output", "-o", help="Write to this .csv, .json or .txt file in place of printing.")
]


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


@contextmanager
def telling_fits() -> Iterator[None]:
    """Say on standard error when a fit starts, since it can take a while. A cached one says nothing."""
    log = logging.getLogger("kernelscale")
    handler = logging.StreamHandler(sys.stderr)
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


def is_pipe(name: str) -> bool:
    """Whether a path is a pipe, which can be read only once."""
    with suppress(OSError):  # the reader will say what is wrong with the path
        return Path(name).is_fifo()
    return False


def _split(word: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in word.partition("="))
    if not key or not value:
        raise KernelscaleError(f"Cannot read {word!r}. Write key=value as one word, such as num_tokens=300.")
    return key, value
