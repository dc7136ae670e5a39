"""The workloads and splits that a user asks about, checked and laid out as rows."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from kernelscale.checks import check_whole
from kernelscale.errors import KernelscaleError
from kernelscale.serving.architecture import Model
from kernelscale.serving.step import Split

Values = int | Iterable[int]
LARGEST = 2**22  # of a batch, a length or a split
MAX_CANDIDATES = 200_000


def one_value(**given: Any) -> dict[str, Any]:
    """Refuse a list where a single value is meant."""
    for name, value in given.items():
        if _is_many(value):
            raise KernelscaleError(f"{name} takes one number here. For several, use sweep_serving.")
    return given


def list_candidates(model: Model, **given: Values) -> pd.DataFrame:
    """Every combination of the values given, with its `gpus` and the `reason` if its split is impossible."""
    values = {
        name: [check_whole(name, one, most=LARGEST) for one in (value if _is_many(value) else [value])]  # type: ignore[union-attr]
        for name, value in given.items()
    }
    for name in (name for name in values if not values[name]):
        raise KernelscaleError(f"{name} is empty. Give at least one value.")
    if (total := math.prod(map(len, values.values()))) > MAX_CANDIDATES:
        raise KernelscaleError(f"{total:,} candidates are more than {MAX_CANDIDATES:,}. Sweep them in parts.")
    rows = pd.MultiIndex.from_product(list(values.values()), names=list(values)).to_frame(index=False)
    splits = [Split(*one) for one in rows[list(Split._fields)].to_numpy().tolist()]
    reasons = {split: model.objection(split) for split in set(splits)}
    return rows.assign(gpus=rows.tp * rows.dp, reason=[reasons[split] for split in splits])


def _is_many(value: object) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0
    )
