"""What the law misses: a Gaussian process on its log residuals, stored as small look-up tables.

A curve is the set of shapes that differ only in size. The correction is a sum of layers. Each layer is a
piecewise-linear function of one axis, and similar curves get similar functions.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelscale.kernels.base import Number

Array = NDArray[Any]
REGIME = "regime"  # the one axis without knots: its columns are the law's terms


class Position(NamedTuple):
    """Where shapes lie on the layers' axes. `size` and `load` are in octaves.

    `shares` split the law's latency into overhead, memory and compute, and `parts` split it by term.
    """

    size: Number
    load: Number
    shares: list[Number]
    parts: list[Number]


@dataclass(frozen=True)
class Layer:
    """One component of the correction.

    Attributes:
        axis: "size", "load" or "regime".
        knots: Where the function may bend. It is level beyond the first and the last.
        lengths: How many octaves of each coordinate make two curves unlike.
        weights: A row for each measured curve, a column for each knot.
    """

    axis: str
    knots: Array
    lengths: Array
    weights: Array

    def profiles(self, coordinates: Array, measured: Array) -> Array:
        """The layer's value at each knot, for curves at these coordinates."""
        return np.asarray(similarity(coordinates / self.lengths, measured / self.lengths) @ self.weights)

    def value(self, profiles: Array, curve: Number, position: Position) -> Number:
        """The layer's value for shapes on the curves whose `profiles` are given."""
        pairs = knot_weights(self.axis, self.knots, position)
        return sum(profiles[curve, knot] * weight for knot, weight in pairs)


def knot_weights(axis: str, knots: Array, position: Position) -> list[tuple[Number, Number]]:
    """The knots around each position, with their weights.

    >>> np.round(knot_weights("size", np.array([0, 4]), Position(1, 0, [], [])), 2).tolist()
    [[0.0, 0.75], [1.0, 0.25]]
    """
    if axis == REGIME:
        return list(enumerate(position.parts))
    # Stopping a hair short of the last knot leaves every position a knot on its right.
    place = np.interp(getattr(position, axis), knots, np.arange(len(knots))) * (1 - 1e-15)
    left = place.astype(np.intp)
    return [(left, 1 + left - place), (left + 1, place - left)]


def squared_distances(first: Array, second: Array) -> Array:
    """Between each row of `first` and each row of `second`."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    return np.asarray(np.maximum(squares, 0, out=squares))


def similarity(first: Array, second: Array) -> Array:
    """The correlation of curves, from coordinates in units of their lengths."""
    return correlation(np.sqrt(squared_distances(first, second)))


def correlation(distances: Array) -> Array:
    """The Matérn 3/2 correlation at these distances, in units of the length."""
    return np.asarray((1 + distances) * np.exp(-distances))
