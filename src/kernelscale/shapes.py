"""Which shapes a kernel could run. The checks take one shape or a column of many."""

from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Family, Number, Shape

LARGEST = 2.0**40  # far above any real dimension, and low enough that no count overflows


def as_number(column: str, value: object) -> float:
    """One value of a numeric column. Digits given as text count.

    >>> as_number("topk", "8")
    8.0
    """
    if type(value) is int and abs(value) < LARGEST:
        return float(value)
    if isinstance(value, Real | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return float(value)
    way_out = "For many shapes, use predict." if np.ndim(value) else "Give a whole number."  # type: ignore[arg-type]
    raise KernelscaleError(f"{column}={value!r:.60} is not a number. {way_out}")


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
    family: Family, given: Mapping[str, Any], usual: Mapping[str, float], rows: "pd.Index[Any] | None" = None
) -> dict[str, Number]:
    """Fill in the numbers that follow from others or from `usual`, and refuse what no kernel could run.

    `given` holds labels as text and numbers as floats, or as arrays whose `rows` are named in messages.

    >>> from kernelscale.kernels import find_family
    >>> complete(find_family("mla_bmm"), {"num_tokens": 0.0}, {"num_heads": 16})
    Traceback (most recent call last):
    kernelscale.errors.KernelscaleError: num_tokens=0 cannot run: use a whole number from 1 to 2^40.
    """
    shape = Shape(**given)
    known = vars(shape)
    _check_whole(family, shape, [c for c in family.number_columns if c in known], rows)
    if missing := [column for column in family.number_columns if column not in known]:
        for column in missing:
            _derive(family, shape, column)
        known.update({c: float(usual[c]) for c in missing if c not in known and c in usual})
        for column in missing:
            _derive(family, shape, column)
        if lacking := [column for column in missing if column not in known]:
            raise KernelscaleError(
                f"The shape lacks {', '.join(lacking)}. The {family.name} family's columns are "
                f"{', '.join(family.text_columns + family.number_columns)}; one may be left out only if the "
                "table has a single value for it."
            )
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


def _derive(family: Family, shape: Shape, column: str) -> None:
    if column in family.derived and not hasattr(shape, column):
        with suppress(AttributeError):  # what it follows from is missing too
            setattr(shape, column, family.derived[column](shape))


def _check_whole(family: Family, shape: Shape, columns: list[str], rows: "pd.Index[Any] | None") -> None:
    for column in columns:
        value, least = getattr(shape, column), int(column not in family.may_be_zero)
        is_whole = value.is_integer() if isinstance(value, float) else np.floor(value) == value
        holds = (value >= least) & (value <= LARGEST) & is_whole
        if holds is not True:
            _require(holds, shape, (column,), f"use a whole number from {least} to 2^40", rows)


def _require(
    holds: Number, shape: Shape, columns: tuple[str, ...], advice: str, rows: "pd.Index[Any] | None"
) -> None:
    if holds is True or np.all(holds):
        return
    broken = np.flatnonzero(~np.broadcast_to(holds, 1 if rows is None else len(rows)))
    values = [getattr(shape, column) for column in columns]
    values = [value[broken[0]] if np.ndim(value) else value for value in values]
    shown = [repr(value) if isinstance(value, str) else f"{value:.15g}" for value in values]
    what = " with ".join(f"{column}={value}" for column, value in zip(columns, shown, strict=True))
    where = "" if rows is None else f"Row {rows[broken[0]]}: "
    others = f" At least {len(broken) - 1:,} more rows have the same fault." if len(broken) > 1 else ""
    raise KernelscaleError(f"{where}{what} cannot run: {advice}.{others}")
