"""What a kernel family declares, and the small pieces of arithmetic that families share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from kernelscale.devices import UNKNOWN_CHIP, Chip, Device

# A shape has one attribute per column. Labels are strings. Numbers are floats or NumPy arrays,
# so that one formula serves a single estimate and a million rows.
Shape = SimpleNamespace
Number = Any
Array = NDArray[Any]
Bound = Literal["overhead", "memory", "compute", "unknown"]
BOUNDS: tuple[Bound, ...] = ("overhead", "memory", "compute")


class Term(NamedTuple):
    """One cost in a law: a count from first principles, times a fitted coefficient.

    Attributes:
        name: Its key in what the family's `counts` returns.
        bound: "overhead", "memory" or "compute".
        unit: What is counted: "call", "byte", "FLOP", or any other thing, which costs nanoseconds each.
        formula: The count, as people should read it.
        roofline: The name of its roofline. Terms without one add up.
        side: Within a roofline, terms on one side add up. The sides overlap in time, so the slowest sets the
            pace.
        extra: Marks a cost that a kernel may not have at all: it is taken to be small until the data show it.
        dtype: The precision of the term's arithmetic, or the label that holds it, where that is not the
            family's.

    >>> Term("math", "compute", "FLOP", "2·m·n·k", roofline="core", side="compute").unit
    'FLOP'
    """

    name: str
    bound: Bound
    unit: str
    formula: str
    roofline: str = ""
    side: str = ""
    extra: bool = False
    dtype: str = ""


class Rule(NamedTuple):
    """A condition that every runnable shape meets.

    Attributes:
        columns: Those that it reads.
        holds: Given a `Shape`, whether it can run.
        advice: What to tell a user whose shape cannot.

    >>> even = Rule(("hidden",), lambda s: s.hidden % 2 == 0, "hidden must be even")
    >>> even.holds(Shape(hidden=4097))
    False
    """

    columns: tuple[str, ...]
    holds: Callable[[Shape], Number]
    advice: str


class Work(NamedTuple):
    """The arithmetic in `flops` and the memory traffic in `bytes` of one call. A multiply-add is 2 FLOPs.

    >>> m, n, k = 1, 4096, 4096
    >>> gemm = Work(flops=2 * m * n * k, bytes=2 * (m * k + n * k + m * n))
    >>> round(gemm.flops / gemm.bytes, 2)
    1.0
    """

    flops: Number
    bytes: Number


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Everything that the package knows about one kind of kernel.

    Attributes:
        name: The name used in `family=` and in saved estimators.
        title: The name in prose.
        labels: Text columns that select an implementation. Each combination gets its own law.
        dimensions: Whole-number columns that make up a shape.
        sizes: The dimensions that change from request to request; the first is the one swept.
            The others describe the model and its parallel split.
        architecture: The dimensions that name a model, left out together in the `unseen` hold-out.
        terms: The costs that the law may hold.
        counts: A shape's count for each term. A term left out does not apply to that kernel.
        work: FLOPs and bytes of a shape.
        coordinates: Positive numbers that say which curves resemble each other.
        load: One number along which different curves show the same bumps, such as total bytes.
        padded_size: The size as the kernel's tiles round it, if it does. The correction follows this, so a
            size just past a tile learns from the larger sizes that it runs like.
        symbols: The notation of the terms' counts, for people.
        dtype: The label that sets the arithmetic's precision, if there is one.
        conditions: Text columns that enter the counts and share one law, such as routing.
        settings: Whole-number columns that most tables leave at a default.
        ignored: Columns that never reach the kernel.
        may_be_zero: Numeric columns for which 0 is valid.
        rules: Conditions on shapes, beyond being positive whole numbers.
        derived: Columns that follow from others. They may be left out, and are checked if given.
        sweep: Given the labels, the columns whose sum is the size along a curve. By default `sizes[0]`.
        matches: Tells this family from another with the same columns.
        least_work: Work that no implementation can avoid, where `work` is only an expectation.
        parts_us: Columns that add up to the latency, in microseconds. They stand in for a missing `latency`,
            and show when a plain `latency` is in microseconds too.
        unvaried_error: Given the GPU, the mean log error of doubling a column of the model that never varied,
            where that is larger than for most kernels.
        beyond_factor: The `beyond` hold-out trains up to the largest size divided by this.
        hints: For an ignored column that people expect to matter, what to do in its place.
        assumptions: Given the labels, what the counts take for granted. A fit warns of each.
        revision: Raise it when the counts, coordinates, load or columns change. A saved estimator records it,
            and opens only with the same revision.
        is_generic: Its columns were found in a table, and each kernel's terms are searched for. `counts` then
            gives the sizes, and `work` is NaN. Only `family="generic"` sets it.

    >>> def work(s):
    ...     return Work(flops=4 * s.tokens * s.hidden, bytes=4 * s.tokens * s.hidden)
    >>> Family(
    ...     name="rmsnorm", title="RMSNorm", labels=(),
    ...     dimensions=("tokens", "hidden"), sizes=("tokens",), architecture=("hidden",),
    ...     terms=(LAUNCH, Term("traffic", "memory", "byte", "4·T·H")),
    ...     counts=lambda s: {"launch": 1.0, "traffic": work(s).bytes}, work=work,
    ...     coordinates=lambda s: (s.hidden,), load=lambda s: s.tokens * s.hidden,
    ... )
    <kernel family rmsnorm>
    """

    name: str
    title: str
    labels: tuple[str, ...]
    dimensions: tuple[str, ...]
    sizes: tuple[str, ...]
    architecture: tuple[str, ...]
    terms: tuple[Term, ...]
    counts: Callable[[Shape], Mapping[str, Number]]
    work: Callable[[Shape], Work]
    coordinates: Callable[[Shape], tuple[Number, ...]]
    load: Callable[[Shape], Number]
    padded_size: Callable[[Shape], Number] | None = None
    symbols: str = ""
    dtype: str | None = None
    conditions: tuple[str, ...] = ()
    settings: Mapping[str, int] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    may_be_zero: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    derived: Mapping[str, Callable[[Shape], Any]] = field(default_factory=dict)
    sweep: Callable[[Shape], tuple[str, ...]] | None = None
    matches: Callable[[pd.DataFrame], bool] | None = None
    least_work: Callable[[Shape], Work] | None = None
    parts_us: tuple[str, ...] = ()
    unvaried_error: Callable[[Device | None], float] | None = None
    beyond_factor: int = 8
    hints: Mapping[str, str] = field(default_factory=dict)
    assumptions: Callable[[Shape], list[str]] | None = None
    revision: int = 1
    is_generic: bool = False

    @property
    def found_columns(self) -> dict[str, tuple[str, ...]]:
        """All that tells one generic family from another."""
        return {"sizes": self.sizes, "labels": self.labels, "may_be_zero": self.may_be_zero}

    @property
    def key(self) -> str:
        """What `family=` takes to mean exactly this family, whichever of a table's rows it is given with."""
        return f"{self.name} {json.dumps(self.found_columns)}" if self.is_generic else self.name

    @property
    def bounds(self) -> tuple[Bound, ...]:
        """The names of the three shares of a law's time."""
        return ("overhead", "unknown", "unknown") if self.is_generic else BOUNDS

    @cached_property
    def text_columns(self) -> tuple[str, ...]:
        """Labels, then conditions."""
        return self.labels + self.conditions

    @cached_property
    def number_columns(self) -> tuple[str, ...]:
        """Dimensions, then settings."""
        return self.dimensions + tuple(self.settings)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """All that make up a shape: text, then numbers."""
        return self.text_columns + self.number_columns

    @cached_property
    def aliases(self) -> Mapping[str, str]:
        """Names that people commonly use, each with the column that it stands for."""
        common = {"gpu": "device"}
        if self.dtype:
            common |= dict.fromkeys(("dtype", "precision"), self.dtype)
        if "kv_cache_dtype" in self.labels:
            common["kv_dtype"] = "kv_cache_dtype"
        if self.is_generic and "kernel_source" in self.labels:
            common["kernel"] = "kernel_source"
        return {name: column for name, column in common.items() if name not in self.columns}

    @property
    def is_built_in(self) -> bool:
        """Whether the family is part of the package, rather than registered from outside."""
        return self.counts.__module__.startswith("kernelscale.")

    def least(self, column: str) -> int:
        """The smallest value that a numeric column may have."""
        return 0 if column in self.may_be_zero else 1

    def dtype_of(self, shape: Shape) -> str:
        """The label that sets the precision of the shape's arithmetic."""
        return str(getattr(shape, self.dtype)) if self.dtype else "float16"

    def ideal_ms(self, shape: Shape, device: Device) -> Number:
        """The roofline at the device's peak rates: the longest of the arithmetic, the memory and the link."""
        work = self.work(shape)
        compute_ms = device.peak_ms(work.flops, "FLOP", self.dtype_of(shape))
        traffic_ms = np.maximum(
            device.peak_ms(work.bytes, "byte"), device.peak_ms(self.link_bytes(shape), "link byte")
        )
        return np.maximum(compute_ms, traffic_ms)

    def link_bytes(self, shape: Shape) -> Number:
        """What one GPU sends to the others."""
        links = [term.name for term in self.terms if term.unit == "link byte"]
        counts = self.counts(shape) if links else {}
        return sum(counts.get(name, 0) for name in links)

    def swept_columns(self, shape: Shape) -> tuple[str, ...]:
        """The columns that vary along one curve of the kernel that the shape's labels name."""
        return self.sweep(shape) if self.sweep else self.sizes[:1]

    def size_of(self, shape: Shape) -> Number:
        """The shape's position along its curve."""
        return sum(getattr(shape, column) for column in self.swept_columns(shape))

    def padded_size_of(self, shape: Shape) -> Number:
        """Where the correction sees the shape along its curve."""
        return (self.padded_size or self.size_of)(shape)

    def __repr__(self) -> str:
        return f"<kernel family {self.name}>"


LAUNCH = Term("launch", "overhead", "call", "1")


def on_chip(shape: Shape, chip: Chip) -> Shape:
    """The `shape` with the `chip` that it runs on, as a family's functions get it in a fit.

    >>> chip_of(on_chip(Shape(m=1), Chip(132, 50))).multiprocessors
    132
    """
    return Shape(**{"_chip": chip, **vars(shape)})


def chip_of(shape: Shape) -> Chip:
    """The chip that a `shape` runs on. Outside a fit it is unknown.

    >>> chip_of(Shape(m=1))
    Chip(multiprocessors=0, l2_mib=0)
    """
    return getattr(shape, "_chip", UNKNOWN_CHIP)


def l2_miss_share(shape: Shape, working_bytes: Number) -> Number:
    """The share of a repeated kernel's traffic that comes from memory, and not from the L2 cache.

    It rises steeply where the `working_bytes` pass four fifths of the cache. On an unknown chip it is 1.

    >>> [round(l2_miss_share(Shape(_chip=Chip(l2_mib=50)), mib * 2**20), 2) for mib in (20, 40, 80)]
    [0.0, 0.5, 1.0]
    """
    return 1 / (1 + (0.8 * chip_of(shape).l2_mib * 2**20 / working_bytes) ** 12.0)


def round_up(count: Number, multiple: Number) -> Number:
    """A `count` in whole tiles or waves of this `multiple`.

    >>> float(round_up(257, 128))
    384.0
    """
    return np.ceil(count / multiple) * multiple


def smooth_max(first: Number, second: Number) -> Number:
    """The larger of two positive numbers or arrays, `first` and `second`, with the corner rounded off.

    >>> round(smooth_max(128, 16)), round(smooth_max(128, 128)), round(smooth_max(128, 1024))
    (128, 140, 1024)
    """
    return (first**8.0 + second**8.0) ** 0.125


def smooth_min(first: Number, second: Number) -> Number:
    """The smaller of two positive numbers or arrays, `first` and `second`, with the corner rounded off.

    >>> round(smooth_min(128, 16))
    16
    """
    return first * second / smooth_max(first, second)


def all_in(table: pd.DataFrame, column: str, *values: object) -> bool:
    """Whether a column holds only these values. A table without the column does not object.

    >>> all_in(pd.DataFrame({"step": [0, 7]}), "step", 0), all_in(pd.DataFrame(), "step", 0)
    (False, True)
    """
    return column not in table or bool(table[column].isin(values).all())


def is_convolution(kernel_source: str) -> bool:
    """Whether a kernel of a recurrent layer is its convolution. Any other works on the state.

    >>> is_convolution("causal_conv1d_fn_qkv3"), is_convolution("flashkda_fwd")
    (True, False)
    """
    return "conv" in kernel_source.lower()
