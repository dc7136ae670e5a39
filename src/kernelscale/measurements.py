"""From a table as it was loaded to rows that can be fitted: one stack, valid latencies, each shape once."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.carried import RESULT_COLUMNS
from kernelscale.devices import TYPICAL_DEVICE, Device, find_device
from kernelscale.dtypes import known_precision
from kernelscale.errors import KernelscaleError, warn
from kernelscale.kernels import Family, Shape, recognise
from kernelscale.kernels.base import Array
from kernelscale.labels import UNSPECIFIED, as_label, select
from kernelscale.shapes import as_numbers, complete
from kernelscale.tables import Source, Table, load, read_table
from kernelscale.units import suspect_unit

STACK_COLUMNS = ("device", "framework", "version")
_LEFT_OUT = "rows without a positive latency were left out."


@dataclass(frozen=True)
class Measurements:
    """A table ready to fit. Internal functions pass these on, and only public ones give their warnings.

    Attributes:
        family: The kind of kernel.
        rows: The family's columns and `latency`, sorted, with each shape once.
        stack: The GPU, framework and version, as far as the table names them.
        other_columns: The table's remaining columns, which a shape may carry.
        notes: What was left out, combined or assumed.
        constants: The value of each other column that has only one.
        ignored_values: The values of each column that never reaches the kernel.
        reading: The reader's warning, if it had one.
    """

    family: Family
    rows: pd.DataFrame
    stack: dict[str, str]
    other_columns: tuple[str, ...]
    notes: tuple[str, ...]
    constants: dict[str, str] = field(default_factory=dict)
    ignored_values: dict[str, list[str]] = field(default_factory=dict)
    reading: tuple[str, ...] = ()

    @property
    def device(self) -> Device | None:
        """The GPU's peaks, if they are known."""
        return find_device(self.stack.get("device", ""))

    @property
    def table(self) -> pd.DataFrame:
        """The rows with their stack, as `load` would give them."""
        table = self.rows.assign(**self.stack)
        table.attrs["family"] = self.family.name
        return table

    @property
    def checksum(self) -> str:
        """The SHA-256 of the rows, whatever their order or file format was."""
        hashes = pd.util.hash_pandas_object(self.rows, index=False)
        return hashlib.sha256(hashes.to_numpy().tobytes()).hexdigest()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a public function warns of."""
        return (*self.reading, *to_warn_of(self.notes))

    def with_rows(self, rows: pd.DataFrame) -> "Measurements":
        """Other rows of the same family and stack, each shape once."""
        return replace(self, rows=rows)


def to_warn_of(notes: tuple[str, ...]) -> tuple[str, ...]:
    """All notes but the count of invalid rows, whose lines the reader's warning names."""
    return tuple(note for note in notes if not note.endswith(_LEFT_OUT))


def prepare(table: Source, family: str | None = None, **only: Any) -> Measurements:
    """Load a table and make it ready to fit, keeping the rows that `only` selects.

    >>> ready = prepare("mla_bmm", bmm_dtype="bf16")
    >>> len(ready.rows), ready.stack["device"]
    (424, 'NVIDIA H200')
    """
    measurements = read_measurements(table, family, only)
    warn(*measurements.warnings)
    return measurements


def read_measurements(
    source: Source, family: str | None = None, only: Mapping[str, Any] | None = None
) -> Measurements:
    """`prepare`, without giving the warnings."""
    return check_measurements(read_table(source, family=family), only)


def check_measurements(table: Table, only: Mapping[str, Any] | None = None) -> Measurements:
    """`read_measurements` for a table that was read already."""
    family = table.family
    frame = select(table.frame, only or {})
    stack = stack_of(frame)
    usable = is_usable(frame)
    notes = [] if usable.all() else [f"{(~usable).sum():,} {_LEFT_OUT}"]
    frame = frame[usable]
    rows = shape_columns(frame, family).assign(latency=frame.latency.to_numpy(float))
    combined = rows.groupby(list(family.columns)).latency.median().reset_index()
    combined.attrs["family"] = family.name  # the labels that were filled in would not tell
    others = other_columns(frame, family)
    notes += _unfamiliar_dtypes(combined, family)
    if family.assumptions:
        kernels = each_kernel(combined, family)
        notes += dict.fromkeys(note for shape, _ in kernels for note in family.assumptions(shape))
    notes += unit_notes(rows, family, stack.get("device", ""))
    if len(combined) < len(rows):
        notes.append(_repeats_note(rows, others, family))
    return Measurements(
        family=family,
        rows=combined,
        stack=stack,
        other_columns=tuple(others.columns),
        notes=tuple(notes),
        constants=_constants(others),
        ignored_values={
            c: sorted({*map(as_label, others[c].tolist())}) for c in family.ignored if c in others
        },
        reading=table.warnings,
    )


def unit_notes(rows: pd.DataFrame, family: Family, device: str) -> list[str]:
    """A message if the `latency` of many of these checked rows seems to be in another unit."""
    peaks = find_device(device) or TYPICAL_DEVICE
    ideal_ms = np.empty(len(rows))
    for shape, positions in each_kernel(rows, family):
        ideal_ms[positions] = family.ideal_ms(shape, peaks)
    return suspect_unit(rows.latency.to_numpy(), ideal_ms, number_curves(rows, family, by_labels=True))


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
    shapes = pd.DataFrame(dict.fromkeys(family.text_columns, UNSPECIFIED), index=table.index)
    for column in (column for column in family.text_columns if column in table):
        shapes[column] = table[column].fillna(UNSPECIFIED).astype(str)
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


def number_curves(shapes: pd.DataFrame, family: Family, *, by_labels: bool = False) -> Array:
    """Number the curves of what `shape_columns` returns, in the order of the columns' values.

    Unless `by_labels` is set, a curve holds all its dtypes and backends, since those tend to move together.

    >>> rows = prepare("mamba2", phase="generation").rows  # its decode curves run along the batch
    >>> int(number_curves(rows, recognise(rows)).max()) + 1
    4
    """
    columns = list(family.columns if by_labels else family.number_columns)
    fixed = shapes[columns].reset_index(drop=True)
    for shape, rows in each_kernel(shapes, family):
        fixed.loc[rows, list(family.swept_columns(shape))] = -1
    return fixed.groupby(columns).ngroup().to_numpy()


def whole_curves(
    rows: pd.DataFrame, family: Family, most: int, generator: np.random.Generator
) -> pd.DataFrame:
    """Up to `most` of these checked rows, as whole curves drawn at random."""
    curve = number_curves(rows, family)
    order = generator.permutation(curve.max() + 1)
    return rows[np.isin(curve, order[np.bincount(curve)[order].cumsum() <= most])]


def work(table: Source, family: str | None = None) -> pd.DataFrame:
    """Each row's `size` along its curve, and its `flops` and `bytes` from first principles.

    >>> work(pd.DataFrame({"num_tokens": [1], "num_heads": [1], "bmm_dtype": "bf16"})).loc[0].to_dict()
    {'size': 1.0, 'flops': 131072.0, 'bytes': 132352.0}
    """
    frame = table if isinstance(table, pd.DataFrame) else load(table, family=family)
    kind = recognise(frame, family)
    counted = np.empty((3, len(frame)))
    for shape, rows in each_kernel(shape_columns(frame, kind), kind):
        for column, values in zip(counted, (kind.size_of(shape), *kind.work(shape)), strict=True):
            column[rows] = values
    return pd.DataFrame(counted.T, index=frame.index, columns=["size", "flops", "bytes"])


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


def other_columns(table: pd.DataFrame, family: Family) -> pd.DataFrame:
    """What describes no shape. A common name that the reader copied is the same column as its copy."""
    copied = [
        alias
        for alias, column in family.aliases.items()
        if alias in table and column in table and table[alias].tolist() == table[column].tolist()
    ]
    return table.drop(columns=[*family.columns, "latency", *copied], errors="ignore").rename(columns=str)


def _constants(others: pd.DataFrame) -> dict[str, str]:
    constants = {}
    for column, values in others.drop(columns=[*RESULT_COLUMNS, *STACK_COLUMNS], errors="ignore").items():
        if len(values) and values.notna().all() and values.astype(str).nunique() == 1:
            constants[str(column)] = as_label(values.iloc[0])
    return {column: value for column, value in constants.items() if value}


def _repeats_note(rows: pd.DataFrame, others: pd.DataFrame, family: Family) -> str:
    shape = rows.groupby(list(family.columns)).ngroup().to_numpy()
    repeats = rows.latency.groupby(shape)
    ratios = (repeats.max() / repeats.min())[repeats.size() > 1]
    note = (
        f"{len(ratios):,} shapes are measured more than once, up to {ratios.max():.2f} times apart. "
        "Each counts once, at its median; `audit` lists the rows that conflict."
    )
    return " ".join([note, *separating_notes(others, shape, family)])


def separating_notes(others: pd.DataFrame, shape: Array, family: Family) -> list[str]:
    """A message that names the columns in which repeats of a `shape` differ, if there are any."""
    harmless = [*RESULT_COLUMNS, *STACK_COLUMNS, *family.ignored, *family.columns]
    values = others.drop(columns=harmless, errors="ignore").astype(str).fillna("")
    most_values = values.groupby(shape).nunique().max()
    names = [str(column) for column in most_values.index[most_values > 1]]
    if not names:
        return []
    example = f"{names[0]}={values[names[0]].iloc[0]}"
    note = (
        f"The repeats differ in {', '.join(names)}, which the fit does not tell apart. If that changes "
        f"the kernel, fit one value at a time, as with --only {example!r}."
    )
    return [note]
