"""What a reader should know about an estimate, as data. No code reads a note's text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["stand-in", "doubt", "assumption", "setting", "evidence"]


@dataclass(frozen=True)
class Note:
    """One remark on an estimate.

    Attributes:
        kind: "stand-in": other rows or peak rates time a kernel. "doubt": the rows used look faulty.
            "assumption": something that the user did not say. "setting": a server setting that matters here.
            "evidence": what the constants and intervals rest on.
        severity: "warning" if the user should read it before acting on the numbers, and else "info".
    """

    kind: Kind
    text: str
    severity: Literal["info", "warning"] = "info"


def lines(notes: Iterable[Note]) -> str:
    """The text of each note on a line of its own."""
    return "\n".join(note.text for note in notes)


def warning_lines(notes: Iterable[Note]) -> str:
    """The `lines` of the warnings among some notes.

    >>> warning_lines([Note("doubt", "Slow rows.", "warning"), Note("assumption", "Equal lengths.")])
    'Slow rows.'
    """
    return lines(note for note in notes if note.severity == "warning")
