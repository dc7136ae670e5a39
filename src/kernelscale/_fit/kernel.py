"""The fitted model of one kernel: its law, the correction to it, and where it was measured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from kernelscale._fit.elementwise import maximum, minimum, where
from kernelscale._fit.gp import Layer, Position
from kernelscale._fit.law import Law
from kernelscale._fit.layout import Batch, Layout
from kernelscale._fit.rivals import Rivals
from kernelscale._fit.support import Support, Surroundings, octaves
from kernelscale.kernels.base import Array, Number, Shape

# Of the correction and the intervals. A saved estimator keeps its own, so a change to how a fit is
# evaluated raises this, and leaves the old way in place for lower ones.
METHOD_REVISION = 2
_PAIRS_AT_ONCE = 150_000  # of asked and measured curves; few enough to stay in the processor's cache


class Answer(NamedTuple):
    """What a kernel's model says about shapes, before an interval is put around it.

    The fields from `basis` to `unvaried_size` are those of `Distance`. `roughness` is the nearest curve's.
    `novelty` is how far the shares exceed any that were measured, and `unidentified_share` is that of the
    law's `unidentified` terms. The last three are 0 unless the model has `rivals`: `above` is `beyond` unless
    the shape is smaller than the measured ones, and the others are the log ratios of the fastest and the
    slowest rival to the estimate.
    """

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
    unvaried_model: Number
    unvaried_batch: Number
    unvaried_size: Number
    roughness: Number
    novelty: Number
    unidentified_share: Number
    above: Number
    fastest_rival: Number
    slowest_rival: Number

    @property
    def bound(self) -> Number:
        """The position in `BOUNDS` of the largest share."""
        is_compute = (self.compute_share > self.overhead_share) & (self.compute_share > self.memory_share)
        return where(is_compute, 2, where(self.memory_share > self.overhead_share, 1, 0))

    @classmethod
    def from_rows(cls, answers: Array) -> "Answer":
        """Name the rows of what `KernelModel.answer` returns."""
        answer = cls(*answers)
        return answer._replace(basis=answer.basis.astype(np.intp))


class _Prepared(NamedTuple):
    profiles: list[tuple[Layer, Array]]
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
        revision: The `METHOD_REVISION` that it was fitted with.
        has_converged: Whether the correction's solver did.
        rivals: For a generic kernel with intervals, the other laws that fitted about as well.
    """

    layout: Layout
    law: Law
    layers: tuple[Layer, ...]
    anchors: Array
    support: Support
    roughness: Array
    largest_shares: tuple[float, ...]
    revision: int = METHOD_REVISION
    has_converged: bool = True
    rivals: Rivals | None = None

    def answer_one(self, condition: int, numbers: Mapping[str, float]) -> Answer:
        """Answer for one shape, remembering its curve for the next call."""
        prepared = self._prepare_one(condition, *[numbers[column] for column in self.layout.fixed])
        return self._answer(self.layout.shape(condition, numbers), prepared, 0)

    def answer(self, condition: int, numbers: Mapping[str, Array]) -> Array:
        """Answer for many shapes: a row for each field of `Answer`, a column for each shape."""
        places, batch = self.layout.distinct_shapes(numbers)
        return self.answer_batch(condition, batch)[:, places]

    def answer_batch(self, condition: int, batch: Batch) -> Array:
        """`answer`, for shapes that are sorted by curve."""
        numbers, curve, fixed = batch
        answers = np.empty((len(Answer._fields), len(curve)))
        step = max(1, _PAIRS_AT_ONCE // len(self.support.models))
        for start in range(0, len(fixed), step):
            rows = slice(*curve.searchsorted([start, start + step]))
            shape = self.layout.shape(condition, {name: values[rows] for name, values in numbers.items()})
            if len(fixed) == 1:
                prepared = self._prepare_one(condition, *fixed[0].tolist())
            else:
                prepared = self._prepare(condition, fixed[start : start + step])
            answer = self._answer(shape, prepared, curve[rows] - start)
            for field, values in zip(answers, answer, strict=True):
                field[rows] = values
        return answers

    @cached_property
    def _prepare_one(self) -> Callable[..., _Prepared]:
        return lru_cache(maxsize=4096)(lambda condition, *fixed: self._prepare(condition, np.array([fixed])))

    @cached_property
    def _layers_by_knots(self) -> list[list[Layer]]:
        """Layers with the same knots add up to one, which saves each shape a look-up."""
        groups: dict[tuple[str, bytes], list[Layer]] = {}
        for layer in self.layers:
            groups.setdefault((layer.axis, layer.knots.tobytes()), []).append(layer)
        return list(groups.values())

    @cached_property
    def _anchor_range(self) -> tuple[Array, Array]:
        return self.anchors.min(axis=0), self.anchors.max(axis=0)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_prepare_one"}

    def _prepare(self, condition: int, fixed: Array) -> _Prepared:
        curves = self.layout.curves(condition, fixed)
        # Outside the measured curves the correction holds its last value, and the law alone moves.
        inside = np.clip(curves.coordinates, *self._anchor_range)
        profiles = [
            (layers[0], np.sum([layer.profiles(inside, self.anchors) for layer in layers], axis=0))
            for layers in self._layers_by_knots
        ]
        return _Prepared(profiles, self.support.surroundings(curves, settle_ties=self.revision > 1))

    def _answer(self, shape: Shape, prepared: _Prepared, curve: Number) -> Answer:
        family = self.layout.family
        size = family.size_of(shape)
        counts = family.counts(shape)
        law_ms, shares, term_shares = self.law.latency_and_shares(counts)
        place = octaves(size)
        padded = octaves(family.padded_size(shape)) if family.padded_size else place
        position = Position(padded, np.log2(family.load(shape)), shares, term_shares)
        correction = sum(layer.value(profiles, curve, position) for layer, profiles in prepared.profiles)
        excesses = [
            maximum(share - most, 0.0) for share, most in zip(shares, self.largest_shares, strict=True)
        ]
        distance = self.support.distance(prepared.around, curve, size, place)
        return Answer._make(
            (
                law_ms * np.exp(correction),
                law_ms,
                *shares,
                *distance,
                self.roughness[prepared.around.nearest[curve]],
                sum(excesses) + 1 / len(self.support.size),
                sum(term_shares[term] for term in self.law.unidentified),
                *self._against_rivals(counts, law_ms, distance.beyond),
            )
        )

    def _against_rivals(
        self, sizes: Mapping[str, Number], law_ms: Number, beyond: Number
    ) -> tuple[Number, ...]:
        """The correction settles the level at the edge of the data, so only growth from there is compared."""
        if self.rivals is None:
            return 0.0, 0.0, 0.0
        own_growth = np.log(law_ms / self.law.latency_ms(self.rivals.nearest(sizes)))
        growth = self.rivals.growth(sizes)
        return (
            where(own_growth < -1e-9, 0.0, beyond),
            minimum(growth.min(axis=-1) - own_growth, 0.0),
            maximum(growth.max(axis=-1) - own_growth, 0.0),
        )
