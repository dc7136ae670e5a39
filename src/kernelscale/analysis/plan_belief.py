"""What the estimator does not know yet about each kernel: a covariance of log latency between shapes.

It is the Gaussian process that corrects the law, plus the doubt about the law's own prices.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernelscale.devices import Device
from kernelscale.fitting.kernel import KernelRows
from kernelscale.fitting.smoothness import LAYERS, Smoothness, learn_smoothness
from kernelscale.kernels import Family
from kernelscale.model.correction import REGIME, Array, Position, correlation, similarity
from kernelscale.model.curves import Layout
from kernelscale.model.law import Law
from kernelscale.model.support import octaves

# Before anything is measured, a plain roofline stands in for the GPU. It only has to tell the regimes apart.
LAUNCH_MS, BYTE_MS, FLOP_MS = 0.008, 1e-9 / 3, 1e-9 / 600
ROWS_FOR_A_LAW, ROWS_FOR_SMOOTHNESS = 12, 60
P = dict(law=0.15, amp=(1, 1, 1, 1), across=1.0, along=1.0, noise=0.02, learn=1)


@dataclass(frozen=True)
class Belief:
    """One kernel's shapes, measured or not. Arrays have an entry for each, but `coordinates` for each curve.

    Attributes:
        rows: Where the shapes are in the frame that `beliefs` was given.
        measured: Which of them have a latency.
        curve: The curve that each is on.
        coordinates: Where the curves lie.
        position: Where each lies along its curve.
        smoothness: How far a residual carries.
        scale: How large residuals are around each, relative to the smoothness' amplitudes.
    """

    rows: Array
    measured: Array
    curve: Array
    coordinates: Array
    position: Position
    smoothness: Smoothness
    scale: Array

    def noise(self, some: Array) -> Array:
        """The variance that no other shape can tell anything about."""
        return self.smoothness.noise_variance(np.column_stack([s[some] for s in self.position.shares]))

    def places(self, some: Array) -> Array:
        """The coordinates of the shapes' curves, stretched by how much each matters."""
        weights = self.smoothness.amplitudes**2
        return np.asarray(
            self.coordinates[self.curve[some]] * (weights @ (1 / self.smoothness.across)) / weights.sum()
        )

    def covariance(self, some: Array, law_share: float = 1.0) -> Array:
        """Between some of the shapes, without noise. `law_share` of the law is theirs to find out."""
        curves, curve = np.unique(self.curve[some], return_inverse=True)
        parts = np.column_stack([part[some] for part in self.position.parts]).astype(np.float32)
        total = np.zeros((len(some), len(some)), np.float32)
        for (axis, *_), amplitude, across, along in zip(LAYERS, *self.smoothness[:3], strict=True):
            points = self.coordinates[curves] / across
            between = amplitude**2 * similarity(points, points) + 1e-12
            if axis == REGIME:
                layer = parts @ parts.T
                between += law_share * P["law"] ** 2
            else:
                knots, knot = np.unique(getattr(self.position, axis)[some], return_inverse=True)
                layer = _spread(correlation(np.minimum(np.abs(knots[:, None] - knots) / along, 30)), knot)
            layer *= _spread(between, curve)
            total += layer
        return total


def beliefs(family: Family, rows: pd.DataFrame, device: Device | None) -> list[Belief]:
    """A belief for each kernel in `rows`, whose `latency` is NaN where it is not measured."""
    conditions = sorted(set(map(tuple, rows[list(family.conditions)].drop_duplicates().to_numpy()))) or [()]
    found, residuals = [], []
    for labels, part in rows.groupby(list(family.labels)):
        layout = Layout(family, dict(zip(family.labels, map(str, labels), strict=True)), conditions)
        # Arranging sorts the rows, so their numbers travel in the place of the latency.
        kernel = KernelRows.of(layout, part.assign(latency=part.index))
        places = kernel.latency_ms.astype(np.intp)
        latency_ms = rows.latency.to_numpy()[places]
        measured = ~np.isnan(latency_ms)
        if measured.sum() >= ROWS_FOR_A_LAW:
            known = KernelRows(layout, kernel.condition, kernel.numbers, latency_ms).take(measured)
            law = known.fit_law(device)
            residuals.append(known.residuals(law))
        else:
            law = _guess_law(kernel)
        found.append(
            (places, measured, kernel.support.curve, kernel.support.coordinates, _locate(kernel, law))
        )
    if P["learn"] and sum(len(kernel.values) for kernel in residuals) >= ROWS_FOR_SMOOTHNESS:
        smoothness = learn_smoothness(residuals)
    else:
        smoothness = _guess_smoothness(found[0][3].shape[1])
    return [Belief(*fields, smoothness, np.ones(len(fields[0]))) for fields in found]


def _guess_law(kernel: KernelRows) -> Law:
    some = kernel.take(np.sort(np.random.default_rng(0).permutation(len(kernel.condition))[:300]))
    layout, times_ms = some.layout, []
    for condition, numbers in some.by_condition():
        flops, traffic = layout.family.work(layout.shape(condition, numbers))
        times_ms.append(LAUNCH_MS + np.hypot(flops * FLOP_MS, traffic * BYTE_MS))
    return KernelRows(layout, some.condition, some.numbers, np.concatenate(times_ms)).fit_law(None)


def _guess_smoothness(columns: int) -> Smoothness:
    amplitudes, across, along = np.array([layer[1:] for layer in LAYERS]).T
    return Smoothness(
        amplitudes * P["amp"],
        np.repeat((across * P["across"])[:, None], columns, axis=1),
        along * P["along"],
        np.ones(3) * P["noise"],
    )


def _locate(kernel: KernelRows, law: Law) -> Position:
    layout = kernel.layout
    load = np.concatenate([layout.family.load(layout.shape(*part)) for part in kernel.by_condition()])
    return Position(octaves(kernel.support.size), np.log2(load), *law.latency_and_shares(kernel.counts)[1:])


def _spread(table: Array, entry: Array) -> Array:
    """A matrix between distinct values, as one between the rows that have them."""
    return table.astype(np.float32).take(entry, axis=1).take(entry, axis=0)
