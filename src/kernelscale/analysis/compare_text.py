"""A comparison as plain text."""

from textwrap import fill
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from kernelscale.analysis.compare import Comparison

_SHOWN = 5


def describe(found: "Comparison") -> str:
    """The answer first, then the tables behind it, then the notes."""
    parts = [_wrap(found.title), _wrap(found.headline)]
    if len(found.shared):
        parts += [f"By kernel\n{_ratios(found.by_kernel)}"]
        if len(found.by_regime):
            parts += [f"By regime, which is what dominates the old law\n{_ratios(found.by_regime)}"]
        parts += [_regressions(found), _coefficients(found.coefficients)]
    for side, rows in (("old", found.only_old), ("new", found.only_new)):
        if len(rows):
            counts = rows.kernel.value_counts()
            listed = [f"{_line(kernel)} ({count:,})" for kernel, count in counts.head(_SHOWN).items()]
            more = f"; and {len(counts) - _SHOWN} more kernels" if len(counts) > _SHOWN else ""
            parts += [_wrap(f"Only in the {side} table: {len(rows):,} shapes. {'; '.join(listed)}{more}.")]
    notes = "\n".join(_wrap(f"- {note}", "  ") for note in found.notes)
    return "\n\n".join(filter(None, [*parts, notes and f"Notes\n{notes}"]))


def _line(value: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def _wrap(sentence: str, indent: str = "") -> str:
    return fill(_line(sentence), 78, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Right-aligned columns, and a last one that may be as long as it likes."""
    lines = [[_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[column]) for row in lines) for column in range(len(header) - 1)]
    return "\n".join("  ".join(["", *map(str.rjust, row, widths), row[-1]]) for row in lines)


def _ratios(groups: pd.DataFrame) -> str:
    name = str(groups.columns[0])
    rows = [
        [
            f"{row['ratio']:.3f}",
            "-" if pd.isna(row["low"]) else f"{row['low']:.3f} to {row['high']:.3f}",
            f"{row['p10']:.2f} to {row['p90']:.2f}",
            f"{row['shapes']:,}",
            row[name],
        ]
        for row in groups.to_dict("records")
    ]
    return _table(["new/old", "95% interval", "middle 80%", "shapes", name], rows)


def _regressions(found: "Comparison") -> str:
    worst = found.regressions.head(_SHOWN)
    if worst.empty:
        return "No shared shape is slower."
    columns = list(worst.columns[: list(worst.columns).index("kernel")])
    columns = [column for column in columns if found.shared[column].nunique() > 1] or columns
    rows = [
        [
            f"{row['ratio']:.3f}",
            f"{row['old_ms']:.4g}",
            f"{row['new_ms']:.4g}",
            " ".join(f"{column}={row[column]}" for column in columns if column != "kernel_source")
            + (f" ({row['kernel_source']})" if "kernel_source" in columns else ""),
        ]
        for row in worst.to_dict("records")
    ]
    table = _table(["new/old", "old ms", "new ms", "shape"], rows)
    return f"Largest regressions, each the worst of its curve and a single timing\n{table}"


def _coefficients(changes: pd.DataFrame) -> str:
    if changes.empty:
        return ""
    moved = changes[changes.moved]
    if moved.empty:
        return "No coefficient moved by both two standard errors and 1% of the time."
    rows = [
        [
            f"{row['effect']:.3f}",
            row["term"],
            f"{row['old']:.4g}",
            f"{row['new']:.4g}",
            row["unit"],
            row["kernel"],
        ]
        for row in moved.head(2 * _SHOWN).to_dict("records")
    ]
    table = _table(["effect", "term", "old", "new", "unit", "old kernel"], rows)
    shown = f" ({len(rows)} of {len(moved)})" if len(rows) < len(moved) else ""
    return f"Coefficients that moved{shown}; the effect is new/old if that one alone had changed\n{table}"
