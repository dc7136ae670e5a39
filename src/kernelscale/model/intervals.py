"""Prediction intervals: an expected miss that grows with distance, times a calibrated multiple."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Number
from kernelscale.model.correction import Array
from kernelscale.model.kernel import Answer

# Multiples are stored on an even grid of -log(1 - level), on which an exponential tail is a straight line.
TAIL_GRID = np.linspace(0, 14, 141)


def risks(answer: Answer) -> list[Number]:
    """The things that make a miss likelier, each at least zero."""
    reach = answer.beyond**0.75
    return [
        answer.overhead_share,
        answer.memory_share,
        answer.compute_share,
        answer.roughness,
        answer.gap / (1 + answer.gap / 2),
        reach,
        # While overhead still shows, the table has not revealed the rate that will rule further out.
        reach * answer.overhead_share,
        reach * answer.novelty,
        reach * answer.apart**0.5,
        answer.apart**0.5,
        answer.basis == 3,
        answer.novelty,
    ]


@dataclass(frozen=True)
class Intervals:
    """Turns an answer's distance from the data into an interval.

    Attributes:
        prices: The expected absolute log error per unit of each of the `risks`.
        multiples: For each basis, the multiple of the expected error that holds each level of `TAIL_GRID`.
    """

    prices: tuple[float, ...]
    multiples: Array

    def stretch(self, answer: Answer, level: float) -> Number:
        """The factor from the estimate up to the interval's high end, and down to its low end."""
        expected = sum(price * risk for price, risk in zip(self.prices, risks(answer), strict=True))
        return np.exp(self._multiples_at(level)[answer.basis] * expected)

    @cached_property
    def _seen(self) -> dict[float, Array]:
        return {}

    def _multiples_at(self, level: float) -> Array:
        if level not in self._seen:
            self._seen[level] = np.array([np.interp(-np.log1p(-level), TAIL_GRID, m) for m in self.multiples])
        return self._seen[level]


def check_level(level: float) -> None:
    """Refuse a level that is not a probability."""
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise KernelscaleError(f"level={level!r} is not between 0 and 1. For a 90% interval, use level=0.9.")
