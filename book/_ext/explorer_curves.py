"""Precompute every curve that the book's explorer shows, so that the page itself holds no model."""

import json
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from explorer_views import VIEWS, Menu, View

from kernelscale.cache import cached_fit
from kernelscale.files import replacing
from kernelscale.kernels import Family, Shape
from kernelscale.labels import select
from kernelscale.plots import axis_name, colour
from kernelscale.plots.theme import PINK
from kernelscale.publish.phrases import software
from kernelscale.tables import load

_REACH = 4  # curves run this many times past the largest measured size


def write_curves(folder: Path, names: Iterable[str] = VIEWS) -> None:
    """Write one script for each view. Unlike JSON, a script also loads from a `file://` page."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        content = json.dumps(curves(VIEWS[name]), separators=(",", ":"), allow_nan=False)
        with replacing(folder / f"{name}.js") as draft:
            draft.write_text(f"explorerKernels[{json.dumps(name)}]={content};\n", encoding="ascii")


def curves(view: View) -> dict[str, Any]:
    """A view's menus and sizes, and a curve for each runnable choice, keyed by its options' ids.

    >>> curves(VIEWS["mamba2_decode"])["curves"]["128-64-128-8-128/selective_state_update"]["basis"][:4]
    'mmim'
    """
    model = cached_fit(view.table)
    rows = select(load(view.table), view.only)
    sizes = sizes_around(rows[view.along].tolist())
    options = [_options(menu, rows) for menu in view.menus]
    shapes = {}
    for choice in product(*options):
        shape = {column: value for option in choice for column, value in option["shape"].items()}
        if _can_run(model.family, shape):
            shapes["/".join(option["id"] for option in choice)] = shape
    grid = pd.DataFrame(list(shapes.values())).merge(pd.DataFrame({view.along: sizes}), how="cross")
    estimates = model.predict(grid, warn=False)
    return {
        "table": view.table,
        "stack": f"{model.stack['device']}, {software(model.stack)}",
        "along": view.along,
        "axis": axis_name(view.along),
        "sizes": sizes,
        "size": view.size,
        "spareColour": PINK,
        "menus": [
            {"key": menu.key, "title": menu.title, "default": _id(menu.default), "options": own}
            for menu, own in zip(view.menus, options, strict=True)
        ],
        "curves": {
            key: _curve(estimates.iloc[i * len(sizes) : (i + 1) * len(sizes)], shape.get(model.family.dtype))
            for i, (key, shape) in enumerate(shapes.items())
        },
    }


def sizes_around(measured: list[int]) -> list[int]:
    """The measured sizes, with round binary and decimal ones between and beyond them.

    >>> sizes_around([7, 8])
    [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 30, 32]
    """
    binary = (step * 2**power for power in range(30) for step in (1, 3))
    decimal = (step * 10**power for power in range(9) for step in (1, 2, 3, 5))
    low, high = min(measured) // _REACH, max(measured) * _REACH
    return sorted(size for size in {*measured, *binary, *decimal} if low <= size <= high)


def _options(menu: Menu, rows: pd.DataFrame) -> list[dict[str, Any]]:
    measured = rows[list(menu.columns)].drop_duplicates().itertuples(index=False, name=None)
    return [
        {
            "id": _id(values),
            "text": menu.describe(*values),
            "shape": dict(zip(menu.columns, values, strict=True)),
        }
        for values in sorted({*measured, *menu.unmeasured})
    ]


def _id(values: tuple[Any, ...]) -> str:
    return "-".join(map(str, values))


def _can_run(family: Family, shape: dict[str, Any]) -> bool:
    return all(rule.holds(Shape(**shape)) for rule in family.rules if set(rule.columns) <= shape.keys())


def _curve(estimates: pd.DataFrame, dtype: str | None) -> dict[str, Any]:
    """Times in nanoseconds, and the first letter of each basis and bound."""
    times = {name: _nanoseconds(estimates[f"{name}_ms"]) for name in ("latency", "low", "high", "measured")}
    letters = {name: "".join(word[0] for word in estimates[name].tolist()) for name in ("basis", "bound")}
    return times | letters | {"colour": colour(dtype)}


def _nanoseconds(times_ms: "pd.Series[float]") -> list[int]:
    """0 stands for no value. Rounded down, because rounding twice could change a digit on the page."""
    return [*np.floor(np.nan_to_num(times_ms.to_numpy()) * 1e6).astype(np.int64).tolist()]
