"""What changed between two tables of one family: after an upgrade, or on another GPU."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.analysis import compare_changes as changes
from kernelscale.analysis.compare_pairs import NAME_COLUMNS, joined, pair
from kernelscale.analysis.compare_text import describe
from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError, KernelscaleWarning
from kernelscale.fitting import MIN_ROWS
from kernelscale.kernels import Family
from kernelscale.measurements import Measurements, prepare
from kernelscale.tables import Source, load

_REGRESSIONS = 20


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. Print it, or use its tables. A ratio is new over old, so above 1 is slower.

    Attributes:
        title: The family and the two stacks.
        overall: One row, or none if no shape is shared: the `shapes` and `curves` behind it, their geometric
            mean `ratio`, its 95% interval from `low` to `high`, and the percentiles `p10` and `p90` of single
            shapes. Rows of a curve move together, so the interval counts curves; one curve gives none.
        by_kernel: The same for each `kernel`. An arrow in its name leads from the old label to the new.
        by_regime: The same for each `regime`: what dominates the old law, of overhead, memory and compute.
        regressions: The rows of `shared` that slowed most, at most one for each curve of a kernel.
        coefficients: Both laws, fitted to the shared shapes alone: each `term`'s `old` and `new` value, its
            `effect` (the mean ratio if it alone had changed), and whether it `moved` by over two standard
            errors and 1% of the time. Terms can stand in for each other, so this is a lead, not a profile.
        shared: A row for each shared shape, with the old labels: `kernel`, `old_ms`, `new_ms`, `ratio`,
            `regime`, `curve`, and whether the latency seems `copied`.
        only_old: The shapes of the old table that have no partner, with their `latency` and `kernel`.
        only_new: Those of the new table.
        notes: What was paired, assumed or noticed.
    """

    title: str
    overall: pd.DataFrame
    by_kernel: pd.DataFrame
    by_regime: pd.DataFrame
    regressions: pd.DataFrame
    coefficients: pd.DataFrame
    shared: pd.DataFrame
    only_old: pd.DataFrame
    only_new: pd.DataFrame
    notes: tuple[str, ...]

    @property
    def ratio(self) -> float:
        """The geometric mean of new over old; NaN if no shape is shared."""
        return float(self.overall.ratio.iloc[0]) if len(self.overall) else np.nan

    @property
    def is_copy(self) -> bool:
        """Whether every shared shape has the same latency in both tables."""
        return bool(len(self.shared) and self.shared.copied.all())

    @property
    def headline(self) -> str:
        """The answer in a sentence."""
        if self.shared.empty:
            return "The tables share no shape, so there is no ratio. The notes say what keeps them apart."
        shapes = f"{len(self.shared):,} shared shape{'s' * (len(self.shared) > 1)}"
        if self.is_copy:
            return f"On {shapes}, one table is a copy of the other."
        low, high = self.overall.low.iloc[0], self.overall.high.iloc[0]
        interval = "one curve, so no interval" if np.isnan(low) else f"95% interval {low:.3f} to {high:.3f}"
        return f"On {shapes}, the new table takes {self.ratio:.3f} times as long as the old ({interval})."

    def __repr__(self) -> str:
        return describe(self)


def compare(old: Source, new: Source, *, family: str | None = None, **only: Any) -> Comparison:
    """Compare two tables on the shapes that both measured. Takes whatever `load` takes.

    `float16` pairs with `bfloat16`. Kernels of different names pair where each table has just one for a shape
    and both do the same work. The notes list every such pairing. `only` selects rows of both, as in `fit`.

    >>> old = load("mla_bmm")
    >>> found = compare(old, old.assign(latency=old.latency * 1.1), bmm_dtype="fp8")
    >>> round(found.ratio, 3), len(found.shared)
    (1.1, 424)
    """
    (before, old_lacks), (after, new_lacks) = _read(old, "old", family, only), _read(new, "new", family, only)
    kind = before.family
    if after.family is not kind:
        raise KernelscaleError(
            f"The old table holds {kind.name} kernels and the new one {after.family.name}, which do "
            "different work. Compare two tables of one family."
        )
    pairing = pair(before.rows, after.rows, kind)
    ours, theirs = (
        side.rows.iloc[rows].reset_index(drop=True)
        for side, rows in ((before, pairing.old), (after, pairing.new))
    )
    shapes = ours.drop(columns="latency")
    both = pd.concat([before.rows, after.rows])
    labels = [c for c in kind.labels if both[c].nunique() > 1] or list(kind.labels)
    arrows = {c: ours[c].where(ours[c] == theirs[c], ours[c] + " → " + theirs[c]) for c in labels}
    shared = shapes.assign(
        kernel=joined(pd.DataFrame(arrows), labels), old_ms=ours.latency, new_ms=theirs.latency,
        ratio=theirs.latency / ours.latency, regime=None, curve=changes.number_curves(shapes, kind),
    )  # fmt: skip
    shared["copied"] = changes.copied_rows(shared)
    notes = [*_copy_notes(shared), *pairing.notes]
    for side, ready, lacks in (("old", before, old_lacks - new_lacks), ("new", after, new_lacks - old_lacks)):
        notes += [
            f"The {side} table has no {c}, and is taken to have {kind.settings[c]}." for c in sorted(lacks)
        ]
        notes += [f"In the {side} table: {note}" for note in ready.notes]
    coefficients = pd.DataFrame(columns=changes.COEFFICIENT_COLUMNS)
    if len(shared) >= MIN_ROWS:
        old_laws = changes.fit_laws(ours, kind, before.stack)
        new_laws = changes.fit_laws(shapes.assign(latency=theirs.latency), kind, after.stack)
        shared["regime"] = old_laws.predict(shapes, warn=False).bound
        coefficients = changes.coefficient_changes(old_laws, new_laws, shapes)
    elif len(shared):
        notes.append(f"Regimes and coefficients need a law, and a law needs {MIN_ROWS} shared shapes.")
    else:
        notes.append(_why_apart(before.rows, after.rows, kind))
    slower = shared[(shared.ratio > 1) & ~shared.copied].sort_values("ratio", ascending=False, kind="stable")
    only_old, only_new = (
        side.rows.drop(index=rows).assign(kernel=lambda rest: joined(rest, labels)).reset_index(drop=True)
        for side, rows in ((before, pairing.old), (after, pairing.new))
    )
    return Comparison(
        title=f"{kind.name}: {_stack(before, 'old')} → {_stack(after, 'new')}",
        overall=pd.DataFrame(
            [changes.mean_ratio(shared)] if len(shared) else [], columns=changes.RATIO_COLUMNS
        ),
        by_kernel=changes.mean_ratios(shared, "kernel"),
        by_regime=changes.mean_ratios(shared, "regime"),
        regressions=slower.drop_duplicates(["kernel", "curve"]).head(_REGRESSIONS),
        coefficients=coefficients,
        shared=shared,
        only_old=only_old,
        only_new=only_new,
        notes=(*notes, *_condition_notes(before, after, shared)),
    )


def _read(
    source: Source, side: str, family: str | None, only: dict[str, Any]
) -> tuple[Measurements, set[str]]:
    """A table ready to pair, and the settings for which it has no column."""
    try:
        table = load(source, family=family)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelscaleWarning)  # they become notes that name the table
            ready = prepare(table, family, **only)
    except KernelscaleError as error:
        raise KernelscaleError(f"In the {side} table: {error}") from None
    if ready.rows.empty:
        raise KernelscaleError(f"The {side} table has no row with a positive latency. Check how it was made.")
    return ready, set(ready.family.settings) - set(table.columns)


def _stack(ready: Measurements, side: str) -> str:
    return ", ".join(ready.stack.values()) or f"the {side} table"


def _copy_notes(shared: pd.DataFrame) -> list[str]:
    copied = shared[shared.copied]
    if len(copied) == len(shared) > 0:
        return ["Every shared latency is the same. A copy is not evidence that nothing changed."]
    if len(copied):
        kernels = "; ".join(f"{name} ({rows:,})" for name, rows in copied.kernel.value_counts().items())
        return [
            (
                f"One table is in part a copy of the other: {len(copied):,} of {len(shared):,} shared shapes "
                f"have the same latency, in {kernels}. They pull every ratio towards 1; the rest give "
                f"{changes.mean_ratio(shared[~shared.copied])['ratio']:.3f}."
            )
        ]
    if len(shared) >= MIN_ROWS and np.ptp(np.log(shared.ratio)) < 1e-4:
        return ["Every ratio is the same, so one table seems to be a scaled copy. Check the unit of latency."]
    return []


def _condition_notes(old: Measurements, new: Measurements, shared: pd.DataFrame) -> list[str]:
    software = [[side.stack.get(c, "").lower() for c in ("framework", "version")] for side in (old, new)]
    if not old.family.conditions or software[0] == software[1] or shared.copied.all():
        return []
    return [
        (
            f"Rows are paired by {' and '.join(old.family.conditions)} as labelled. If the collector "
            "changed the inputs behind a label, that change is in the ratios too."
        )
    ]


def _why_apart(old: pd.DataFrame, new: pd.DataFrame, family: Family) -> str:
    def some(rows: pd.DataFrame, column: str) -> str:
        values = sorted(rows[column].unique())
        return ", ".join(map(str, values[:4])) + ", ..." * (len(values) > 4)

    def spelt(rows: pd.DataFrame, column: str) -> set[str]:
        return {canonical(str(value)) for value in rows[column].unique()}

    columns = [c for c in family.text_columns + family.number_columns if not spelt(old, c) & spelt(new, c)]
    columns = [c for c in columns if c not in NAME_COLUMNS] or columns  # a new name alone is seldom the cause
    apart = [f"{c} ({some(old, c)} against {some(new, c)})" for c in columns]
    cause = f"No value is shared in {'; '.join(apart)}" if apart else "No combination of values is shared"
    return f"{cause}. Measure some shapes in both, or `fit` one table and `predict` the other's shapes."
