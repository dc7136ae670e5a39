"""Write a table as CSV in which text stays text, in a spreadsheet and when it is read back."""

import re

import numpy as np
import pandas as pd

from kernelscale.tables.names import Names
from kernelscale.tables.numbers import to_number

# What would start a formula, a comment or a guard, and space that a reader would trim.
_ACTIVE = re.compile(r"\A[=+\-@＝＋－＠#`'\s\x00]|[\s\x00]\Z")


def to_csv_text(frame: pd.DataFrame) -> str:
    """A frame as CSV, without its index. An apostrophe guards text that a spreadsheet would run.

    `load` and `read_shapes` take the apostrophe off again.

    >>> print(to_csv_text(pd.DataFrame({"note": ["=1+1", "a, b"], "change": [-0.5, 2.0]})), end="")
    note,change
    '=1+1,-0.5
    "a, b",2.0
    """
    labels = Names().texts
    columns = [
        [_field(str(name), is_label=True), *(_field(v, is_label=name in labels) for v in column.tolist())]
        for name, column in frame.items()
    ]
    return "".join(",".join(row) + "\n" for row in zip(*columns, strict=True))


def unguarded(text: str) -> str:
    """Take off an apostrophe that `to_csv_text` would have put there.

    >>> unguarded("'=1+1"), unguarded("'tis")
    ('=1+1', "'tis")
    """
    return text[1:] if text.startswith("'") and _needs_guard(text[1:], is_label=False) else text


def _needs_guard(text: str, *, is_label: bool) -> bool:
    # Known labels are always read as text. In other columns, "007" would come back as a number.
    looks_typed = not is_label and text != "" and (to_number(text) is not None or text in ("True", "False"))
    return looks_typed or bool(_ACTIVE.search(text))


def _field(value: object, *, is_label: bool) -> str:
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and np.isnan(value)):
        return ""
    text = str(value)
    if isinstance(value, int | float | np.number | np.bool_):
        return text
    if _needs_guard(text, is_label=is_label):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;"\t\r\n]', text) else text
