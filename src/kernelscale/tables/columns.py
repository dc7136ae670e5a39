"""From named columns to typed ones: text, whole numbers, and latency in milliseconds."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelscale.errors import KernelscaleError
from kernelscale.tables.names import LATENCY_EXPONENTS, Names
from kernelscale.tables.numbers import decimal_marks, doubtful_mark, to_number
from kernelscale.tables.sheet import Sheet, quoted
from kernelscale.tables.writer import unguarded

Floats = NDArray[np.float64]
_LARGEST_SHAPE = 2**53 - 1  # past this, a float no longer holds every whole number


def name_columns(sheet: Sheet, names: Names) -> None:
    """Spell known columns as upstream does, and refuse a name that occurs twice."""
    spelt = [names.spelt(name) if isinstance(name, str) and not sheet.saved else name for name in sheet.frame]
    for name, count in Counter(spelt).items():
        if count > 1:
            raise KernelscaleError(
                f"{sheet.name} has {count} columns named {quoted(name)}. Keep one of them."
            )
    sheet.frame.columns = pd.Index(spelt, tupleize_cols=False)


def type_columns(sheet: Sheet, names: Names, least: Mapping[str, int], *, latency: bool) -> None:
    """Give every column its type. `least` holds the smallest valid value of each shape column."""
    frame = sheet.frame
    latencies = [name for name in LATENCY_EXPONENTS if latency and name in frame]
    numeric = [name for name in frame.columns if name in least or name in LATENCY_EXPONENTS]
    marks = decimal_marks(
        cell for name in numeric if not _is_numeric(frame[name]) for cell in set(_cells(frame[name]))
    )
    for name in frame.columns:
        if name in least:
            _type_shape(sheet, name, least[name], marks)
        elif name in names.texts:
            _type_text(sheet, name)
        elif sheet.saved and name not in latencies:
            frame[name] = _inferred(sheet, name, marks)
        if name in names.shapes and frame[name].dtype.kind == "f":
            _prefer_whole(frame, name)
    if latencies:
        _type_latency(sheet, latencies, marks)


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _cells(column: pd.Series) -> list[Any]:
    cells: list[Any] = column.astype(object).where(column.notna(), "").tolist()
    # As dictionary keys, True would pass for 1 and a list would fail.
    plain = {str, int, float}
    return cells if set(map(type, cells)) <= plain else [c if type(c) in plain else str(c) for c in cells]


def _each(cells: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Convert each distinct cell once: most columns hold only a few."""
    converted = {cell: convert(cell) for cell in set(cells)}
    return list(map(converted.__getitem__, cells))


def _numbers(sheet: Sheet, name: str, marks: set[str]) -> Floats:
    column = sheet.frame[name]
    if _is_numeric(column):
        return column.to_numpy(dtype=float, na_value=np.nan)
    cells = _cells(column)
    mark = "," if marks == {","} else "."
    values = _each(cells, lambda cell: to_number(cell, mark))
    if None in values:
        cause = "which is not a number. Write the number alone, or delete the row if it is not data."
        sheet.refuse(name, [value is None for value in values], cause)
    if doubtful := {cell for cell in set(cells) if doubtful_mark(cell)}:
        _settle_doubt(sheet, name, cells, doubtful, marks)
    return np.array(values, dtype=float)


def _settle_doubt(sheet: Sheet, name: str, cells: list[Any], doubtful: set[str], marks: set[str]) -> None:
    """Accept, report or refuse cells such as 1.234, by what the file's other numbers show."""
    if len(marks) == 1:
        # Between whole numbers a separator is no surprise, but in a latency it may be a slip of the hand.
        reported = {
            cell for cell in doubtful if doubtful_mark(cell) not in marks and name in LATENCY_EXPONENTS
        }
        reading = "a thousands separator, as the file's other numbers imply"
    else:
        only_points = not marks and "," not in map(doubtful_mark, doubtful)
        if not only_points or sheet.separator == ";":
            sheet.refuse(
                name,
                [cell in doubtful for cell in cells],
                "and the file does not show whether that mark is a decimal mark or a thousands separator. "
                "Write such numbers as 1234 or as 1.2340.",
            )
        # Where the comma is the decimal mark, it does not separate fields.
        reported = set() if sheet.separator == "," else doubtful
        reading = "a decimal point. If it separates thousands, remove it"
    if reported:
        mask = [cell in reported for cell in cells]
        sheet.notes.append(
            f"{sheet.where(mask)}: the mark in {name} {cells[mask.index(True)]!r} was read as {reading}."
        )


def _type_shape(sheet: Sheet, name: str, least: int, marks: set[str]) -> None:
    values = _numbers(sheet, name, marks)
    sheet.refuse(
        name, values > _LARGEST_SHAPE, "which is too large for a shape. Correct it or delete the row."
    )
    valid = (values >= least) & (values == np.floor(values))
    sheet.refuse(name, ~valid, f"but must be a whole number, {least} or more. Correct it or delete the row.")
    if sheet.frame[name].dtype != np.int64:
        sheet.frame[name] = values.astype(np.int64)


def _prefer_whole(frame: pd.DataFrame, name: str) -> None:
    """A shape column that the kernel never sees is not checked, but 12.0 in it still means 12."""
    values = frame[name].to_numpy(dtype=float, na_value=np.nan)
    if ((values == np.floor(values)) & (np.abs(values) <= _LARGEST_SHAPE)).all():
        frame[name] = values.astype(np.int64)


def _text(cell: object) -> str:
    text = str(cell)
    return unicodedata.normalize("NFC", text.strip("\0").strip())


def _saved_text(cell: object) -> str:
    text = unguarded(str(cell))
    return _text(text) if text == str(cell) else text


def _type_text(sheet: Sheet, name: str) -> None:
    column = sheet.frame[name]
    if not sheet.saved and column.dtype == pd.Series([""]).dtype:
        try:
            if all(isinstance(cell, str) and cell == _text(cell) for cell in column.unique()):
                return  # the usual case, a frame that was loaded before
        except TypeError:  # a cell holds a list
            pass
    texts = _each(_cells(column), _saved_text if sheet.saved else _text)
    if sheet.saved:
        _report_near_twins(sheet, name, texts)
    sheet.frame[name] = pd.Series(texts, dtype=str).array


def _report_near_twins(sheet: Sheet, name: str, texts: list[str]) -> None:
    usual: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        twin = usual.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if twin != text:
            sheet.notes.append(
                f"{sheet.where([t == text for t in texts])}: {name} is {quoted(text)}, but {quoted(twin)} "
                "elsewhere. They count as different; spell them alike if they are the same."
            )
            return


def _inferred(sheet: Sheet, name: str, marks: set[str]) -> Any:
    """An extra column as numbers where that is beyond doubt, and otherwise as the text that it is."""
    cells = _cells(sheet.frame[name])
    distinct = set(cells)
    if distinct and distinct <= {"True", "False"}:
        return np.array([cell == "True" for cell in cells])
    if distinct and all(re.fullmatch(r"[+-]?[0-9]{1,18}", str(cell).strip()) for cell in distinct):
        return np.array(_each(cells, int), dtype=np.int64)
    if all(to_number(cell) is not None for cell in distinct):
        marks = decimal_marks(distinct) or marks or ({"."} if sheet.separator == "," else set())
        if len(marks) == 1 or not any(map(doubtful_mark, distinct)):
            return np.array(_each(cells, lambda cell: to_number(cell, max(marks, default="."))), dtype=float)
    return pd.Series(_each(cells, lambda cell: _saved_text(cell) or None)).array


def _type_latency(sheet: Sheet, columns: list[str], marks: set[str]) -> None:
    first, *others = columns
    latency_ms = _milliseconds(sheet, first, marks)
    for other in others:
        agrees = np.isclose(_milliseconds(sheet, other, marks), latency_ms, rtol=0.01, atol=0, equal_nan=True)
        sheet.refuse(other, ~agrees, f"which disagrees with {first}. Keep only the column that was measured.")
    sheet.frame[first] = latency_ms
    if columns != ["latency"]:
        sheet.frame = sheet.frame.drop(columns=others).rename(columns={first: "latency"})
    unusable = ~(np.isfinite(latency_ms) & (latency_ms > 0))
    if unusable.any():
        sheet.notes.append(
            f"{sheet.where(unusable)}: the latency is zero, negative, infinite or empty. "
            "Such rows stay in the table, and fits leave them out."
        )


def _milliseconds(sheet: Sheet, name: str, marks: set[str]) -> Floats:
    exponent = LATENCY_EXPONENTS[name]
    values = _numbers(sheet, name, marks)
    with np.errstate(over="ignore"):  # infinity is reported like any other
        return values * 10.0**exponent if exponent >= 0 else values / 10.0**-exponent
