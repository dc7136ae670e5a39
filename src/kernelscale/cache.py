"""Keep fits between calls and between processes, keyed by the table's content and the package's code."""

import hashlib
import os
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from kernelscale.errors import KernelscaleError, KernelscaleWarning
from kernelscale.estimator import Estimate, Estimator
from kernelscale.tables import BUNDLED, Source, checksum

CACHE_VARIABLE = "KERNELSCALE_CACHE"
_FITTING_CODE = (
    "kernels",
    "model",
    "fitting",
    "tables",
    "devices.py",
    "dtypes.py",
    "measurements.py",
    "saving.py",
    "shapes.py",
)
_IN_MEMORY = 32
_recent: dict[tuple[str, str], Estimator] = {}


def estimate(table: Source, *, family: str | None = None, level: float = 0.9, **shape: Any) -> Estimate:
    """Estimate one shape from a table in one call. The fit is cached.

    >>> estimate("mla_bmm", op_name="mla_gen_pre", bmm_dtype="fp8", num_tokens=8192, num_heads=128).bound
    'memory'
    """
    return cached_fit(table, family=family).estimate(level=level, **shape)


def cached_fit(table: Source, *, family: str | None = None, **options: Any) -> Estimator:
    """`fit`, remembered in memory and in `cache_folder()`. Deleting that folder is always safe.

    >>> cached_fit("mla_bmm") is cached_fit("mla_bmm")
    True
    """
    content = _bundled_checksum(table) if isinstance(table, str) and table in BUNDLED else checksum(table)
    key = content, repr((family or getattr(table, "attrs", {}).get("family"), sorted(options.items())))
    if key in _recent:
        return _recent[key]
    name = hashlib.sha256(repr((key, code_version())).encode()).hexdigest()[:32]
    path, estimator = cache_folder() / f"{name}.json", None
    with suppress(KernelscaleError):  # absent or damaged: fit again, and replace it
        estimator = Estimator.load(path)
        for note in estimator.notes:
            warnings.warn(note, KernelscaleWarning, stacklevel=2)
    if estimator is None:
        from kernelscale.fitting import fit

        estimator = fit(table, family=family, **options)
        if not estimator.family.is_built_in:  # its code may change without the key noticing
            return estimator
        _store(estimator, path)
    if len(_recent) >= _IN_MEMORY:
        _recent.pop(next(iter(_recent)), None)
    _recent[key] = estimator
    return estimator


def cache_folder() -> Path:
    """Where fits are kept: `$KERNELSCALE_CACHE`, or else the user's cache folder."""
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("kernelscale")).expanduser()


def _store(estimator: Estimator, path: Path) -> None:
    """Two processes may store one entry at once: each renames a complete file into place."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        estimator.save(path)
    except (OSError, KernelscaleError) as error:
        message = f"The fit was not cached ({error}). Set {CACHE_VARIABLE} to a folder that you can write to."
        warnings.warn(message, KernelscaleWarning, stacklevel=3)


@cache
def _bundled_checksum(name: str) -> str:
    return checksum(name)


@cache
def code_version() -> str:
    """A hash of the source on which a fit depends."""
    parts = [Path(__file__).parent / name for name in _FITTING_CODE]
    files = [file for part in parts for file in (sorted(part.glob("*.py")) if part.is_dir() else [part])]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
