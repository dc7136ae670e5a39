"""The saved form of an estimator: versioned JSON, with arrays as Base64 of little-endian numbers."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from kernelscale._fit.gp import Layer
from kernelscale._fit.intervals import Intervals
from kernelscale._fit.kernel import KernelModel
from kernelscale._fit.law import Law
from kernelscale._fit.layout import Layout
from kernelscale._fit.support import Support
from kernelscale._fit.table import TableFit
from kernelscale.errors import KernelscaleError
from kernelscale.files import PathLike, replacing
from kernelscale.kernels import Family, Term, find_family
from kernelscale.kernels.base import Array

FORMAT = "kernelscale estimator"
FORMAT_VERSION = 1
_SUPPORT = ("models", "batches", "coordinates", "curve", "size", "latency_ms")

Json = dict[str, Any]


def save(estimator: TableFit, path: PathLike) -> None:
    """Write an estimator atomically."""
    intervals = estimator.intervals
    content = {
        "family": estimator.family.name,
        "stack": dict(estimator.stack),
        "table_checksum": estimator.checksum,
        "other_columns": estimator.other_columns,
        "notes": estimator.notes,
        "conditions": estimator.kernels[0].layout.conditions,
        "intervals": intervals
        and {"prices": intervals.coefficients, "multiples": _pack(intervals.quantiles)},
        "kernels": [_kernel_as_json(kernel) for kernel in estimator.kernels],
    }
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": _digest(content), **content}
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read(path: PathLike) -> TableFit:
    """Read an estimator, refusing a file that is damaged or from a newer release."""
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise KernelscaleError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(path, "it is not complete JSON") from error
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise KernelscaleError(f"{path} is not a saved estimator. Make one with Estimator.save.")
    version = document.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise KernelscaleError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade kernelscale."
        )
    if version != FORMAT_VERSION or document.pop("sha256", None) != _digest(document):
        raise _damaged(path, "its content does not match its checksum")
    family, intervals = find_family(document["family"]), document["intervals"]
    conditions = [tuple(values) for values in document["conditions"]]
    return TableFit(
        tuple(_kernel_from_json(kernel, family, conditions) for kernel in document["kernels"]),
        intervals and Intervals(tuple(intervals["prices"]), _unpack(intervals["multiples"])),
        document["stack"],
        document["table_checksum"],
        tuple(document["other_columns"]),
        tuple(document["notes"]),
    )


def _damaged(path: PathLike, cause: str) -> KernelscaleError:
    return KernelscaleError(
        f"{path} is damaged or no saved estimator: {cause}. Restore it, or fit the table again."
    )


def _kernel_as_json(kernel: KernelModel) -> Json:
    law = kernel.law
    return {
        "labels": dict(kernel.layout.labels),
        "law": {
            "terms": [term._asdict() for term in law.terms],
            "prices_ms": law.coefficients_ms,
            "sharpness": law.sharpness,
            "relative_errors": [error if np.isfinite(error) else None for error in law.relative_errors],
            "median_error": law.median_error,
        },
        "layers": [
            {"axis": layer.axis}
            | {name: _pack(getattr(layer, name)) for name in ("knots", "lengths", "weights")}
            for layer in kernel.layers
        ],
        "anchors": _pack(kernel.anchors),
        "support": {name: _pack(getattr(kernel.support, name)) for name in _SUPPORT},
        "roughness": _pack(kernel.roughness),
        "largest_shares": kernel.largest_shares,
    }


def _kernel_from_json(saved: Json, family: Family, conditions: list[tuple[str, ...]]) -> KernelModel:
    law = saved["law"]
    errors = tuple(np.inf if error is None else error for error in law["relative_errors"])
    terms = tuple(Term(**term) for term in law["terms"])
    if unknown := {term.name for term in terms} - {term.name for term in family.terms}:
        raise KernelscaleError(
            f"The estimator was saved when the {family.name} family had the terms "
            f"{', '.join(sorted(unknown))}. Register the family as it was then, or fit the table again."
        )
    return KernelModel(
        Layout(family, saved["labels"], conditions),
        Law(terms, tuple(law["prices_ms"]), law["sharpness"], errors, law["median_error"]),
        tuple(
            Layer(layer["axis"], *(_unpack(layer[name]) for name in ("knots", "lengths", "weights")))
            for layer in saved["layers"]
        ),
        _unpack(saved["anchors"]),
        Support(*(_unpack(saved["support"][name]) for name in _SUPPORT)),
        _unpack(saved["roughness"]),
        tuple(saved["largest_shares"]),
    )


def _pack(array: Array) -> Json:
    dtype = "<i8" if array.dtype.kind == "i" else "<f8"
    return {
        "dtype": dtype,
        "shape": array.shape,
        "base64": base64.b64encode(array.astype(dtype).tobytes()).decode(),
    }


def _unpack(packed: Json) -> Array:
    return np.frombuffer(base64.b64decode(packed["base64"]), packed["dtype"]).reshape(packed["shape"])


def _digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
