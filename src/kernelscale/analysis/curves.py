"""Follow one shape: find it in a table, list the measurements on its curve, and sweep the estimate along it.

A *curve* is a set of shapes that differ only in one column, usually the number of tokens.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale.checks import check_whole
from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError, choices
from kernelscale.estimator import Estimator
from kernelscale.kernels import Family, Shape, recognise
from kernelscale.labels import alike, find_label, select
from kernelscale.measurements import is_usable
from kernelscale.measurements.shapes import shape_columns


class Nearest(NamedTuple):
    """What `nearest_shape` returns.

    Attributes:
        shape: Every column with its value.
        changes: For each column that had to change, the value wanted and the value used.

    >>> import kernelscale as ks
    >>> nearest_shape(ks.load("mla_bmm"), {"num_heads": 100}).note
    'The table lacks the shape asked for, ...: num_heads = 128 in place of 100.'
    """

    shape: dict[str, Any]
    changes: dict[str, tuple[Any, Any]]

    @property
    def note(self) -> str:
        """One plain-text sentence on what changed, or "" if nothing did."""
        swaps = [f"{column} = {used} in place of {wanted}" for column, (wanted, used) in self.changes.items()]
        opening = "The table lacks the shape asked for, so this follows the nearest measured one"
        return f"{opening}: {'; '.join(swaps)}." if swaps else ""


def nearest_shape(table: pd.DataFrame, wanted: Mapping[str, Any], *, keep_size: bool = True) -> Nearest:
    """The measured shape nearest to `wanted`, with every column filled in.

    The size along the curve stays as wanted, measured or not. Columns that `wanted` leaves out take
    the values of the best-measured curve.

    Args:
        table: A DataFrame, such as `load` returns.
        wanted: Some of its columns with their values.
        keep_size: False moves the size to a measured one too.

    >>> import kernelscale as ks
    >>> found = nearest_shape(ks.load("mla_bmm"), {"bmm_dtype": "bf16", "num_heads": 100, "num_tokens": 300})
    >>> found.changes, found.shape["bmm_dtype"], found.shape["num_tokens"]
    ({'num_heads': (100, 128)}, 'float16', 300)
    """
    family = recognise(table)
    rows = shape_columns(table[is_usable(table)], family)
    _check_names(table, family, wanted)
    _check_rows(rows)
    changes: dict[str, tuple[Any, Any]] = {}
    for column in (column for column in family.text_columns if column in wanted):
        present = list(rows[column].value_counts().index)
        label = find_label(wanted[column], present)
        if label is None:
            label = _nearest_label(str(wanted[column]), present)
            changes[column] = wanted[column], label
        rows = rows[rows[column] == label]
    numbers = {c: check_whole(c, wanted[c], family.least(c)) for c in family.number_columns if c in wanted}
    along = _longest(rows, family)
    # Settle the model first, so that a near batch size never outweighs the right architecture.
    model_columns = [column for column in numbers if column not in (*family.sizes, along)]
    for columns in (model_columns, [column for column in numbers if column != along]):
        distance = np.abs(np.log((rows[columns] + 0.5) / [numbers[c] + 0.5 for c in columns])).sum(axis=1)
        rows = rows[distance == distance.min()]
    curve = rows.groupby([column for column in rows if column != along]).ngroup()
    rows = rows[curve == curve.value_counts().idxmax()].sort_values(along)
    size = numbers.get(along, rows[along].median())
    row = int(np.argmin(np.abs(np.log((rows[along] + 0.5) / (size + 0.5)))))
    shape = {str(column): value for column, value in rows.iloc[[row]].to_dict("records")[0].items()}
    if keep_size and along in numbers:
        shape[along] = numbers[along]
    return Nearest(shape, changes | {c: (v, shape[c]) for c, v in numbers.items() if v != shape[c]})


def size_column(table: pd.DataFrame) -> str:
    """The column that varies along a table's curves. Where kernels differ in that, select one first.

    >>> import kernelscale as ks
    >>> size_column(ks.load("prefill_attention"))
    'isl'
    """
    _check_rows(table)
    family = recognise(table)
    return _longest(shape_columns(table, family), family)


def measured_curve(table: pd.DataFrame, shape: Mapping[str, Any], along: str | None = None) -> pd.DataFrame:
    """The table's rows that match `shape` in everything but `along`, by default the size. There may be none.

    Leave a column out of `shape` to get one curve for each of its values.

    Args:
        table: A DataFrame, such as `load` returns.
        shape: Some of its columns with their values.
        along: The column that varies; by default, the curve's size.

    >>> import kernelscale as ks
    >>> shape = {"op_name": "mla_gen_pre", "bmm_dtype": "bf16", "num_heads": 128, "num_tokens": 300}
    >>> measured_curve(ks.load("mla_bmm"), shape).num_tokens.tolist()[:3]
    [1, 2, 4]
    """
    family = recognise(table)
    _check_names(table, family, shape)
    labels = {c: shape[c] for c in family.text_columns if c in shape and c in table}
    rows = select(table[is_usable(table)], labels)
    along = _checked(family, along) if along else size_column(rows)
    for column in family.number_columns:
        if column in shape and column in rows and column != along:
            rows = rows[rows[column] == shape[column]]
    return rows.sort_values(along, kind="stable")


def sweep(
    model: Estimator,
    shape: Mapping[str, Any],
    along: str | None = None,
    *,
    values: Iterable[int] | None = None,
    beyond: float = 4,
    level: float = 0.9,
) -> pd.DataFrame:
    """Estimate `shape` at many values of one column, by default its size.

    The first column is `along`; those of `predict` and `details` follow. Unless `values` are given, a size
    runs densely to `beyond` times the curve's largest measurement, and passes through every measurement;
    any other column takes those of the table's values that the shape can run with.

    Args:
        model: What `fit` returns.
        shape: The table's columns with their values. That of `along` may be left out.
        along: The column that varies; by default, the curve's size.
        values: The values of `along` to estimate.
        beyond: How far a size runs, as a multiple of the largest measured.
        level: The probability that each interval should hold.

    >>> import kernelscale as ks
    >>> shape = {"op_name": "mla_gen_pre", "bmm_dtype": "bf16", "num_heads": 128}
    >>> sweep(ks.cached_fit("mla_bmm"), shape, values=[256, 300, 10**6]).basis.tolist()
    ['measured', 'interpolated', 'extrapolated']
    """
    family = model.family
    along = _checked(family, along) if along else _default_along(model, shape)
    fixed = {column: value for column, value in shape.items() if column != along}
    if {*fixed, along} >= set(family.sizes):  # a total that follows from the sizes would go stale
        fixed = {c: v for c, v in fixed.items() if c in family.number_columns or c not in family.derived}

    def at(points: Iterable[int]) -> pd.DataFrame:
        shapes = pd.DataFrame({along: list(points)}).assign(**fixed)
        answers = model.predict(shapes, level=level, warn=False)
        return shapes[[along]].join(answers).join(model.details(shapes).drop(columns="latency_ms"))

    if values is not None:
        return at(values)
    known = at(_runnable(model, fixed, along))
    if along not in family.sizes and along not in model.kernels[0].layout.swept:
        return known
    measured = known[along][known.measured_ms.notna()]
    span = measured if len(measured) > 1 else known[along]
    largest = max(span.max() * beyond, shape.get(along, 1), 1)
    dense = np.geomspace(max(min(span.min(), shape.get(along, np.inf)), 1), largest, 150)
    return at(np.union1d(dense.round().astype(int), measured[measured > 0]))


def _check_names(table: pd.DataFrame, family: Family, shape: Mapping[str, Any]) -> None:
    for column in shape:
        if column not in (*family.columns, *family.derived, *family.ignored, *table.columns):
            raise KernelscaleError(
                f"{column!r} is not a column of this table. {choices(column, family.columns)}"
            )


def _check_rows(rows: pd.DataFrame) -> None:
    if rows.empty:
        raise KernelscaleError("The table has no row with a positive latency. Check the filter that made it.")


def _checked(family: Family, along: str) -> str:
    if along not in family.number_columns:
        raise KernelscaleError(f"A curve cannot run along {along!r}. {choices(along, family.number_columns)}")
    return along


def _nearest_label(wanted: str, present: list[str]) -> str:
    """The one that is spelt most like it, or else the first."""
    spellings = {canonical(label): label for label in present}
    close = get_close_matches(canonical(wanted), spellings, n=1, cutoff=0.45)
    return spellings[close[0]] if close else present[0]


def _longest(shapes: pd.DataFrame, family: Family) -> str:
    labels = Shape(**{column: shapes[column].iloc[0] for column in family.text_columns})
    return max(family.swept_columns(labels), key=lambda column: shapes[column].nunique())


def _default_along(model: Estimator, shape: Mapping[str, Any]) -> str:
    for kernel in model.kernels:
        labels = kernel.layout.labels.items()
        if all(alike(shape.get(column, label), [label]) for column, label in labels):
            return max(
                kernel.layout.swept,
                key=lambda column: shape.get(column, np.inf if column in model.family.sizes else 0),
            )
    return model.family.sizes[0]  # `predict` will say which label is wrong


def _runnable(model: Estimator, fixed: Mapping[str, Any], along: str) -> list[int]:
    """The values of `along` that were measured anywhere in the table and suit the rest of the shape."""
    values: set[int] = set()
    for kernel in model.kernels:
        support, layout = kernel.support, kernel.layout
        columns = dict(zip(layout.fixed, support.fixed.T, strict=True))
        rest = sum(fixed.get(column, 0) for column in layout.swept)
        values.update(np.unique(columns.get(along, support.size - rest)).astype(int).tolist())
    runnable = []
    for value in sorted(values):
        with suppress(KernelscaleError):
            model.estimate(**fixed, **{along: value})
            runnable.append(value)
    return runnable or sorted(values)  # if none runs, `predict` says why
