"""Which shapes a kernel could run. The checks take one shape or a column of many."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from kernelscale.checks import as_number, is_whole, whole_range
from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Family, Number, Shape

Rows: TypeAlias = "pd.Index[Any] | None"  # the labels of many shapes, or None for one


def as_numbers(values: "pd.Series[Any]") -> Number:
    """A numeric column as floats."""
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        return values.to_numpy(float, na_value=np.nan)
    numbers = np.empty(len(values))
    for position, (row, value) in enumerate(values.items()):
        try:
            numbers[position] = as_number(str(values.name), value)
        except KernelscaleError as error:
            raise KernelscaleError(f"Row {row}: {error}") from None
    return numbers


def complete(
    family: Family, given: Mapping[str, Any], defaults: Mapping[str, float], rows: Rows = None
) -> dict[str, Number]:
    """Fill in the numbers that follow from others or from `defaults`, and refuse what no kernel could run.

    `given` holds labels as text and numbers as floats, or as arrays whose `rows` are named in messages.

    >>> from kernelscale.kernels import find_family
    >>> complete(find_family("mla_bmm"), {"num_tokens": 0.0}, {"num_heads": 16})
    Traceback (most recent call last):
    kernelscale.errors.KernelscaleError: num_tokens=0 cannot run: use a whole number from 1 to 2^40.
    """
    shape = Shape(**given)
    known = vars(shape)
    _check_whole(family, shape, [column for column in family.number_columns if column in known], rows)
    if missing := [column for column in family.number_columns if column not in known]:
        _fill_in(family, shape, missing, defaults)
        _check_whole(family, shape, missing, rows)
    for rule in family.rules:
        _require(rule.holds(shape), shape, rule.columns, rule.advice, rows)
    for column, follows in family.derived.items():
        if column in given and column not in family.number_columns:
            advice = "it contradicts the other columns, from which it follows; leave it out"
            _require(follows(shape) == given[column], shape, (column,), advice, rows)
    if rows is None:
        return {column: known[column] for column in family.number_columns}
    return {column: np.broadcast_to(known[column], len(rows)) for column in family.number_columns}


def _fill_in(family: Family, shape: Shape, missing: list[str], defaults: Mapping[str, float]) -> None:
    """What follows from the given columns goes before a default, and the rest may follow from a default."""
    known = vars(shape)
    _derive(family, shape, missing)
    known.update({c: float(defaults[c]) for c in missing if c not in known and c in defaults})
    _derive(family, shape, missing)
    if lacking := [column for column in missing if column not in known]:
        raise KernelscaleError(
            f"The shape lacks {', '.join(lacking)}. The {family.name} family's columns are "
            f"{', '.join(family.columns)}; one may be left out only if the table has a single value for it."
        )


def _derive(family: Family, shape: Shape, columns: list[str]) -> None:
    for column in columns:
        if column in family.derived and not hasattr(shape, column):
            with suppress(AttributeError):  # what it follows from is missing too
                setattr(shape, column, family.derived[column](shape))


def _check_whole(family: Family, shape: Shape, columns: list[str], rows: Rows) -> None:
    for column in columns:
        least = family.least(column)
        holds = is_whole(getattr(shape, column), least)
        if holds is not True:
            _require(holds, shape, (column,), f"use {whole_range(least)}", rows)


def _require(holds: Number, shape: Shape, columns: tuple[str, ...], advice: str, rows: Rows) -> None:
    if holds is True or np.all(holds):
        return
    first, *others = np.flatnonzero(~np.broadcast_to(holds, 1 if rows is None else len(rows))).tolist()
    words = []
    for column in columns:
        value = getattr(shape, column)
        value = value[first] if np.ndim(value) else value
        words.append(f"{column}={value!r}" if isinstance(value, str) else f"{column}={value:.15g}")
    where = "" if rows is None else f"Row {rows[first]}: "
    more = f" At least {len(others):,} more rows have the same fault." if others else ""
    raise KernelscaleError(f"{where}{' with '.join(words)} cannot run: {advice}.{more}")
