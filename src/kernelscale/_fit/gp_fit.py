"""Solve for the Gaussian process's posterior mean, in time that grows about linearly with the rows.

Conjugate gradients solve (K + noise)·α = y without forming K. Each layer's K is W·(curves ⊗ knots)·Wᵀ, where
the sparse W interpolates between knots (structured kernel interpolation, as in TensorFlow Probability's
`LinearOperatorInterpolatedPSDKernel`). The preconditioner is Vecchia's approximation, as in the R package
GPvecchia: it conditions each row on a few earlier neighbours.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

from kernelscale._fit.gp import REGIME, Hyperparameters, Layer, Prior, knot_weights
from kernelscale._fit.gp_likelihood import Residuals, outlier_variance
from kernelscale.kernels.base import Array

MAX_KNOTS = 80
NEIGHBOURS = 14
MAX_STEPS = 1000  # of the solver; dense tables of 30,000 rows a kernel need about 150
TOLERANCE = 6e-4  # of the solver, in log latency per row
_CURVES_AT_ONCE = 256  # bounds the memory


class _Covariance:
    """One layer's covariance between rows: a matrix over curves, times a matrix over knots."""

    def __init__(self, residuals: Residuals, prior: Prior) -> None:
        self.prior = prior
        if prior.axis == REGIME:
            terms = len(residuals.position.term_shares)
            self.knots = np.arange(float(terms))
            places = np.eye(terms)
        else:
            self.knots = _knots(getattr(residuals.position, prior.axis))
            places = self.knots[:, None]
        self.along = prior.amplitude**2 * prior.along_axis(places)
        curves = residuals.coordinates
        self.across = np.empty((len(curves), len(curves)), np.float32)
        for start in range(0, len(curves), _CURVES_AT_ONCE):
            some = slice(start, start + _CURVES_AT_ONCE)
            self.across[some] = prior.between_curves(curves[some], curves) + 1e-12
        pairs = knot_weights(prior.axis, self.knots, residuals.position)
        cells = np.column_stack([residuals.curve * len(self.knots) + knot for knot, _ in pairs])
        weights = np.column_stack([weight for _, weight in pairs])
        self.interpolation = sparse.csr_array(
            (weights.ravel(), cells.ravel(), np.arange(0, cells.size + 1, len(pairs))),
            shape=(len(cells), len(curves) * len(self.knots)),
        )

    def layer(self, alpha: Array) -> Layer:
        """Turn a weight per row into a weight per curve and knot."""
        weights = (alpha @ self.interpolation).reshape(-1, len(self.knots)) @ self.along
        return Layer(self.prior.axis, self.knots, self.prior.across, weights)

    def times(self, vector: Array) -> Array:
        """Multiply a vector by the covariance."""
        on_grid = self.across @ self.layer(vector).weights.astype(np.float32)
        return np.asarray(self.interpolation @ on_grid.ravel())


def fit_correction(residuals: Residuals, hyperparameters: Hyperparameters) -> tuple[tuple[Layer, ...], bool]:
    """The posterior mean with outliers discounted, and whether its solver converged."""
    layers = [_Covariance(residuals, prior) for prior in hyperparameters.priors]
    noise = hyperparameters.noise_variance(np.column_stack(residuals.position.shares))
    near = _earlier_neighbours(residuals, hyperparameters)
    local = _local_covariance(residuals, layers, near)

    extra = np.zeros(len(noise))
    for _ in range(2):
        root = _inverse_root(local, near, noise + extra)
        variance = 1 / (root**2).sum(axis=0)
        left_out = (root @ residuals.values) @ root * variance
        extra = outlier_variance(left_out, np.maximum(variance - extra, noise))
    noise += extra
    root = _inverse_root(local, near, noise)

    def times_covariance(vector: Array) -> Array:
        return np.asarray(sum(layer.times(vector) for layer in layers) + noise * vector)

    size = (len(noise), len(noise))
    alpha, steps_spent = cg(
        LinearOperator(size, times_covariance, dtype=float),
        residuals.values,
        atol=TOLERANCE * len(noise) ** 0.5,
        maxiter=MAX_STEPS,
        M=LinearOperator(size, lambda vector: (root @ vector) @ root, dtype=float),
    )
    return tuple(layer.layer(alpha) for layer in layers), steps_spent == 0  # SciPy counts them on failure


def _knots(octaves: Array) -> Array:
    """The measured places and their midpoints if they are few, and an even spread otherwise."""
    knots = np.unique(octaves)
    if len(knots) > MAX_KNOTS:
        return np.linspace(knots[0], knots[-1], int(np.clip(3 * np.ptp(knots), 8, MAX_KNOTS)))
    if len(knots) == 1:
        return np.append(knots, knots + 1)
    if 2 * len(knots) <= MAX_KNOTS:
        knots = np.union1d(knots, (knots[1:] + knots[:-1]) / 2)
    return knots


def _earlier_neighbours(residuals: Residuals, hyperparameters: Hyperparameters) -> Array:
    """For each row: itself, then its nearest rows among those before it in a fixed shuffle; -1 pads."""
    columns = [(residuals.coordinates * hyperparameters.relevance)[residuals.curve]]
    for axis in ("size", "load"):
        priors = [prior for prior in hyperparameters.priors if prior.axis == axis]
        relevance = sum(prior.amplitude**2 / prior.along / 3 for prior in priors)
        columns.append(residuals.position.on(axis) * relevance)
    points = np.column_stack(columns)
    order = np.random.default_rng(0).permutation(len(points))
    near = np.full((len(points), NEIGHBOURS + 1), -1)
    near[:, 0] = np.arange(len(points))
    start = 1
    while start < len(points):
        rows = order[start : start + 1 + start // 6]
        count = min(start, NEIGHBOURS)
        tree = KDTree(points[order[:start]], balanced_tree=False, compact_nodes=False)
        _, nearest = tree.query(points[rows], range(1, count + 1), eps=0.5)
        near[rows, 1 : count + 1] = order[nearest]
        start += len(rows)
    return near


def _local_covariance(residuals: Residuals, layers: list[_Covariance], near: Array) -> Array:
    """The covariance among each row's neighbours."""
    curve = residuals.curve[near]
    pairs = curve[:, :, None] * len(residuals.coordinates) + curve[:, None, :]
    local = np.zeros(pairs.shape, np.float32)
    for layer in layers:
        prior = layer.prior
        along = prior.along_axis(residuals.position.on(prior.axis)[near], np.float32)
        local += np.float32(prior.amplitude**2) * layer.across.take(pairs) * along
    exists = near >= 0
    return np.where(exists[:, :, None] & exists[:, None, :], local, 0)


def _inverse_root(local: Array, near: Array, noise: Array) -> sparse.csr_array:
    """A sparse R for which RᵀR is close to the inverse covariance."""
    width = near.shape[1]
    covariance = local.astype(float)
    covariance[:, range(width), range(width)] += noise[near]
    column = np.linalg.solve(covariance, np.eye(width)[:, :1])[:, :, 0]
    entries = (column / np.sqrt(column[:, :1])).ravel()
    starts = np.arange(0, near.size + 1, width)
    return sparse.csr_array((entries, np.maximum(near, 0).ravel(), starts), shape=(len(near), len(near)))
