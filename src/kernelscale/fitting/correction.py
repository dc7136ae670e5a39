"""Solve for the correction's weights, in time that grows about linearly with the rows."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial import KDTree

from kernelscale.fitting.smoothness import LAYERS, Residuals, Smoothness, outlier_variance
from kernelscale.model.correction import REGIME, Array, Layer, correlation, knot_weights, similarity

MAX_KNOTS = 80
NEIGHBOURS = 14
MAX_STEPS = 1000  # of the solver; dense tables of 30,000 rows a kernel need about 150


class _Covariance:
    """One layer's covariance between rows: a matrix over curves, times a matrix over knots."""

    def __init__(self, residuals: Residuals, smoothness: Smoothness, layer: int) -> None:
        self.axis, self.lengths = LAYERS[layer][0], smoothness.across[layer]
        if self.axis == REGIME:
            terms = len(residuals.position.parts)
            self.knots, along = np.arange(float(terms)), np.eye(terms)
        else:
            self.knots = _knots(getattr(residuals.position, self.axis))
            along = correlation(np.abs(self.knots[:, None] - self.knots) / smoothness.along[layer])
        self.along = smoothness.amplitudes[layer] ** 2 * along
        scaled = residuals.coordinates / self.lengths
        self.across = np.empty((len(scaled), len(scaled)), np.float32)
        for start in range(0, len(scaled), 256):
            self.across[start : start + 256] = similarity(scaled[start : start + 256], scaled) + 1e-12
        pairs = knot_weights(self.axis, self.knots, residuals.position)
        cells = np.column_stack([residuals.curve * len(self.knots) + knot for knot, _ in pairs])
        weights = np.column_stack([weight for _, weight in pairs])
        self.spread = sparse.csr_array(
            (weights.ravel(), cells.ravel(), np.arange(0, cells.size + 1, len(pairs))),
            shape=(len(cells), len(scaled) * len(self.knots)),
        )

    def weights(self, solved: Array) -> Array:
        """Turn a weight per row into a weight per curve and knot."""
        return np.asarray((solved @ self.spread).reshape(-1, len(self.knots)) @ self.along)

    def times(self, vector: Array) -> Array:
        """Multiply a vector by the covariance, without ever forming it."""
        return np.asarray(self.spread @ (self.across @ self.weights(vector).astype(np.float32)).ravel())


def fit_correction(residuals: Residuals, smoothness: Smoothness) -> tuple[Layer, ...]:
    """The posterior mean of the Gaussian process, with outliers discounted."""
    layers = [_Covariance(residuals, smoothness, layer) for layer in range(len(LAYERS))]
    noise = smoothness.noise_variance(np.column_stack(residuals.position.shares))
    near = _earlier_neighbours(residuals, smoothness)
    local = _local_covariance(residuals, smoothness, layers, near)

    extra = np.zeros(len(noise))
    for _ in range(2):
        root = _inverse_root(local, near, noise + extra)
        variance = 1 / (root**2).sum(axis=0)
        surprise = (root @ residuals.values) @ root * variance
        extra = outlier_variance(surprise, np.maximum(variance - extra, noise))
    noise += extra
    root = _inverse_root(local, near, noise)

    size = (len(noise), len(noise))
    covariance = LinearOperator(
        size, lambda v: sum(layer.times(v) for layer in layers) + noise * v, dtype=float
    )
    guide = LinearOperator(size, lambda v: (root @ v) @ root, dtype=float)
    solved, _ = cg(covariance, residuals.values, atol=6e-4 * len(noise) ** 0.5, maxiter=MAX_STEPS, M=guide)
    return tuple(Layer(layer.axis, layer.knots, layer.lengths, layer.weights(solved)) for layer in layers)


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


def _earlier_neighbours(residuals: Residuals, smoothness: Smoothness) -> Array:
    """For each row: itself, then its nearest rows among those before it in a fixed shuffle; -1 pads."""
    variance = smoothness.amplitudes**2
    steepness = {"size": 0.0, "load": 0.0, REGIME: 0.0}
    for (axis, *_), rate in zip(LAYERS, variance / smoothness.along / 3, strict=True):
        steepness[axis] += rate
    points = np.column_stack(
        [
            (residuals.coordinates * (variance @ (1 / smoothness.across)))[residuals.curve],
            residuals.position.size * steepness["size"],
            residuals.position.load * steepness["load"],
        ]
    )
    order = np.random.default_rng(0).permutation(len(points))
    near = np.full((len(points), NEIGHBOURS + 1), -1)
    near[:, 0] = np.arange(len(points))
    start = 1
    while start < len(points):
        rows, count = order[start : start + 1 + start // 6], min(start, NEIGHBOURS)
        tree = KDTree(points[order[:start]], balanced_tree=False, compact_nodes=False)
        near[rows, 1 : count + 1] = order[tree.query(points[rows], range(1, count + 1), eps=0.5)[1]]
        start += len(rows)
    return near


def _local_covariance(
    residuals: Residuals, smoothness: Smoothness, layers: list[_Covariance], near: Array
) -> Array:
    """The covariance among each row's neighbours."""
    curve = residuals.curve[near]
    pairs = curve[:, :, None] * len(residuals.coordinates) + curve[:, None, :]
    local = np.zeros(pairs.shape, np.float32)
    for layer, amplitude, length in zip(layers, smoothness.amplitudes, smoothness.along, strict=True):
        if layer.axis == REGIME:
            parts = np.column_stack(residuals.position.parts).astype(np.float32)[near]
            along = parts @ parts.transpose(0, 2, 1)
        else:
            place = (getattr(residuals.position, layer.axis) / length).astype(np.float32)[near]
            along = correlation(np.abs(place[:, :, None] - place[:, None, :]))
        local += np.float32(amplitude**2) * layer.across.take(pairs) * along
    return np.asarray(local * ((near >= 0)[:, :, None] & (near >= 0)[:, None, :]))


def _inverse_root(local: Array, near: Array, noise: Array) -> sparse.csr_array:
    """A sparse R for which RᵀR is close to the inverse covariance (Vecchia's approximation)."""
    width = near.shape[1]
    covariance = local.astype(float)
    covariance[:, range(width), range(width)] += noise[near]
    column = np.linalg.solve(covariance, np.eye(width)[:, :1])[:, :, 0]
    entries = (column / np.sqrt(column[:, :1])).ravel()
    starts = np.arange(0, near.size + 1, width)
    return sparse.csr_array((entries, np.maximum(near, 0).ravel(), starts), shape=(len(near), len(near)))
