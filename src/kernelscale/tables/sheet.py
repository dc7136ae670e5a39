"""What the steps of reading hand to each other."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from kernelscale.errors import KernelscaleError

Cell = str | int | float  # a workbook's numbers stay numbers, so their decimal mark is never in doubt
Row = tuple[int, list[Cell]]  # the line that it starts on, and its cells

_PLACES_SHOWN = 10


@dataclass
class Sheet:
    """One table on its way in, with all that a message needs to point at a row.

    Attributes:
        name: The file, as the user wrote it.
        place: What the index of `frame` counts: "line", "row" or "index label".
        frame: The cells, under their column names.
        separator: What separates the fields of a text file.
        saved: Whether the cells come from a text file or a workbook, and so have no types yet.
        open_ended: Whether the last line has no line end.
        notes: What to tell the user once the table has loaded.
    """

    name: str
    place: str = "line"
    frame: pd.DataFrame = field(default_factory=pd.DataFrame)
    separator: str = ""
    saved: bool = True
    open_ended: bool = False
    notes: list[str] = field(default_factory=list)

    def at(self, labels: Iterable[object]) -> str:
        """Name the file and some of its rows.

        >>> Sheet("a.csv").at([4, 9])
        'a.csv, lines 4, 9'
        """
        found = list(labels)
        shown = ", ".join(map(repr, found[:_PLACES_SHOWN]))
        more = f" and {len(found) - _PLACES_SHOWN:,} more" if len(found) > _PLACES_SHOWN else ""
        return f"{self.name}, {self.place}{'s' * (len(found) > 1)} {shown}{more}"

    def where(self, mask: ArrayLike) -> str:
        """Name the rows of `frame` that a mask selects."""
        return self.at(self.frame.index[np.asarray(mask)].tolist())

    def refuse(self, column: str, mask: ArrayLike, cause: str) -> None:
        """Raise for the first of the rows that a mask selects, if there is one."""
        rows = np.flatnonzero(mask)
        if len(rows):
            value = self.frame[column].iloc[rows[:1]].tolist()[0]
            others = f" ({len(rows):,} rows are affected.)" if len(rows) > 1 else ""
            place = self.at(self.frame.index[rows[:1]].tolist())
            raise KernelscaleError(f"{place}: {column} is {quoted(value)}, {cause}{others}")


def quoted(value: object) -> str:
    """A cell as a message shows it: short, and with control characters spelt out.

    >>> quoted("fp8"), quoted("")
    ("'fp8'", 'empty')
    """
    text = repr(value)
    return "empty" if text == "''" else text if len(text) <= 60 else f"{text[:57]}..."
