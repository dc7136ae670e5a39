"""Sort the shapes of one kernel into curves: sets of shapes that differ only in size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale.devices import RATE_UNITS, UNKNOWN_CHIP, Chip, Device
from kernelscale.kernels.base import Array, Family, Number, Shape, on_chip


class Curves(NamedTuple):
    """A row for each curve. See `Support` for the meaning of the fields."""

    models: Array
    batches: Array
    coordinates: Array


class Batch(NamedTuple):
    """Shapes sorted by curve: their numbers, each one's curve, and a row of `Layout.fixed` per curve."""

    numbers: Mapping[str, Array]
    curve: Array
    fixed: Array


@dataclass(frozen=True)
class Layout:
    """Which columns play which part for one kernel.

    Attributes:
        family: The kernel's family.
        labels: The kernel's value for each of the family's labels.
        conditions: Every combination of the family's conditions that the table has.
        chip: That of the table's GPU, for laws that count waves or cache misses.
    """

    family: Family
    labels: Mapping[str, str]
    conditions: Sequence[tuple[str, ...]]
    chip: Chip = UNKNOWN_CHIP

    @cached_property
    def swept(self) -> tuple[str, ...]:
        """The columns whose sum is the size."""
        return self.family.swept_columns(Shape(**self.labels))

    @cached_property
    def model_columns(self) -> list[str]:
        """The numbers that describe the model and its split."""
        varying = {*self.swept, *self.family.sizes}
        return [column for column in self.family.number_columns if column not in varying]

    @cached_property
    def fixed(self) -> list[str]:
        """Every number that stays fixed along a curve: the model's, then sizes such as the batch."""
        return self.model_columns + [column for column in self.family.sizes if column not in self.swept]

    def text(self, condition: int) -> dict[str, str]:
        """The kernel's labels, with one combination of conditions."""
        return {**self.labels, **dict(zip(self.family.conditions, self.conditions[condition], strict=True))}

    def shape(self, condition: int, numbers: Mapping[str, Number]) -> Shape:
        """Join numbers to `text`."""
        return on_chip(Shape(**self.text(condition), **numbers), self.chip)

    def distinct_curves(self, numbers: Mapping[str, Array]) -> tuple[Array, Array]:
        """Each shape's curve, numbered in order of appearance, and a row of `fixed` values for each curve."""
        columns = [numbers[column] for column in self.fixed]
        curve, first = _number_keys(_row_keys(columns, len(numbers[self.swept[0]])))
        fixed = np.array([column[first] for column in columns])
        return curve, fixed.reshape(len(columns), len(first)).T

    def distinct_shapes(self, numbers: Mapping[str, Array]) -> tuple[Array, Batch]:
        """Each shape's place among the distinct ones, and those, by curve and then by size.

        In that order, each look-up of a size starts where the last one ended, which is much faster.
        """
        curve, fixed = self.distinct_curves(numbers)
        rows = len(curve)
        # With the row as the last digit, a plain sort does the work of an argsort in a third of the time.
        keys = _row_keys([curve, *(numbers[column] for column in self.swept), np.arange(rows)], rows)
        shape, order = np.divmod(np.sort(keys), rows)
        is_first = np.diff(shape, prepend=-1) > 0
        first = order.compress(is_first)
        places = np.empty(rows, np.intp)
        places[order] = is_first.cumsum() - 1
        distinct = {column: values[first] for column, values in numbers.items()}
        return places, Batch(distinct, curve[first], fixed)

    def curves(self, condition: int, fixed: Array) -> Curves:
        """Describe curves from a row of `fixed` values each."""
        numbers = dict.fromkeys(self.swept, 1.0) | dict(zip(self.fixed, fixed.T, strict=True))
        places = self.family.coordinates(self.shape(condition, numbers))
        # Each condition after the first lies one octave away, in a direction of its own.
        coordinates = np.ones((len(fixed), len(places) + len(self.conditions) - 1))
        for column, place in enumerate(places):
            coordinates[:, column] = place
        if condition:
            coordinates[:, len(places) + condition - 1] = 2
        split = len(self.model_columns)
        models = np.column_stack([np.full(len(fixed), condition), fixed[:, :split]])
        return Curves(models, fixed[:, split:], np.log2(coordinates))

    def peaks_ms(self, device: Device | None) -> dict[str, float]:
        """The device's best time per unit that has a peak rate, by unit and by the term counted in it."""
        if device is None:
            return {}

        def peak_ms(unit: str, dtype: str | None) -> float:
            label = dtype or self.family.dtype or "float16"
            return float(device.peak_ms(1, unit, self.labels.get(label, label)))

        terms = [term for term in self.family.terms if term.unit in RATE_UNITS]
        by_term = {term.name: peak_ms(term.unit, term.dtype) for term in terms}
        return {unit: peak_ms(unit, None) for unit in RATE_UNITS} | by_term


def number_rows(columns: Sequence[Any], rows: int) -> tuple[Array, Array]:
    """Number the distinct rows in order of appearance. Return each row's number, and where each first is.

    >>> number_rows([np.array([5, 5, 7, 5]), np.array([1, 2, 1, 1])], 4)
    (array([0, 1, 2, 0]), array([0, 1, 2]))
    """
    numbers = np.zeros(rows, np.int64)
    combinations = 1
    for column in columns:
        codes, values = pd.factorize(column, use_na_sentinel=False)
        if combinations * len(values) > 2**62:
            numbers = pd.factorize(numbers)[0]
            combinations = rows
        numbers = numbers * len(values) + codes
        combinations *= len(values)
    return _number_keys(numbers)


def _row_keys(columns: Sequence[Array], rows: int) -> Array:
    """An integer for each row of whole numbers, with the columns as its digits. They sort like the rows.

    >>> _row_keys([np.array([5.0, 7.0, 5.0]), np.array([9.0, 0.0, 9.0])], 3)
    array([59, 70, 59])
    """
    keys = np.zeros(rows, np.int64)
    combinations = 1
    for column in columns:
        digits = column.astype(np.int64)
        base = int(digits.max(initial=0)) + 1
        if combinations * base > 2**62:
            keys, distinct = pd.factorize(keys, sort=True)
            combinations = len(distinct)
        keys *= base
        keys += digits
        combinations *= base
    return keys


def _number_keys(keys: Array) -> tuple[Array, Array]:
    numbers, distinct = pd.factorize(keys, size_hint=256)  # the default, one slot a row, outgrows the cache
    first = np.empty(len(distinct), np.intp)
    first[numbers[::-1]] = np.arange(len(keys))[::-1]
    return numbers, first
