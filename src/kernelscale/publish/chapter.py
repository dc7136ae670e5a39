"""What a kernel chapter stands on: a table, its fit, and the shape that is followed through it.

The sections that chapters share are in `sections`, their rules of thumb in `thumb`, and wording in `phrases`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from kernelscale.analysis.curves import nearest_shape
from kernelscale.analysis.pairs import paired
from kernelscale.cache import find_fit
from kernelscale.devices import RATE_UNITS
from kernelscale.errors import KernelscaleError
from kernelscale.estimator import Estimate, Estimator
from kernelscale.kernels import Family, Shape, find_family
from kernelscale.labels import find_label
from kernelscale.measurements import read_measurements, work
from kernelscale.publish.prose import duration, text
from kernelscale.tables import BUNDLED, Source


class Roofline(NamedTuple):
    """One shape's work, and the rates at which the GPU could do it at best."""

    bytes: float
    flops: float
    tb_per_s: float
    tflops: float

    @property
    def memory_ms(self) -> float:
        """The time to move the bytes."""
        return RATE_UNITS["byte"][1] * self.bytes / self.tb_per_s

    @property
    def compute_ms(self) -> float:
        """The time to do the arithmetic."""
        return RATE_UNITS["FLOP"][1] * self.flops / self.tflops

    @property
    def ideal_ms(self) -> float:
        """The time if the two overlap perfectly."""
        return max(self.memory_ms, self.compute_ms)


@dataclass(frozen=True, eq=False)
class Chapter:
    """A table and one shape in it. Methods take `changes` to that shape, as column names and values.

    Attributes:
        rows: The family's columns, `latency`, `flops` and `bytes`, with each shape once.
        model: The table's estimator.
        shape: The shape followed, with every column.
        note: Markdown that says how that shape differs from the one asked for, or "".
        is_bundled: Whether this is the book's own table, whose collector the chapter describes.
        only: What selects the rows that `model` was fitted to. It is empty if they all were.
    """

    rows: pd.DataFrame
    model: Estimator
    shape: dict[str, Any]
    note: str
    is_bundled: bool
    only: dict[str, Any] = field(default_factory=dict)

    @property
    def family(self) -> Family:
        """The kind of kernel."""
        return self.model.family

    @property
    def gpu(self) -> str:
        """The GPU's name, as Markdown to follow "the"."""
        return text(self.model.stack.get("device", "GPU").removeprefix("NVIDIA "))

    @cached_property
    def kernel_rows(self) -> pd.DataFrame:
        """The rows that share the shape's labels, and so its law, and that the law was fitted to."""
        free = (*self.family.conditions, *self.family.number_columns)
        return self.like(*(column for column in free if column not in self.only))

    def follow(self, **changes: Any) -> "Chapter":
        """The same table, following the measured shape that is nearest after these changes."""
        nearest = nearest_shape(self.rows.drop(columns=["flops", "bytes"]), self._wanted(changes))
        return replace(self, shape=nearest.shape, note=text(nearest.note))

    def label(self, column: str, wanted: str) -> str | None:
        """The table's spelling of a label, or None if the table lacks it."""
        label: str | None = find_label(wanted, self.rows[column].unique())
        return label

    def like(self, *free: str, **changes: Any) -> pd.DataFrame:
        """The rows that match the shape in all but the `free` columns. There may be none."""
        fixed = {c: value for c, value in self.variant(**changes).items() if c not in free}
        return self.rows[(self.rows[list(fixed)] == pd.Series(fixed, dtype=object)).all(axis=1)]

    def variant(self, **changes: Any) -> dict[str, Any]:
        """The changed shape. A label that never occurs with a changed one gives way to one that does."""
        shape, rows = self.shape | changes, self.rows
        if changes.keys().isdisjoint(self.family.text_columns):
            return shape
        for column in sorted(self.family.text_columns, key=lambda column: column not in changes):
            present = list(rows[column].value_counts().index)
            label = find_label(shape[column], present)
            if label is None and column in changes:
                return shape  # the estimator refuses it, and lists the labels
            shape[column] = present[0] if label is None else label
            rows = rows[rows[column] == shape[column]]
        return shape

    def at(self, **changes: Any) -> Estimate:
        """The estimate."""
        return self.model.estimate(**self.variant(**changes))

    def time_ms(self, **changes: Any) -> float:
        """The measurement if there is one, and otherwise the estimate."""
        found = self.at(**changes)
        return found.measured_ms or found.latency_ms

    def headline(self) -> str:
        """`time_ms` for a title, which has room only to say whether it is an estimate."""
        return ("" if self.at().measured_ms else "an estimated ") + duration(self.time_ms())

    def quote(self, **changes: Any) -> str:
        """`time_ms` for prose, with where it comes from."""
        found = self.at(**changes)
        if found.measured_ms:
            return f"{duration(found.measured_ms)} (measured)"
        interval = f"90% interval {duration(found.low_ms)} to {duration(found.high_ms)}"
        return f"{duration(found.latency_ms)} ({found.basis}; {interval})"

    def roofline(self, **changes: Any) -> Roofline:
        """The work at the GPU's peaks or, if they are unknown, at the best rates in the table."""
        device, rows = self.model.device, self.rows
        variant = self.variant(**changes)
        shape = Shape(**variant | {column: float(variant[column]) for column in self.family.number_columns})
        counted = self.family.work(shape)
        if device:
            rates = device.peak_rate("byte"), device.peak_rate("FLOP", self.family.dtype_of(shape))
        else:
            rates = (rows.bytes / rows.latency).max() / 1e9, (rows.flops / rows.latency).max() / 1e9
        return Roofline(float(counted.bytes), float(counted.flops), *rates)

    def pairs(self, first: Mapping[str, Any], second: Mapping[str, Any]) -> pd.DataFrame:
        """The table's shapes that were measured both ways. See `paired`."""
        return paired(self.rows, first, second)

    def _wanted(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        labels = {c: changes[c] for c in self.family.text_columns if c in changes}
        return (self.variant(**labels) if self.shape else {}) | dict(changes)


def open_chapter(
    table: Source, family: str | Sequence[str], *, fit_like: Sequence[str] = (), **wanted: Any
) -> Chapter:
    """Load and fit a table of this family, and follow `wanted`, or the nearest shape that was measured.

    With several families, the table may hold any of them. To save time on a large table, only the rows that
    match the shape in the columns `fit_like` are fitted.

    >>> chapter = open_chapter("mla_bmm", "mla_bmm", bmm_dtype="bf16", num_heads=100, num_tokens=300)
    >>> chapter.shape["num_heads"], chapter.at().basis, chapter.gpu
    (128, 'interpolated', 'H200')
    """
    families = [family] if isinstance(family, str) else family
    ready = read_measurements(table)  # `show_source` gives its notes as prose
    if ready.family not in map(find_family, families):
        raise KernelscaleError(
            f"This chapter needs a table of {' or '.join(families)}, but that one holds "
            f"{ready.family.name}. Run that family's chapter, or give another table."
        )
    nearest = nearest_shape(ready.rows, wanted)
    only = {column: nearest.shape[column] for column in fit_like if ready.rows[column].nunique() > 1}
    model = find_fit(table, **only).estimator
    rows = ready.rows.join(work(ready.rows, ready.family.name)[["flops", "bytes"]])
    rows.attrs["family"] = ready.family.name
    is_bundled = isinstance(table, str) and table in BUNDLED
    return Chapter(rows, model, nearest.shape, text(nearest.note), is_bundled, only)
