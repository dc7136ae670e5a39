"""Learn how far a law's residuals carry: along a curve, and from one curve to the next.

The likelihood of a whole table is too costly, so this maximises that of a few blocks of nearby rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotri
from scipy.optimize import minimize

from kernelscale.model.correction import REGIME, Array, Position

# Each layer's axis, then the prior centres of its amplitude, and of its lengths across and along curves.
LAYERS = (
    (REGIME, 0.08, 5.6, 1.0),
    ("size", 0.05, 5.6, 4.0),
    ("size", 0.03, 2.8, 1.0),
    ("load", 0.04, 5.6, 2.0),
)
PRIOR_SPREADS = (0.6, 0.9, 0.42, 0.6)  # in the logarithms of the fields of `Smoothness`
BLOCKS, BLOCK_ROWS = 10, 128
# Jitter only ever adds time, so a slow row is doubted sooner than a fast one. In standard deviations.
SLOW_OUTLIER, FAST_OUTLIER, WILD_OUTLIER = 1.5, 4.0, 15.0
NOISE_FLOOR = 0.003


class Residuals(NamedTuple):
    """One kernel's log residuals, with each row's curve and position, and each curve's coordinates."""

    values: Array
    curve: Array
    position: Position
    coordinates: Array


class Smoothness(NamedTuple):
    """Per layer: an amplitude, lengths across curves and a length along them. Per bound: the noise."""

    amplitudes: Array
    across: Array
    along: Array
    noise: Array

    def noise_variance(self, shares: Array) -> Array:
        """The variance of a repeated measurement, for rows with these shares on their last axis."""
        return np.asarray(shares @ self.noise**2 + NOISE_FLOOR**2)


def outlier_variance(surprise: Array, variance: Array) -> Array:
    """Extra noise for rows that miss their neighbours' forecast by far."""
    allowed = np.where(surprise > 0, SLOW_OUTLIER, FAST_OUTLIER)
    return np.asarray(np.maximum(surprise**2 - allowed**2 * variance, 0))


def learn_smoothness(kernels: list[Residuals]) -> Smoothness:
    """The smoothness that best explains the residuals of all these kernels."""
    blocks = _draw_blocks(kernels)
    amplitudes, across, along = np.array([layer[1:] for layer in LAYERS]).T
    columns = kernels[0].coordinates.shape[1]
    centre = np.log(np.concatenate([amplitudes, np.repeat(across, columns), along, [0.02] * 3]))
    spread = np.repeat(PRIOR_SPREADS, [len(LAYERS), len(LAYERS) * columns, len(LAYERS), 3])

    def objective(logs: Array) -> tuple[float, Array]:
        smoothness, pull = _unpack(logs), (logs - centre) / spread
        losses, gradients = zip(*(block.loss(smoothness) for block in blocks), strict=True)
        return (sum(losses) + pull @ pull / 2) / 20, (sum(gradients) + pull / spread) / 20

    logs, bounds = centre, np.column_stack([centre - 4, centre + 5])
    # The first round doubts only wild rows, since the table may be far noisier than the prior says.
    for steps, leniency in ((12, WILD_OUTLIER / SLOW_OUTLIER), (25, 1.0)):
        for block in blocks:
            block.discount_outliers(_unpack(logs), leniency)
        options = {"maxfun": steps, "ftol": 1e-4}
        logs = minimize(objective, logs, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return _unpack(logs)


def _unpack(logs: Array) -> Smoothness:
    values, layers = np.exp(logs), len(LAYERS)
    across = values[layers : -layers - 3].reshape(layers, -1)
    return Smoothness(values[:layers], across, values[-layers - 3 : -3], values[-3:])


class _Block:
    """Rows of one kernel, with what their covariance needs for each pair below the diagonal."""

    def __init__(self, kernel: Residuals, rows: Array) -> None:
        self.values = kernel.values[rows]
        self.shares = np.column_stack(kernel.position.shares)[rows]
        self.extra_noise = np.zeros(len(rows))
        first, second = np.tril_indices(len(rows))
        self.places, self.diagonal = first * len(rows) + second, first == second
        points = kernel.coordinates[kernel.curve[rows]].astype(np.float32)
        self.squares = ((points[first] - points[second]) ** 2).T.copy()
        parts = np.column_stack(kernel.position.parts)[rows]
        self.overlap = (parts @ parts.T).take(self.places).astype(np.float32)
        self.steps = np.zeros((len(LAYERS), len(first)), np.float32)
        for layer, (axis, *_) in enumerate(LAYERS):
            if axis != REGIME:
                place = getattr(kernel.position, axis)[rows]
                self.steps[layer] = np.abs(place[first] - place[second])

    def loss(self, smoothness: Smoothness) -> tuple[float, Array]:
        """The negative log likelihood, and its gradient in the logarithms of the settings."""
        distance, steps, layers = self._layers(smoothness)
        inverse, log_determinant = self._invert(layers, smoothness)
        solved = inverse @ self.values
        pull = inverse - np.outer(solved, solved)
        weighted = layers * (pull.take(self.places) * np.where(self.diagonal, 0.5, 1)).astype(np.float32)
        gradient = [
            2 * weighted.sum(axis=1),
            ((weighted / (1 + distance)) @ self.squares.T / smoothness.across**2).ravel(),
            (weighted * steps**2 / (1 + steps)).sum(axis=1),
            np.diag(pull) @ self.shares * smoothness.noise**2,
        ]
        return (solved @ self.values + log_determinant) / 2, np.concatenate(gradient)

    def discount_outliers(self, smoothness: Smoothness, leniency: float) -> None:
        """Keep a few wild rows from passing for noise in all of them."""
        inverse, _ = self._invert(self._layers(smoothness)[2], smoothness)
        variance = 1 / np.diag(inverse)
        self.extra_noise = outlier_variance(
            inverse @ self.values * variance, (variance - self.extra_noise) * leniency**2
        )

    def _layers(self, smoothness: Smoothness) -> tuple[Array, Array, Array]:
        amplitudes, across, along = (part.astype(np.float32) for part in smoothness[:3])
        distance, steps = np.sqrt(across**-2 @ self.squares), self.steps / along[:, None]
        # Far tails are cut off, because arithmetic on denormal numbers is very slow.
        layers = amplitudes[:, None] ** 2 * (1 + steps) * (1 + distance)
        layers *= np.exp(-np.minimum(distance + steps, 30))
        layers[0] *= self.overlap
        return distance, steps, layers

    def _invert(self, layers: Array, smoothness: Smoothness) -> tuple[Array, float]:
        covariance = np.diag(smoothness.noise_variance(self.shares) + self.extra_noise)
        total = layers.sum(axis=0)
        covariance.ravel()[self.places] += total * (1 + 1e-5 * self.diagonal)  # covers the rounding
        factor, _ = dpotrf(covariance, lower=True)
        lower, _ = dpotri(factor, lower=True)
        return lower + lower.T - np.diag(np.diag(lower)), 2 * np.log(np.diag(factor)).sum()


def _draw_blocks(kernels: list[Residuals]) -> list[_Block]:
    """Small kernels whole; of large ones, samples that are dense near one row and thin out around it."""
    generator, total = np.random.default_rng(0), sum(len(kernel.values) for kernel in kernels)
    blocks = []
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.values))[:BLOCKS]:
        points = np.column_stack([kernel.coordinates[kernel.curve], kernel.position.size])
        free = np.arange(len(points))
        for _ in range(max(1, round(BLOCKS * len(points) / total))):
            if len(free):
                distance = np.abs(points[free] - points[generator.choice(free)]).sum(axis=1)
                rank = np.argsort(np.argsort(distance + generator.random(len(free)), kind="stable"))
                chosen = np.argsort(generator.exponential(size=len(free)) * (rank + 20.0) ** 1.5)[:BLOCK_ROWS]
                blocks.append(_Block(kernel, free[chosen]))
                free = np.delete(free, chosen)
    return blocks
