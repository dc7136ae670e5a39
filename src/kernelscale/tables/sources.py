"""From what a caller names to its bytes: bundled tables, paths, gzip and the size limit."""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError, choices
from kernelscale.files import PathLike, resource
from kernelscale.tables.collection import find_entry, is_name

Source = PathLike | pd.DataFrame | Sequence[PathLike | pd.DataFrame]

BUNDLED: dict[str, str] = {
    "moe": "moe_perf.txt",
    "mla_decode": "wideep_generation_mla_perf.txt",
    "mla_bmm": "mla_bmm_perf.txt",
    "prefill_attention": "context_attention_perf.txt",
    "mamba2": "mamba2_perf.txt",
}

MAX_BYTES = 256_000_000
MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 40_000_000


def check_size(name: str, *, size_bytes: int = 0, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    """Refuse a file that is past a limit. Readers call this before they do the work."""
    for amount, limit, unit in (
        (size_bytes / 1e6, MAX_BYTES / 1e6, "MB once unpacked"),
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (cells, MAX_CELLS, "cells"),
    ):
        if amount > limit:
            raise KernelscaleError(
                f"{name} is past the limit of {limit:,.0f} {unit}. Check that it is a latency table; "
                "if so, split it by GPU or version, or read it with pandas and pass the DataFrame."
            )


def parts(source: Source) -> list[PathLike | pd.DataFrame]:
    """The single tables that a source stands for."""
    found: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    if not found:
        raise KernelscaleError("The list of tables is empty. Give at least one file or DataFrame.")
    for part in found:
        if not isinstance(part, str | os.PathLike | pd.DataFrame):
            raise KernelscaleError(
                f"Cannot read a table from a value of type {type(part).__name__}. "
                "Give a bundled name, a path, a DataFrame, or a list of these."
            )
    return found


def locate(source: PathLike) -> Path:
    """The file behind a bundled name, a name in the collection, or a path."""
    if isinstance(source, str) and source in BUNDLED:
        return resource("data") / BUNDLED[source]
    if is_name(source):
        return find_entry(str(source)).path
    return Path(os.path.expanduser(source))  # noqa: PTH111


def stored_bytes(source: PathLike) -> bytes:
    """The bytes of a bundled table or a file, as they are on disk."""
    name = os.fspath(source)
    path = locate(source)
    try:
        if path.is_dir():
            raise KernelscaleError(f"{name!r} is a folder. Name a file in it, or give a list of files.")
        check_size(name, size_bytes=path.stat().st_size)
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)  # a pipe does not know its size
    except KernelscaleError:
        raise
    except FileNotFoundError:
        raise KernelscaleError(
            f"There is no file {name!r}, and no bundled table of that name. {choices(name, BUNDLED)}"
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise KernelscaleError(
            f"Cannot read {name!r}: {cause}. Check the path and its permissions."
        ) from error
    check_size(name, size_bytes=len(data))
    return data


def unpacked(data: bytes, name: str) -> bytes:
    """Undo gzip, stopping at the size limit."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise KernelscaleError(
            f"{name} is a damaged or cut-off gzip file ({error}). Copy it again."
        ) from error
    check_size(name, size_bytes=len(data))
    return data


def checksum(source: Source) -> str:
    """A hash of a source's content: a file's bytes, or a DataFrame's names, values and index.

    >>> checksum("moe") == checksum(resource("data") / "moe_perf.txt") != checksum("mamba2")
    True
    """
    digest = hashlib.sha256()
    for part in parts(source):
        content = _frame_bytes(part) if isinstance(part, pd.DataFrame) else stored_bytes(part)
        digest.update(hashlib.sha256(content).digest() + b"named" * is_name(part))  # a name also picks rows
    return digest.hexdigest()


def _frame_bytes(frame: pd.DataFrame) -> bytes:
    try:
        rows = pd.util.hash_pandas_object(frame)
    except TypeError:  # a cell holds a list or a dict
        rows = pd.util.hash_pandas_object(frame.map(repr))
    # The recorded family changes how the same values are fitted.
    heading = repr((list(frame.columns), list(map(str, frame.dtypes)), frame.attrs.get("family")))
    return heading.encode() + rows.to_numpy().tobytes()
