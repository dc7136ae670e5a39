"""What the estimator does not know yet about each kernel: a covariance of log latency between shapes.

It is the Gaussian process that corrects the law, plus the doubt about the law's own prices.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernelscale.devices import Device
from kernelscale.fitting.kernel import KernelRows
from kernelscale.fitting.law import fit_law
from kernelscale.fitting.smoothness import LAYERS, Smoothness, learn_smoothness
from kernelscale.kernels import Family
from kernelscale.model.correction import REGIME, Array, Position, correlation, similarity
from kernelscale.model.curves import Layout
from kernelscale.model.law import Law
from kernelscale.model.support import octaves

# Before anything is measured, a plain roofline stands in for the GPU. It only has to tell the regimes apart.
LAUNCH_MS, BYTE_MS, FLOP_MS = 0.008, 1e-9 / 3, 1e-9 / 600
PRICE_DOUBT = 0.08  # in the logarithm of each of the law's prices
# A plan that trusts smoothness crowds the edges of the grid, where rows are least typical. So until a table
# can speak for itself, residuals are taken to be shorter-lived and noisier than the estimator's prior says.
AMPLITUDE_FACTORS, ACROSS_FACTOR, ALONG_FACTOR, NOISE = (1, 0.8, 1.5, 0.6), 0.7, 0.3, 0.07
ROWS_FOR_A_LAW, ROWS_FOR_SMOOTHNESS = 12, 1000


@dataclass(frozen=True)
class Belief:
    """One kernel's shapes, measured or not. Arrays have an entry for each, but `coordinates` for each curve.

    Attributes:
        rows: Where the shapes are in the frame that `beliefs` was given.
        measured: Which of them have a latency.
        has_law: Whether enough do for the law to be fitted, rather than guessed.
        residuals: The logarithm of each measurement over the law.
        curve: The curve that each is on.
        coordinates: Where the curves lie.
        position: Where each lies along its curve.
        smoothness: How far a residual carries.
    """

    rows: Array
    measured: Array
    has_law: bool
    residuals: Array
    curve: Array
    coordinates: Array
    position: Position
    smoothness: Smoothness

    def noise(self, some: Array) -> Array:
        """The variance that no other shape can tell anything about."""
        return self.smoothness.noise_variance(np.column_stack([s[some] for s in self.position.shares]))

    def places(self, some: Array) -> Array:
        """The coordinates of the shapes' curves, stretched by how much each matters."""
        stretch = self.smoothness.amplitudes**2 @ (1 / self.smoothness.across)
        return np.asarray(self.coordinates[self.curve[some]] * stretch)

    def covariance(self, some: Array, law_share: float) -> Array:
        """Between some of the shapes, without noise. `law_share` of the law is theirs to find out."""
        curves, curve = np.unique(self.curve[some], return_inverse=True)
        parts = np.column_stack([part[some] for part in self.position.parts])
        parts = np.maximum(parts, 1e-6).astype(np.float32)  # arithmetic on denormal numbers is very slow
        total = np.zeros((len(some), len(some)), np.float32)
        for (axis, *_), amplitude, across, along in zip(LAYERS, *self.smoothness[:3], strict=True):
            points = self.coordinates[curves] / across
            between = amplitude**2 * similarity(points, points) + 1e-9
            if axis == REGIME:
                layer = parts @ parts.T
                between += law_share * PRICE_DOUBT**2
            else:
                knots, knot = np.unique(getattr(self.position, axis)[some], return_inverse=True)
                layer = _spread(correlation(np.minimum(np.abs(knots[:, None] - knots) / along, 20)), knot)
            layer *= _spread(between, curve)
            total += layer
        return total


def beliefs(family: Family, rows: pd.DataFrame, device: Device | None) -> list[Belief]:
    """A belief for each kernel in `rows`, which are numbered from 0. An unmeasured `latency` is NaN."""
    conditions = sorted(set(map(tuple, rows[list(family.conditions)].drop_duplicates().to_numpy()))) or [()]
    found, residuals = [], []
    for labels, part in rows.groupby(list(family.labels)):
        layout = Layout(family, dict(zip(family.labels, map(str, labels), strict=True)), conditions)
        # Arranging sorts the rows, so their numbers travel in the place of the latency.
        kernel = KernelRows.of(layout, part.assign(latency=part.index))
        places = kernel.latency_ms.astype(np.intp)
        kernel = replace(kernel, latency_ms=rows.latency.to_numpy()[places])
        measured = ~np.isnan(kernel.latency_ms)
        if has_law := bool(measured.sum() >= ROWS_FOR_A_LAW):
            known = kernel.take(measured)
            law = known.fit_law(device)
            residuals.append(known.residuals(law))
        else:
            law = _guess_law(kernel)
        law_ms, *shares = law.latency_and_shares(kernel.counts)
        load = np.concatenate([family.load(layout.shape(*each)) for each in kernel.by_condition()])
        support, misses = kernel.support, np.log(kernel.latency_ms / law_ms)
        position = Position(octaves(support.size), np.log2(load), *shares)
        guess = _guess_smoothness(support.coordinates.shape[1])
        found.append(
            Belief(places, measured, has_law, misses, support.curve, support.coordinates, position, guess)
        )
    if sum(len(kernel.values) for kernel in residuals) < ROWS_FOR_SMOOTHNESS:
        return found
    smoothness = learn_smoothness(residuals)
    return [replace(belief, smoothness=smoothness) for belief in found]


def _guess_law(kernel: KernelRows) -> Law:
    some = kernel.take(np.sort(np.random.default_rng(0).permutation(len(kernel.condition))[:300]))
    layout, times_ms = some.layout, []
    for condition, numbers in some.by_condition():
        flops, traffic = layout.family.work(layout.shape(condition, numbers))
        times_ms.append(LAUNCH_MS + np.hypot(flops * FLOP_MS, traffic * BYTE_MS))
    guessed = replace(some, latency_ms=np.concatenate(times_ms))
    return fit_law(
        layout.family.terms, guessed.counts, guessed.latency_ms, {"byte": BYTE_MS, "FLOP": FLOP_MS}
    )


def _guess_smoothness(columns: int) -> Smoothness:
    amplitudes, across, along = np.array([layer[1:] for layer in LAYERS]).T
    lengths = np.outer(across * ACROSS_FACTOR, np.ones(columns))
    return Smoothness(amplitudes * AMPLITUDE_FACTORS, lengths, along * ALONG_FACTOR, np.full(3, NOISE))


def _spread(table: Array, entry: Array) -> Array:
    """A matrix between distinct values, as one between the rows that have them."""
    return table.astype(np.float32).take(entry, axis=1).take(entry, axis=0)
