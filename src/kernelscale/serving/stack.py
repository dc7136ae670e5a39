"""One GPU, framework and version of the collection, and the estimators of its tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kernelscale.cache import find_fit
from kernelscale.devices import Device, find_device
from kernelscale.dtypes import canonical, precision
from kernelscale.errors import KernelscaleError, choices
from kernelscale.estimator import Estimator
from kernelscale.labels import alike
from kernelscale.serving.precision import WIDE, stand_in
from kernelscale.tables import read_table
from kernelscale.tables.collection import data_folder, entries

_NEEDED = {"gemm", "prefill_attention", "decode_attention"}
# In a CUDA graph the smallest product takes 2 to 13 µs. A table that never gets below this timed the host.
_EAGER_MS = 0.04
_WEIGHT_COLUMNS = ("gemm_dtype", "moe_dtype", "gemm_type")
# On A100, large GEMMs with 4-bit and 8-bit weights take 0.36 and 0.55 of the 16-bit time at a few tokens.
_UNPACKING_SHARE = 0.1


class Source(NamedTuple):
    """An estimator, what to take off each of its answers, and what a reader should know about it.

    Where rows of another format stand in, `read_share` scales the part of their time that reads memory.
    """

    estimator: Estimator
    table: str
    fused_ms: float = 0.0
    stand_in: str = ""
    read_share: float = 1.0


@dataclass(frozen=True, eq=False)
class Stack:
    """The tables of one GPU, framework and version by family, with NCCL's newest on the same GPU."""

    device: Device
    framework: str
    version: str
    tables: Mapping[str, str]
    _rows: dict[str, pd.DataFrame] = field(default_factory=dict, init=False, repr=False)
    _sources: dict[Any, Source | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def name(self) -> str:
        """The start of its tables' names."""
        return f"{self.device.name}/{self.framework}/{self.version}"

    def source(self, family: str, shape: Mapping[str, Any]) -> Source | None:
        """Fit just the rows with this shape's labels. None if the stack did not time the kernel.

        For a format of weights that was not timed, the nearest stands in. Another missing label is refused.
        """
        only = {c: value for c, value in shape.items() if isinstance(value, str) or c == "head_dim"}
        key = family, *only.items()
        if key not in self._sources:
            self._sources[key] = self._fit(family, only) if family in self.tables else None
        return self._sources[key]

    def _fit(self, family: str, only: dict[str, Any]) -> Source | None:
        table = self.tables[family]
        if family not in self._rows:
            self._rows[family] = read_table(table).frame
        rows, kept = self._rows[family], {}
        for column, value in (only | {"window_size": 0}).items():
            present = rows[column].unique().tolist() if column in rows else []
            if same := alike(value, present):
                rows, kept[column] = rows[rows[column].isin(same)], same[0]
            elif column in _WEIGHT_COLUMNS and (nearest := stand_in(str(value), present)):
                return self._borrow(family, only, column, nearest)
            elif column == "kernel_source":
                return None
            elif present and column not in ("head_dim", "window_size"):  # other sizes can be transferred from
                raise KernelscaleError(
                    f"{table} has no {column}={value!r}, and no other stands in for it. "
                    + choices(value, sorted(present))
                )
        fused_ms = 0.0
        if family == "gemm":
            floors_ms = self._rows[family].groupby(self._rows[family].gemm_dtype.map(canonical)).latency.min()
            floor_ms = floors_ms[canonical(only["gemm_dtype"])]
            if only["gemm_dtype"] == "fp8_block" and floor_ms > _EAGER_MS and "fp8" in floors_ms:
                why = (
                    f"No fp8_block product in {table} takes under {1000 * floor_ms:.0f} µs, which points to "
                    "launch overhead that a server with CUDA graphs does not pay. The fp8 rows stand in."
                )
                plain = self.source(family, {"gemm_dtype": "fp8"})
                return plain and plain._replace(stand_in=why)
            # The benchmark quantises the input in kernels of its own; a server fuses them with others.
            fused_ms = max(floor_ms - floors_ms.get(canonical(WIDE), floor_ms), 0)
        return Source(find_fit(table, calibrate=False, **kept).estimator, table, fused_ms)

    def _borrow(self, family: str, only: dict[str, Any], column: str, nearest: str) -> Source | None:
        why = f"{self.tables[family]} has no {only[column]} rows, so its {nearest} rows stand in."
        share = precision(only[column]).stored_bytes / precision(nearest).stored_bytes
        if share < 1 and column != "gemm_type":  # a whole module also reads its cache
            share += _UNPACKING_SHARE
            why += f" The part of their time that reads memory is scaled by {share:g}."
        else:
            share = 1
        source = self.source(family, only | {column: nearest})
        return source and source._replace(stand_in=f"{why} {source.stand_in}".strip(), read_share=share)


def open_stack(gpu: str, framework: str, version: str | None = None) -> Stack:
    """The stack of this name. The default version is the newest with matrix products and attention."""
    return _open(data_folder(), str(gpu).lower(), str(framework).lower(), version and str(version))


@cache
def _open(folder: Path, gpu: str, framework: str, version: str | None) -> Stack:
    device = find_device(gpu)
    found = entries(folder, device.name) if device else []
    if not device or not found:
        gpus = [path.name for path in sorted(folder.iterdir()) if find_device(path.name)]
        raise KernelscaleError(f"The collection has no GPU {gpu!r}. {choices(gpu, gpus)}")
    stacks: dict[tuple[str, str], dict[str, str]] = {}
    for entry in found:
        stacks.setdefault((entry.framework, entry.version), {})[entry.family] = entry.name
    whole = [key for key, tables in stacks.items() if tables.keys() >= _NEEDED]
    matching = [key for key in whole if key[0] == framework and version in (None, key[1])]
    if not matching:
        asked = f"{framework} {version or ''}".strip()
        raise KernelscaleError(
            f"The collection has no tables of both matrix products and attention for {asked!r} on "
            f"{device.name}, and stacks are never mixed. {choices(asked, map(' '.join, whole))}"
        )
    nccl = {entry.family: entry.name for entry in found if entry.family == "nccl"}
    return Stack(device, *matching[-1], nccl | stacks[matching[-1]])
