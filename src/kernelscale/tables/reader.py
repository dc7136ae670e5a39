"""Join the steps of reading: bytes, text, cells, header, typed columns."""

import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from kernelscale.errors import KernelscaleError, KernelscaleWarning
from kernelscale.files import PathLike
from kernelscale.kernels import Family, find_family, recognise
from kernelscale.tables.binary import parquet_frame, workbook_rows
from kernelscale.tables.collection import find_entry, is_name
from kernelscale.tables.columns import name_columns, type_columns
from kernelscale.tables.header import fill
from kernelscale.tables.names import LATENCY_EXPONENTS, Names
from kernelscale.tables.sheet import Sheet, quoted
from kernelscale.tables.sources import Source, parts, stored_bytes, unpacked
from kernelscale.tables.text import text_rows


class Table(NamedTuple):
    """A table of measurements, its kernel family, and what a user should be told about its rows."""

    frame: pd.DataFrame
    family: Family
    notes: tuple[str, ...]


def load(
    source: Source, *, family: str | Family | None = None, folder: PathLike | None = None
) -> pd.DataFrame:
    """Read a table of measurements, with upstream's column names and `latency` in milliseconds.

    Rows whose latency is zero, negative, infinite or empty are kept, and named in one warning.

    Args:
        source: A bundled name, a name in the `catalogue` such as "h200_sxm/vllm/0.24.0/gemm", the path of a
            CSV, xlsx or Parquet file (gzipped or not), a DataFrame, or a list of these.
            A single DataFrame keeps its index, and is never changed.
        family: The kernel family, where the columns do not settle it. It is kept in `attrs["family"]`.
        folder: The collection in which names are looked up, if not the installed one.

    >>> load("mla_bmm").shape
    (848, 9)
    >>> load(pd.DataFrame({"Num Tokens": [8.0], "num_heads": [16], "Latency (us)": [5]}))
       num_tokens  num_heads  latency
    0           8         16    0.005
    """
    table = read_table(source, family=family, folder=folder)
    _warn(table.notes)
    return table.frame


def read_table(
    source: Source, *, family: str | Family | None = None, folder: PathLike | None = None
) -> Table:
    """Read a table as `load` does, but return its family and its notes too, and never warn.

    >>> table = read_table("mla_bmm")
    >>> table.frame.shape, table.family.name, table.notes
    ((848, 9), 'mla_bmm', ())
    """
    named = None if family is None else find_family(family)
    names = Names(named)
    sheets = [_open_named(str(p), names, folder) if is_name(p) else _open(p, names) for p in parts(source)]
    recorded = named or next((s.frame.attrs["family"] for s in sheets if s.frame.attrs.get("family")), None)
    families = [
        _type_table(sheet, names, named or sheet.frame.attrs.get("family") or recorded) for sheet in sheets
    ]
    for sheet, other in zip(sheets, families, strict=True):
        if other.name != families[0].name:
            raise KernelscaleError(
                f"{sheets[0].name} holds {families[0].name} kernels, but {sheet.name} holds {other.name}. "
                "Load each family on its own."
            )
    frame = _join(sheets, names, families[:1])
    if recorded:
        frame.attrs["family"] = families[0].name
    return Table(frame, families[0], _notes(sheets))


def read_shapes(source: Source) -> pd.DataFrame:
    """Read a list of shapes as `load` reads a table, but with any columns and no family.

    >>> read_shapes(pd.DataFrame({"Num Tokens": ["300"]})).to_dict("list")
    {'num_tokens': [300]}
    """
    names = Names()
    sheets = [_open(part, names) for part in parts(source)]
    for sheet in sheets:
        type_columns(sheet, names, _least_values(names.families), latency=False)
    frame = _join(sheets, names, names.families)
    _warn(_notes(sheets))
    return frame


def _open_named(name: str, names: Names, folder: PathLike | None) -> Sheet:
    """A name picks one GPU and version, but a few of upstream's files also hold rows from another."""
    entry = find_entry(name, folder)
    sheet = _open(entry.path, names)
    sheet.name = entry.name
    for column in ("device", "version"):
        if column in sheet.frame and (values := sheet.frame[column]).nunique() > 1:
            kept = entry.version if (values == entry.version).any() else values.mode()[0]
            sheet.notes.append(
                f"{entry.name}: {(values != kept).sum():,} rows with another {column} than {kept!r} "
                "were left out. To get them too, load the file by its path."
            )
            sheet.frame = sheet.frame[values == kept]
    return sheet


def _open(part: PathLike | pd.DataFrame, names: Names) -> Sheet:
    if isinstance(part, pd.DataFrame):
        sheet = Sheet("The DataFrame", "index label", part.copy(), saved=False)
    else:
        sheet = Sheet(os.fspath(part))
        data = unpacked(stored_bytes(part), sheet.name)
        if data.startswith(b"PAR1"):
            sheet = Sheet(sheet.name, "row", parquet_frame(data, sheet.name), saved=False)
        elif data.startswith(b"PK\x03\x04"):
            sheet.place = "row"
            fill(sheet, workbook_rows(data, sheet, names), names)
        else:
            fill(sheet, text_rows(data, sheet, names), names)
        if len(sheet.frame) == 0:
            raise KernelscaleError(f"{sheet.name} has a header but no rows. Check that the export finished.")
        if sheet.frame.columns.empty:
            raise KernelscaleError(f"{sheet.name} has no named columns. Add a line of column names.")
    name_columns(sheet, names)
    return sheet


def _least_values(families: Iterable[Family]) -> dict[str, int]:
    least: dict[str, int] = {}
    for family in families:
        for name in family.number_columns:
            least[name] = min(least.get(name, 1), int(name not in family.may_be_zero))
    return least


def _type_table(sheet: Sheet, names: Names, named: str | Family | None) -> Family:
    """Type the columns of a table of measurements, and return its family."""
    columns = set(sheet.frame.columns)
    if len(sheet.frame) == 0:
        raise KernelscaleError(f"{sheet.name} has no rows. Check the filter that made it.")
    # A family is recognised from typed columns, so they are typed for every family that it could be.
    possible = [find_family(named)] if named else [f for f in names.families if columns >= set(f.dimensions)]
    type_columns(sheet, names, _least_values(possible), latency=bool(possible))
    try:
        family = recognise(sheet.frame, named)
    except KernelscaleError as error:
        raise KernelscaleError(f"{sheet.name}: {error}") from None
    if missing := [name for name in family.dimensions if name not in columns]:
        raise KernelscaleError(
            f"{sheet.name} lacks {', '.join(missing)}, which a {family.name} table needs. "
            "Add what is missing, or name another family."
        )
    if "latency" not in sheet.frame:
        raise KernelscaleError(
            f"{sheet.name} has no latency column among {', '.join(map(quoted, sheet.frame.columns))}. "
            f"Name it one of {', '.join(LATENCY_EXPONENTS)}; plain latency is in milliseconds."
        )
    for name in (name for name in family.text_columns if name in columns):
        empty = (sheet.frame[name] == "").to_numpy()
        if empty.all():
            sheet.frame = sheet.frame.drop(columns=name)
            sheet.notes.append(f"{sheet.name}: the column {name} is empty, and was left out.")
        else:
            sheet.refuse(name, empty, "so the row's kernel is unknown. Fill it in, or delete the row.")
    return family


def _join(sheets: list[Sheet], names: Names, families: list[Family]) -> pd.DataFrame:
    if len(sheets) == 1:
        (sheet,) = sheets
        return sheet.frame if sheet.place == "index label" else sheet.frame.reset_index(drop=True)
    columns = list(dict.fromkeys(name for sheet in sheets for name in sheet.frame.columns))
    defaults = {name: value for family in families for name, value in family.settings.items()}
    needed = {name for family in families for name in (*family.text_columns, *family.dimensions)}
    for sheet in sheets:
        for name in (name for name in columns if name not in sheet.frame):
            if name in needed:
                raise KernelscaleError(
                    f"{sheet.name} lacks the column {name}, which another of the tables has. Add it, "
                    "or load the tables one by one."
                )
            if name in defaults or name in names.texts:
                sheet.frame[name] = defaults.get(name, "")
    return pd.concat([sheet.frame for sheet in sheets], ignore_index=True)[columns]


def _notes(sheets: list[Sheet]) -> tuple[str, ...]:
    return tuple(note for sheet in sheets for note in sheet.notes)


def _warn(notes: tuple[str, ...]) -> None:
    if notes:
        warnings.warn("\n".join(notes), KernelscaleWarning, stacklevel=3)
