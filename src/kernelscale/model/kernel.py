"""The fitted model of one kernel: its law, the correction to it, and where it was measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from kernelscale.kernels.base import Number, Shape
from kernelscale.model.correction import Array, Layer
from kernelscale.model.curves import Layout, number_rows
from kernelscale.model.law import Law
from kernelscale.model.support import Distance, Support, Surroundings

_PAIRS_AT_ONCE = 500_000  # of asked and measured curves; bounds the memory


class Answer(NamedTuple):
    """What a kernel's model says about shapes, before an interval is put around it."""

    latency_ms: Number
    law_ms: Number
    overhead_share: Number
    memory_share: Number
    compute_share: Number
    basis: Number
    gap: Number
    beyond: Number
    apart: Number
    measured_ms: Number
    roughness: Number
    novelty: Number

    @classmethod
    def from_rows(cls, answers: Array) -> "Answer":
        """Name the rows of what `KernelModel.answer` returns."""
        answer = cls(*answers)
        return answer._replace(basis=answer.basis.astype(np.intp))


class _Prepared(NamedTuple):
    profiles: list[Array]
    around: Surroundings


@dataclass(frozen=True)
class KernelModel:
    """Estimates for one combination of a family's labels.

    Attributes:
        layout: The kernel's labels and columns.
        law: The scaling law.
        layers: The correction to it; none for the law alone.
        anchors: The coordinates of the curves that carry the correction's weights.
        support: The measurements.
        roughness: For each measured curve, how much its residuals change from one size to the next.
        largest_shares: The most that overhead, memory and compute made up of any measurement. A shape
            with more is in a regime that the table barely shows.
    """

    layout: Layout
    law: Law
    layers: tuple[Layer, ...]
    anchors: Array
    support: Support
    roughness: Array
    largest_shares: tuple[float, ...]

    def answer_one(self, condition: int, numbers: Mapping[str, float]) -> Answer:
        """Answer for one shape, remembering its curve for the next call."""
        prepared = self._prepare_one(condition, *[numbers[column] for column in self.layout.fixed])
        return self._answer(self.layout.shape(condition, numbers), prepared, 0)

    def answer(self, condition: int, numbers: Mapping[str, Array]) -> Array:
        """Answer for many shapes: a row for each field of `Answer`, a column for each shape."""
        rows, fixed = len(numbers[self.layout.swept[0]]), [numbers[column] for column in self.layout.fixed]
        curve, first = number_rows(fixed, rows)
        distinct = np.array([column[first] for column in fixed]).reshape(len(fixed), len(first)).T
        answers = np.empty((len(Answer._fields), rows))
        step = max(1, _PAIRS_AT_ONCE // len(self.support.models))
        for start in range(0, len(distinct), step):
            part = slice(None) if len(distinct) <= step else (curve >= start) & (curve < start + step)
            shape = self.layout.shape(condition, {name: values[part] for name, values in numbers.items()})
            prepared = self._prepare(condition, distinct[start : start + step])
            for field, values in zip(
                answers, self._answer(shape, prepared, curve[part] - start), strict=True
            ):
                field[part] = values
        return answers

    @cached_property
    def _prepare_one(self) -> Callable[..., _Prepared]:
        return lru_cache(maxsize=4096)(lambda condition, *fixed: self._prepare(condition, np.array([fixed])))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_prepare_one"}

    def _prepare(self, condition: int, fixed: Array) -> _Prepared:
        curves = self.layout.curves(condition, fixed)
        # Outside the measured curves the correction holds its last value, and the law alone moves.
        inside = np.clip(curves.coordinates, self.anchors.min(axis=0), self.anchors.max(axis=0))
        profiles = [layer.profiles(inside, self.anchors) for layer in self.layers]
        return _Prepared(profiles, self.support.surroundings(*curves))

    def _answer(self, shape: Shape, prepared: _Prepared, curve: Number) -> Answer:
        law_ms, position = self.layout.locate(self.law, shape)
        layers = zip(self.layers, prepared.profiles, strict=True)
        correction = sum(layer.value(profiles, curve, position) for layer, profiles in layers)
        distance: Distance = self.support.distance(prepared.around, curve, self.layout.family.size_of(shape))
        overhead, memory, compute = position.shares
        excesses = [share - most for share, most in zip(position.shares, self.largest_shares, strict=True)]
        novelty = sum(excess * (excess > 0) for excess in excesses) + 1 / len(self.support.size)
        roughness = self.roughness[prepared.around.nearest[curve]]
        latency_ms = law_ms * np.exp(correction)
        return Answer(latency_ms, law_ms, overhead, memory, compute, *distance, roughness, novelty)
