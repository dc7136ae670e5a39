"""From the bytes of a text file to rows of cells: find the encoding, then the separator."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from kernelscale.errors import KernelscaleError
from kernelscale.tables.header import SEARCHED_ROWS, find_header
from kernelscale.tables.names import Names
from kernelscale.tables.sheet import Row, Sheet
from kernelscale.tables.sources import MAX_COLUMNS, check_size

_SEPARATORS = ",;\t| "
_MAX_LINE_CHARACTERS = 200_000
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the table itself. "
    "Run `git lfs install` and `git lfs pull` in its repository to get the file.",
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook. Save it as plain xlsx or as CSV.",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|\x1f\x8b|(?s:.{257})ustar": "an archive. Unpack it first.",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML, not a table. Download the raw file.",
    rb'\s*(\[\s*)?\{\s*"': "JSON. Read it with pandas and pass the DataFrame, or save it as CSV.",
}


def text_rows(data: bytes, sheet: Sheet, names: Names) -> Iterator[Row]:
    """The rows of a delimited text file, with their line numbers."""
    for signature, what in _OTHER_FORMATS.items():
        if re.match(signature, data[:1000]):
            raise KernelscaleError(f"{sheet.name} is {what}")
    check_size(sheet.name, rows=max(data.count(b"\n"), data.count(b"\r")) - 1)
    data = _as_utf8(data, sheet)
    sheet.open_ended = not data.endswith((b"\n", b"\r"))
    sheet.separator = max(_SEPARATORS, key=lambda separator: _merit(data, separator, sheet, names))
    if sheet.separator != " ":  # spaces also pad, so their count says little
        check_size(sheet.name, cells=data.count(sheet.separator.encode()))
    return _split(data, sheet.separator, sheet)


def _as_utf8(data: bytes, sheet: Sheet) -> bytes:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)
    start = data[:200]
    if encoding is None and start.count(0) > len(start) / 3:  # UTF-16 text without its mark
        encoding = "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        place = sheet.at([data.count(b"\n", 0, error.start) + 1])
        if encoding or b"\0" in data:
            raise KernelscaleError(
                f"{place}: this is damaged, cut off or not text. Give a CSV, xlsx or Parquet file."
            ) from None
        sheet.notes.append(
            f"{place}: not UTF-8, so read as Windows-1252. Save as UTF-8 if labels look wrong."
        )
        text = data.decode("cp1252", errors="backslashreplace")
    return text.replace("\ufeff", "").encode()  # `cat a b` leaves a byte-order mark in the middle


def _merit(data: bytes, separator: str, sheet: Sheet, names: Names) -> tuple[int, bool]:
    """How well a separator brings out a header."""
    rows: list[Row] = []
    with suppress(KernelscaleError):  # if this separator wins, the real pass reports the fault
        rows.extend(islice(_split(data, separator, sheet, strict=False), SEARCHED_ROWS))
    position = find_header(rows, names)
    cells = [] if position is None else rows[position][1]
    evidence = names.evidence(cells)
    return evidence, len(cells) > 1 and (separator != " " or evidence > 0)


def _split(data: bytes, separator: str, sheet: Sheet, *, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        _lines(data, separator, sheet), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if len(cells) > MAX_COLUMNS:
                check_size(sheet.name, columns=len(cells))
            yield line, cells  # type: ignore[misc]
            line = reader.line_num + 1
    except csv.Error as error:
        raise KernelscaleError(
            f"{sheet.at([line])}: a quotation mark is misplaced or never closed, or a field is far too long "
            f"({error}). Fix the line, or copy the file again if it was cut off."
        ) from None


def _lines(data: bytes, separator: str, sheet: Sheet) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_CHARACTERS + 1), ""), start=1):
        if len(line) > _MAX_LINE_CHARACTERS:
            raise KernelscaleError(
                f"{sheet.at([number])} is past the limit of {_MAX_LINE_CHARACTERS:,} characters. "
                "Check that the file is a table, with one row on each line."
            )
        yield line.strip() + "\n" if separator == " " else line
