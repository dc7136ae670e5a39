"""Conformal prediction intervals, normalised by an expected error that grows with distance from the data.

    interval = estimate × exp(± q · Σ cᵢ·riskᵢ)

The sum is the expected absolute log error. q is a quantile of held-out errors divided by their expected ones,
kept for each basis. This is the residual-normalised score of MAPIE's documentation on conformity scores.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelscale._fit.kernel import Answer
from kernelscale._fit.support import Basis
from kernelscale.kernels.base import Array, Number

# Quantiles are stored on an even grid of -log(1 - level), on which an exponential tail is a straight line.
TAIL_GRID = np.linspace(0, 14, 141)


def risks(answer: Answer) -> list[Number]:
    """The things that make an error likelier, each at least zero."""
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
        answer.basis == Basis.TRANSFERRED,
        answer.novelty,
    ]


@dataclass(frozen=True)
class Intervals:
    """Turns an answer's distance from the data into an interval.

    Attributes:
        coefficients: The expected absolute log error per unit of each of the `risks`.
        quantiles: For each basis, the conformal quantile at each level of `TAIL_GRID`.
    """

    coefficients: tuple[float, ...]
    quantiles: Array

    def ends_ms(self, answer: Answer, level: float) -> tuple[Number, Number]:
        """The low and the high end."""
        expected = sum(c * risk for c, risk in zip(self.coefficients, risks(answer), strict=True))
        factor = np.exp(self._quantiles_at(level)[answer.basis] * expected)
        return answer.latency_ms / factor, answer.latency_ms * factor

    @cached_property
    def _by_level(self) -> dict[float, Array]:
        return {}

    def _quantiles_at(self, level: float) -> Array:
        if level not in self._by_level:
            tail = -np.log1p(-level)
            self._by_level[level] = np.array([np.interp(tail, TAIL_GRID, row) for row in self.quantiles])
        return self._by_level[level]
