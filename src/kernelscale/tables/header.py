"""From rows of cells to named columns: find the header, then set aside what is not data."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from statistics import median

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.tables.names import Names
from kernelscale.tables.numbers import is_missing, is_number
from kernelscale.tables.sheet import Cell, Row, Sheet, quoted
from kernelscale.tables.writer import unguarded

SEARCHED_ROWS = 200

_RULE = re.compile(r"|:?-{3,}:?|={3,}|\x1a")  # an empty cell, or a line drawn under a header
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean|median):?", re.IGNORECASE)


def find_header(rows: Sequence[Row], names: Names) -> int | None:
    """The position of the first row that looks most like a header, if any row could be one.

    >>> find_header([(1, ["My sweep"]), (2, ["num_tokens", "latency"]), (3, ["1", "0.5"])], Names())
    1
    """
    merits = {position: _merit(cells, names) for position, (_, cells) in enumerate(rows)}
    for position in sorted(merits, key=merits.__getitem__, reverse=True):
        cells = rows[position][1]
        # Beside known names a few others may be numbers, such as percentiles.
        tolerated = len(cells) // 3 if merits[position][0] else 0
        if not _is_blank(cells) and sum(map(is_number, cells)) <= tolerated:
            return position
    return None


def _merit(cells: Sequence[Cell], names: Names) -> tuple[int, bool, int]:
    evidence = names.evidence(cells)
    # Where names prove little, width tells a header from a title.
    return evidence, not _is_comment(cells), 0 if evidence > 1 else sum(cell != "" for cell in cells)


def fill(sheet: Sheet, rows: Iterable[Row], names: Names) -> None:
    """Put the data rows into `sheet.frame`, indexed by line."""
    rows = (row for row in rows if not _is_blank(row[1]))
    start = list(islice(rows, SEARCHED_ROWS))
    if not start:
        raise KernelscaleError(f"{sheet.name} is empty. Check that the export or the copy finished.")
    position = find_header(start, names)
    if position is None:
        raise KernelscaleError(
            f"{sheet.name} has no header in its first {SEARCHED_ROWS} rows. Add a line of column names, "
            "such as num_tokens,num_heads,latency."
        )
    header_line, cells = start[position]
    header = [unguarded(names.spelt(cell)) for cell in cells]
    for line, above in start[:position]:
        numbers = sum(map(is_number, above))
        if not _is_comment(above) and (
            numbers > 2 or (numbers and len(above) == len(header) and "" not in above)
        ):
            raise KernelscaleError(
                f"{sheet.at([line])} looks like data, but the header is on {sheet.place} {header_line}. "
                "Give each file one header at its top, or start this line with # if it is a comment."
            )
    lines, body = _data_rows(sheet, chain(start[position + 1 :], rows), header, names)
    width = _common_width(sheet, lines, body, header)
    sheet.frame = pd.DataFrame(body, index=lines, columns=(header + [""] * width)[:width], dtype=object)
    _drop_unnamed(sheet)
    if len(header) == 1:
        sheet.separator = ""
    if len(body) > 2 and len(sheet.frame.columns):
        _check_last_row(sheet, body)


def _is_blank(cells: Sequence[Cell]) -> bool:
    return all(_RULE.fullmatch(str(cell).strip()) for cell in cells)


def _is_comment(cells: Sequence[Cell]) -> bool:
    return bool(cells) and str(cells[0]).startswith(("#", "```")) and not is_missing(cells[0])


def _data_rows(
    sheet: Sheet, rows: Iterable[Row], header: list[str], names: Names
) -> tuple[list[int], list[tuple[Cell, ...]]]:
    lines, body, commented = [], [], []
    shared: dict[Cell, Cell] = {}  # one copy of each repeated cell keeps memory low
    probe = next((i for i, name in enumerate(header) if name in names.numbers), 0)
    for line, cells in rows:
        if _is_comment(cells):
            if len(cells) >= len(header) and is_number(cells[probe or -1]):
                commented.append(line)
            continue
        # A digit where a shape belongs rules out a header, which spares nearly every row the slow test.
        if probe >= len(cells) or not str(cells[probe])[:1].isdigit():
            spelt = [unguarded(names.spelt(cell)) for cell in cells]
            if spelt == header:
                continue
            if names.evidence(cells) > 1 and not any(map(is_number, cells)):
                raise KernelscaleError(
                    f"{sheet.at([line])} starts a second table, with other columns or another order. "
                    "Keep the two in separate files, and load them as a list."
                )
        lines.append(line)
        body.append(tuple(map(shared.setdefault, cells, cells)))
    if commented:
        sheet.notes.append(f"{sheet.at(commented)}: commented out with #, and so not read.")
    return lines, body


def _common_width(sheet: Sheet, lines: list[int], body: list[tuple[Cell, ...]], header: list[str]) -> int:
    """Rows may end in more or fewer separators than the header, if all do: so columns never shift."""
    widths = Counter(map(len, body))
    named = max((i + 1 for i, name in enumerate(header) if name), default=0)
    usual = len(header) if len(header) in widths or not widths else max(widths.most_common(1)[0][0], named)
    for line, cells in zip(lines, body, strict=True):
        if len(cells) != usual:
            cause = (
                "Fields are missing, or the file was cut off. Complete the line or delete it."
                if len(cells) < usual
                else "Put quotes around any value that holds the separator, or delete the surplus."
            )
            raise KernelscaleError(
                f"{sheet.at([line])} has {len(cells)} fields where {usual} are expected. {cause}"
            )
    return usual


def _drop_unnamed(sheet: Sheet) -> None:
    """Drop empty columns without a name, and the row numbers that pandas writes in front."""
    named = [not _UNNAMED.fullmatch(name) for name in sheet.frame.columns]
    for position in (i for i, has_name in enumerate(named) if not has_name):
        for line, cell in sheet.frame.iloc[:, position].items():
            text = str(cell).strip()
            if text and not (text.isdigit() and not any(named[:position])):
                raise KernelscaleError(
                    f"{sheet.at([line])}: {quoted(cell)} is in column {position + 1}, which has no name. "
                    "Name the column or delete it. If a decimal comma has split a number, "
                    "separate the fields with semicolons."
                )
    sheet.frame = sheet.frame.loc[:, named]


def _check_last_row(sheet: Sheet, body: list[tuple[Cell, ...]]) -> None:
    place = sheet.at(sheet.frame.index[-1:].tolist())
    *others, last = body
    first = str(last[0]).strip()
    if _SUMMARY.fullmatch(first) and all(cells[0] != last[0] for cells in others):
        raise KernelscaleError(f"{place} is a {first!r} row, not a measurement. Delete it.")
    # A cut inside the last field leaves a valid row, and only the field's length gives it away.
    if sheet.open_ended:
        ends = [str(cells[-1]) for cells in others]
        if last[-1] not in ends and len(str(last[-1])) + 3 < median(map(len, ends)):
            sheet.notes.append(
                f"{place}: the file may be cut off, as it stops without a line end at the unusually short "
                f"{quoted(last[-1])}. Check that value; it was read as it stands."
            )
