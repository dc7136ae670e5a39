"""Fit one kernel: arrange its rows in curves, fit the law, then correct it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from kernelscale.devices import Device
from kernelscale.fitting.correction import fit_correction
from kernelscale.fitting.law import fit_law
from kernelscale.fitting.smoothness import Residuals, Smoothness
from kernelscale.kernels.base import Family, Shape
from kernelscale.model.correction import Array, Position
from kernelscale.model.curves import Layout, number_rows
from kernelscale.model.kernel import KernelModel
from kernelscale.model.law import Law
from kernelscale.model.peaks import peaks_ms
from kernelscale.model.support import Support, octaves

# The correction's cost grows with the square of the curves. Past this many it is fitted on a sample of them.
MAX_CURVES = 4000


@dataclass(frozen=True)
class KernelRows:
    """The measurements of one kernel, a column at a time, sorted by condition, curve and size."""

    layout: Layout
    condition: Array
    numbers: Mapping[str, Array]
    latency_ms: Array

    @classmethod
    def of(cls, layout: Layout, rows: pd.DataFrame) -> "KernelRows":
        """Arrange rows that all have the layout's labels."""
        condition = np.zeros(len(rows), np.intp)
        for number, values in enumerate(layout.conditions):
            condition[(rows[list(layout.family.conditions)] == list(values)).all(axis=1).to_numpy()] = number
        numbers = {column: rows[column].to_numpy(float) for column in layout.family.number_columns}
        size = np.sum([numbers[column] for column in layout.swept], axis=0)
        order = np.lexsort([size, *(numbers[column] for column in reversed(layout.fixed)), condition])
        return cls(layout, condition, numbers, rows.latency.to_numpy(float)).take(order)

    def take(self, rows: Array) -> "KernelRows":
        """Some of the rows, by mask or position."""
        numbers = {column: values[rows] for column, values in self.numbers.items()}
        return KernelRows(self.layout, self.condition[rows], numbers, self.latency_ms[rows])

    def by_condition(self) -> list[tuple[int, dict[str, Array]]]:
        """Each condition with its rows' numbers. Joined end to end, they are in the order of the rows."""
        return [(int(c), dict(self.take(self.condition == c).numbers)) for c in np.unique(self.condition)]

    @cached_property
    def counts(self) -> dict[str, Array]:
        """Each row's count for each term of the law."""
        parts = [self.layout.family.counts(shape) for shape in self._shapes]
        return {name: self._join([part[name] for part in parts]) for name in parts[0]}

    @cached_property
    def support(self) -> Support:
        """The rows as curves."""
        fixed = [self.numbers[column] for column in self.layout.fixed]
        curve, first = number_rows([self.condition, *fixed], len(self.latency_ms))
        distinct = np.array([column[first] for column in fixed]).reshape(len(fixed), len(first)).T
        conditions = self.condition[first]
        parts = [self.layout.curves(int(c), distinct[conditions == c]) for c in np.unique(conditions)]
        models, batches, coordinates = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        size = self._join([self.layout.family.size_of(shape) for shape in self._shapes])
        return Support(models, batches, coordinates, curve, size, self.latency_ms)

    def fit_law(self, device: Device | None) -> Law:
        """The law alone."""
        return fit_law(self.layout.family.terms, self.counts, self.latency_ms, peaks_ms(self.layout, device))

    def residuals(self, law: Law) -> Residuals:
        """What the law leaves for the correction."""
        support = self.support
        kept = np.sort(np.random.default_rng(0).permutation(len(support.models))[:MAX_CURVES])
        rows = np.isin(support.curve, kept)
        law_ms, *splits = law.latency_and_shares(self.counts)
        shares, parts = ([share[rows] for share in split] for split in splits)
        load = np.log2(self._join([self.layout.family.load(shape) for shape in self._shapes]))
        position = Position(octaves(support.size[rows]), load[rows], shares, parts)
        values = np.log(self.latency_ms / law_ms)[rows]
        return Residuals(values, kept.searchsorted(support.curve[rows]), position, support.coordinates[kept])

    def fit_model(self, law: Law, smoothness: Smoothness | None) -> KernelModel:
        """The law with its correction, or alone if there is no `smoothness`."""
        residuals, support = self.residuals(law), self.support
        layers = fit_correction(residuals, smoothness) if smoothness else ()
        law_ms, shares, _ = law.latency_and_shares(self.counts)
        roughness = _roughness(np.log(self.latency_ms / law_ms), support.curve)
        largest_shares = tuple(float(share.max()) for share in shares)
        return KernelModel(
            self.layout, law, layers, residuals.coordinates, support, roughness, largest_shares
        )

    @cached_property
    def _shapes(self) -> list[Shape]:
        return [self.layout.shape(*part) for part in self.by_condition()]

    def _join(self, parts: list[Array]) -> Array:
        sizes = np.unique(self.condition, return_counts=True)[1]
        return np.concatenate([np.broadcast_to(part, size) for part, size in zip(parts, sizes, strict=True)])


def _roughness(residuals: Array, curve: Array) -> Array:
    """Each curve's mean step in its residuals, pulled towards the kernel's where it has few steps."""
    within = np.diff(curve) == 0
    steps, owner, curves = np.abs(np.diff(residuals))[within], curve[1:][within], curve[-1] + 1
    typical = steps.mean() if len(steps) else np.abs(residuals).mean()
    return np.asarray(
        (np.bincount(owner, steps, curves) + 4 * typical) / (np.bincount(owner, None, curves) + 4)
    )


def split_kernels(family: Family, rows: pd.DataFrame) -> list[KernelRows]:
    """A table's measurements, one entry for each combination of labels."""
    conditions = sorted(set(map(tuple, rows[list(family.conditions)].drop_duplicates().to_numpy()))) or [()]
    return [
        KernelRows.of(
            Layout(family, dict(zip(family.labels, map(str, labels), strict=True)), conditions), part
        )
        for labels, part in rows.groupby(list(family.labels))
    ]
