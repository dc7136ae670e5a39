"""From a table as it was loaded to rows that can be fitted: one stack, valid latencies, each shape once."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.dtypes import canonical, known_precision
from kernelscale.errors import KernelscaleError, KernelscaleWarning, choices
from kernelscale.kernels import Family, Shape, recognise
from kernelscale.shapes import as_numbers, complete
from kernelscale.tables import Source, load

STACK_COLUMNS = ("device", "framework", "version")
UNSPECIFIED = "unspecified"  # stands for a label whose column a hand-made table lacks


@dataclass(frozen=True)
class Measurements:
    """A table ready to fit.

    Attributes:
        family: The kind of kernel.
        rows: The family's columns and `latency`, sorted, with each shape once.
        stack: The GPU, framework and version, as far as the table names them.
        other_columns: The table's remaining columns, which a shape may carry.
        notes: What was left out, combined or assumed.
    """

    family: Family
    rows: pd.DataFrame
    stack: dict[str, str]
    other_columns: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def checksum(self) -> str:
        """The SHA-256 of the rows, whatever their order or file format was."""
        return hashlib.sha256(
            pd.util.hash_pandas_object(self.rows, index=False).to_numpy().tobytes()
        ).hexdigest()


def prepare(table: Source, family: str | None = None, **only: Any) -> Measurements:
    """Load a table and make it ready to fit, keeping the rows that `only` selects.

    >>> ready = prepare("mla_bmm", bmm_dtype="bf16")
    >>> len(ready.rows), ready.stack["device"]
    (424, 'NVIDIA H200')
    """
    frame = load(table, family=family)
    kind = recognise(frame, family)
    frame = select(frame, only)
    stack, usable = stack_of(frame), is_usable(frame)
    notes = [] if usable.all() else [f"{(~usable).sum():,} rows without a positive latency were left out."]
    frame = frame[usable]
    rows = shape_columns(frame, kind).assign(latency=frame.latency.to_numpy(float))
    repeats = rows.groupby(list(kind.text_columns + kind.number_columns)).latency
    combined = repeats.median().reset_index()
    combined.attrs["family"] = kind.name  # the labels that were filled in would not tell
    remarks = _unfamiliar_dtypes(combined, kind)
    if len(combined) < len(rows):
        ratios = (repeats.max() / repeats.min())[repeats.size() > 1]
        remarks.append(
            f"{len(ratios):,} shapes are measured more than once, up to {ratios.max():.2f} times apart. "
            "Each counts once, at its median; `audit` lists the rows that conflict."
        )
    for remark in remarks:
        warnings.warn(remark, KernelscaleWarning, stacklevel=3)
    others = tuple(str(column) for column in frame.columns if column not in combined)
    return Measurements(kind, combined, stack, others, (*notes, *remarks))


def select(table: pd.DataFrame, only: Mapping[str, Any]) -> pd.DataFrame:
    """The rows in which each named column has the given value, or one of a list of values.

    >>> len(select(load("mla_bmm"), {"num_heads": [8, 16], "op_name": "mla_gen_pre"}))
    100
    """
    for column, wanted in only.items():
        if column not in table:
            raise KernelscaleError(f"The table has no column {column!r}. {choices(column, table.columns)}")
        present, kept = table[column].drop_duplicates().tolist(), []
        for value in wanted if isinstance(wanted, list | tuple | set) else [wanted]:
            matching = [one for one in present if canonical(str(one)) == canonical(str(value))]
            if not matching:
                raise KernelscaleError(f"No row has {column}={value!r}. {choices(value, present[:40])}")
            kept += matching
        table = table[table[column].isin(kept)]
    return table


def stack_of(table: pd.DataFrame) -> dict[str, str]:
    """The table's one GPU, framework and version. Several are refused, because no fit may pool them.

    >>> stack_of(load("moe"))["version"]
    '0.12.0'
    """
    stack = {}
    for column in (column for column in STACK_COLUMNS if column in table):
        values = sorted(map(str, table[column].drop_duplicates().fillna(UNSPECIFIED)))
        if len({value.lower() for value in values}) > 1:
            raise KernelscaleError(
                f"The table mixes {len(values)} values of {column}: {', '.join(values)}. "
                f"They are never pooled. Pick one, with {column}={values[0]!r} in Python "
                f"or --only '{column}={values[0]}' in a command."
            )
        if values:
            stack[column] = values[0]
    return stack


def is_usable(table: pd.DataFrame) -> Any:
    """Which rows have a positive, finite latency."""
    latency_ms = table.latency.to_numpy(float, na_value=np.nan)
    return np.isfinite(latency_ms) & (latency_ms > 0)


def shape_columns(table: pd.DataFrame, family: Family) -> pd.DataFrame:
    """The family's columns, checked, with defaults for absent labels and settings. Keeps the index."""
    text = {
        c: table[c].fillna(UNSPECIFIED).astype(str) if c in table else UNSPECIFIED
        for c in family.text_columns
    }
    shapes = pd.DataFrame(text, index=table.index)
    given = {column: as_numbers(table[column]) for column in family.number_columns if column in table}
    numbers = {column: np.empty(len(table), np.int64) for column in family.number_columns}
    for labels, rows in _text_groups(shapes, family):
        part = labels | {column: values[rows] for column, values in given.items()}
        for column, values in complete(family, part, family.settings, table.index[rows]).items():
            numbers[column][rows] = values
    return shapes.assign(**numbers)


def each_kernel(shapes: pd.DataFrame, family: Family) -> Iterator[tuple[Shape, Any]]:
    """Split what `shape_columns` returns by its labels, into shapes of arrays and their rows' positions."""
    numbers = {column: shapes[column].to_numpy(float) for column in family.number_columns}
    for labels, rows in _text_groups(shapes, family):
        yield Shape(**labels, **{column: values[rows] for column, values in numbers.items()}), rows


def work(table: Source, family: str | None = None) -> pd.DataFrame:
    """Each row's `size` along its curve, and its `flops` and `bytes` from first principles.

    >>> work(pd.DataFrame({"num_tokens": [1], "num_heads": [1], "bmm_dtype": "bf16"})).loc[0].to_dict()
    {'size': 1.0, 'flops': 131072.0, 'bytes': 132352.0}
    """
    frame = table if isinstance(table, pd.DataFrame) else load(table, family=family)
    kind, found = recognise(frame, family), np.empty((3, len(frame)))
    for shape, rows in each_kernel(shape_columns(frame, kind), kind):
        for column, values in zip(found, (kind.size_of(shape), *kind.work(shape)), strict=True):
            column[rows] = values
    return pd.DataFrame(found.T, index=frame.index, columns=["size", "flops", "bytes"])


def _text_groups(shapes: pd.DataFrame, family: Family) -> Iterator[tuple[dict[str, Any], Any]]:
    for rows in shapes.groupby(list(family.text_columns)).indices.values():
        yield {column: shapes[column].iloc[rows[0]] for column in family.text_columns}, rows


def _unfamiliar_dtypes(rows: pd.DataFrame, family: Family) -> list[str]:
    labels = rows[family.dtype].unique() if family.dtype else []
    return [
        f"{family.dtype}={label!r} names no known precision, so bytes are counted as for 16 bits. "
        "Estimates are hardly affected, but the law's bandwidths may be."
        for label in labels
        if known_precision(label) is None and label != UNSPECIFIED
    ]
