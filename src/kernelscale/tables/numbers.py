"""Read numbers with either decimal mark, and tell when the mark is in doubt."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING = re.compile(
    r"|-+|[–—]|n/?a|-?nan|<na>|null|none|#(n/a|div/0!|value!|ref!|num!|null!|name\?)", re.IGNORECASE
)
_INFINITE = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE | re.ASCII)
_ORDINARY = re.compile(r"[0-9]+(\.[0-9]+)?")  # nearly every cell, so it is tried first
_DOUBTFUL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_WRITTEN_WITH = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", f"{group} '’") for mark, group in (".,", ",.")}


def is_missing(cell: object) -> bool:
    """Whether a cell is one of the usual ways to write "no value".

    >>> is_missing("#N/A"), is_missing("0")
    (True, False)
    """
    return isinstance(cell, str) and bool(_MISSING.fullmatch(_plain(cell)))


def doubtful_mark(cell: object) -> str:
    """A cell's one mark if it could be a decimal mark or a thousands separator, and otherwise "".

    >>> [doubtful_mark(cell) for cell in ("1,024", "1.234", "0.123", "1.2345", 1.234)]
    [',', '.', '', '', '']
    """
    text = _plain(cell) if isinstance(cell, str) else ""
    return text[-4] if _DOUBTFUL.fullmatch(text) else ""


def to_number(cell: object, mark: str = ".") -> float | None:
    """A cell's value: NaN if it has none, and None if it is no number. `mark` settles doubtful cells only.

    >>> to_number("0,5"), to_number("1,024"), to_number("1,024", ","), to_number("1.024,5"), to_number("fast")
    (0.5, 1024.0, 1.024, 1024.5, None)
    """
    text = _plain(str(cell))
    mark = mark if isinstance(cell, str) else "."
    if mark == "." and _ORDINARY.fullmatch(text):
        return float(text)
    for tried in (mark, "," if mark == "." else "."):
        if _WRITTEN_WITH[tried].fullmatch(text):
            return float(text.translate(_TO_PLAIN[tried]))
    if _INFINITE.fullmatch(text):
        return float(text)
    return math.nan if _MISSING.fullmatch(text) else None


def is_number(cell: object) -> bool:
    """Whether a cell holds a finite number."""
    value = to_number(cell)
    return value is not None and math.isfinite(value)


def decimal_marks(cells: Iterable[object]) -> set[str]:
    """The marks that some cell proves to be the decimal mark.

    >>> decimal_marks(["1.234", "0,5"]), decimal_marks(["1.234", "12"])
    ({','}, set())
    """
    marks: set[str] = set()
    for text in (_plain(cell) for cell in cells if isinstance(cell, str)):
        if ("." in text and "." not in marks) or ("," in text and "," not in marks):
            fitting = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
            if len(fitting) == 1:
                marks.add(fitting[0])
    return marks


def _plain(text: str) -> str:
    if not text.isascii() and not re.search("[²³¹⁰-₉]", text):  # normalising would turn 10² into 102
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    return text.strip()
