"""What the estimator does not know yet about each kernel: a covariance of log latency between shapes.

It is the Gaussian process that corrects the law, plus the variance of the law's own coefficients.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernelscale._fit.gp import REGIME, Hyperparameters
from kernelscale._fit.gp_likelihood import Residuals, learn_hyperparameters, prior_centre
from kernelscale._fit.kernel_fit import KernelRows, split_kernels
from kernelscale._fit.law import Law
from kernelscale._fit.law_fit import fit_law, sample_rows
from kernelscale.devices import Device
from kernelscale.kernels import Family
from kernelscale.kernels.base import Array

# Before anything is measured, a plain roofline stands in for the GPU. It only has to tell the regimes apart.
LAUNCH_MS = 0.008
PEAKS_MS = {"byte": 1e-9 / 3, "FLOP": 1e-9 / 600}
COEFFICIENT_SPREAD = 0.08  # in the logarithm of each
ROWS_FOR_A_LAW = 12
ROWS_FOR_HYPERPARAMETERS = 1000


@dataclass(frozen=True)
class Belief:
    """One kernel's shapes, measured or not. Arrays have an entry for each.

    Attributes:
        rows: Where the shapes are in the frame that `beliefs` was given.
        measured: Which of them have a latency.
        has_law: Whether enough do for the law to be fitted, rather than guessed.
        residuals: Where each lies, and the logarithm of its measurement over the law.
        hyperparameters: How far a residual carries.
    """

    rows: Array
    measured: Array
    has_law: bool
    residuals: Residuals
    hyperparameters: Hyperparameters

    def noise(self, some: Array) -> Array:
        """The variance that no other shape can tell anything about."""
        return self.hyperparameters.noise_variance(np.column_stack(self.residuals.position.shares)[some])

    def places(self, some: Array) -> Array:
        """The coordinates of the shapes' curves, stretched by how much each matters."""
        coordinates = self.residuals.coordinates[self.residuals.curve[some]]
        return np.asarray(coordinates * self.hyperparameters.relevance)

    def covariance(self, some: Array, law_share: float) -> Array:
        """Between some of the shapes, without noise. `law_share` of the law is theirs to find out."""
        curves, curve = np.unique(self.residuals.curve[some], return_inverse=True)
        coordinates = self.residuals.coordinates[curves]
        total = np.zeros((len(some), len(some)), np.float32)
        for prior in self.hyperparameters.priors:
            places = self.residuals.position.on(prior.axis)[some]
            between = prior.amplitude**2 * prior.between_curves(coordinates, coordinates) + 1e-9
            if prior.axis == REGIME:
                between += law_share * COEFFICIENT_SPREAD**2
                along = prior.along_axis(np.maximum(places, 1e-6), np.float32)  # denormals are slow
            else:
                knots, knot = np.unique(places.ravel(), return_inverse=True)
                along = _spread(np.maximum(prior.along_axis(knots[:, None]), 1e-8), knot)
            total += along * _spread(between, curve)
        return total


def beliefs(family: Family, rows: pd.DataFrame, device: Device | None) -> list[Belief]:
    """A belief for each kernel in `rows`. An unmeasured `latency` is NaN."""
    guessed, evidence = [], []
    for kernel in split_kernels(family, rows):
        measured = ~np.isnan(kernel.latency_ms)
        has_law = bool(measured.sum() >= ROWS_FOR_A_LAW)
        if has_law:
            known = kernel.take(measured)
            law = known.fit_law(device)
            evidence.append(known.anchors.residuals(law))
        else:
            law = _guess_law(kernel)
        hyperparameters = _guess_hyperparameters(kernel.support.coordinates.shape[1])
        guessed.append(Belief(kernel.index, measured, has_law, kernel.residuals(law), hyperparameters))
    if sum(len(residuals.values) for residuals in evidence) < ROWS_FOR_HYPERPARAMETERS:
        return guessed
    hyperparameters = learn_hyperparameters(evidence)
    return [replace(belief, hyperparameters=hyperparameters) for belief in guessed]


def _guess_law(kernel: KernelRows) -> Law:
    family = kernel.layout.family
    some = kernel.take(sample_rows(len(kernel.condition), 300))
    compute_ms = some.each(lambda shape: family.work(shape).flops) * PEAKS_MS["FLOP"]
    memory_ms = some.each(lambda shape: family.work(shape).bytes) * PEAKS_MS["byte"]
    return fit_law(family.terms, some.counts, LAUNCH_MS + np.hypot(compute_ms, memory_ms), PEAKS_MS)


def _guess_hyperparameters(coordinates: int) -> Hyperparameters:
    """Shorter-lived and noisier than the estimator's prior.

    A plan that trusts smoothness crowds the edges of the grid, where rows are least typical.
    """
    prior = prior_centre(coordinates)
    amplitudes = prior.amplitudes * (1, 0.8, 1.5, 0.6)
    return Hyperparameters(amplitudes, 0.7 * prior.across, 0.3 * prior.along, np.full_like(prior.noise, 0.07))


def _spread(table: Array, entry: Array) -> Array:
    """A matrix between distinct values, as one between the rows that have them."""
    return table.astype(np.float32).take(entry, axis=1).take(entry, axis=0)
