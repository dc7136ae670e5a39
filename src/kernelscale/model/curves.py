"""Sort the shapes of one kernel into curves: sets of shapes that differ only in size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Family, Number, Shape
from kernelscale.model.correction import Array, Position
from kernelscale.model.law import Law
from kernelscale.model.support import octaves


class Curves(NamedTuple):
    """A row for each curve. See `Support` for the meaning of the fields."""

    models: Array
    batches: Array
    coordinates: Array


@dataclass(frozen=True)
class Layout:
    """Which columns play which part for one kernel.

    Attributes:
        family: The kernel's family.
        labels: The kernel's value for each of the family's labels.
        conditions: Every combination of the family's conditions that the table has.
    """

    family: Family
    labels: Mapping[str, str]
    conditions: Sequence[tuple[str, ...]]

    @cached_property
    def swept(self) -> tuple[str, ...]:
        """The columns whose sum is the size."""
        return self.family.swept_columns(Shape(**self.labels))

    @cached_property
    def batch_columns(self) -> list[str]:
        """The sizes that stay fixed along a curve."""
        return [column for column in self.family.sizes if column not in self.swept]

    @cached_property
    def fixed(self) -> list[str]:
        """Every number that stays fixed along a curve: the model's, then the batch's."""
        varying = {*self.swept, *self.family.sizes}
        return [c for c in self.family.number_columns if c not in varying] + self.batch_columns

    def shape(self, condition: int, numbers: Mapping[str, Number]) -> Shape:
        """Join numbers to the kernel's labels and one combination of conditions."""
        conditions = dict(zip(self.family.conditions, self.conditions[condition], strict=True))
        return Shape(**self.labels, **conditions, **numbers)

    def curves(self, condition: int, fixed: Array) -> Curves:
        """Describe curves from a row of `fixed` values each."""
        shape = self.shape(
            condition, dict.fromkeys(self.swept, 1.0) | dict(zip(self.fixed, fixed.T, strict=True))
        )
        places = self.family.coordinates(shape)
        coordinates = np.ones((len(fixed), len(places) + len(self.conditions) - 1))
        for column, place in enumerate(places):
            coordinates[:, column] = place
        if condition:
            coordinates[:, len(places) + condition - 1] = 2
        split = len(self.fixed) - len(self.batch_columns)
        models = np.column_stack([np.full(len(fixed), condition), fixed[:, :split]])
        return Curves(models, fixed[:, split:], np.log2(coordinates))

    def locate(self, law: Law, shape: Shape) -> tuple[Number, Position]:
        """The law's latency in milliseconds, and the shape's position on the correction's axes."""
        law_ms, *shares = law.latency_and_shares(self.family.counts(shape))
        return law_ms, Position(
            octaves(self.family.size_of(shape)), np.log2(self.family.load(shape)), *shares
        )


def number_rows(columns: Sequence[Array], rows: int) -> tuple[Array, Array]:
    """Number the distinct rows in order of appearance. Return each row's number, and where each first is.

    >>> number_rows([np.array([5, 5, 7, 5]), np.array([1, 2, 1, 1])], 4)
    (array([0, 1, 2, 0]), array([0, 1, 2]))
    """
    numbers, distinct = np.zeros(rows, np.int64), 1
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if distinct * len(values) > 2**62:
            numbers, distinct = pd.factorize(numbers)[0], rows
        numbers, distinct = numbers * len(values) + codes, distinct * len(values)
    numbers, seen = pd.factorize(numbers)
    first = np.empty(len(seen), np.intp)
    first[numbers[::-1]] = np.arange(rows)[::-1]
    return numbers, first
