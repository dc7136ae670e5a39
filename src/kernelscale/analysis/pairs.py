"""Shapes that one table measured in two ways, such as in two precisions or under two splits."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError, choices
from kernelscale.kernels import recognise


def paired(rows: pd.DataFrame, first: Mapping[str, Any], second: Mapping[str, Any]) -> pd.DataFrame:
    """Shapes measured both ways, with `first_ms`, `second_ms`, and their `ratio`: second over first.

    Frameworks name a kernel after its dtype, so unless `kernel_source` is compared, the fastest counts.
    A value that the table lacks gives no pairs.

    >>> import kernelscale as ks
    >>> len(paired(ks.load("mla_bmm"), {"bmm_dtype": "bf16"}, {"bmm_dtype": "fp8"}))
    424
    """
    for column in (*first, *second):
        if column not in rows:
            raise KernelscaleError(f"The table has no column {column!r}. {choices(column, rows.columns)}")
    family, compared = recognise(rows), {*first, *second, "kernel_source"}
    keys = [c for c in family.text_columns + family.number_columns if c in rows and c not in compared]
    sides = []
    for name, side in (("first_ms", first), ("second_ms", second)):
        own = rows
        for column, value in side.items():
            same = [one for one in rows[column].unique() if canonical(str(one)) == canonical(str(value))]
            own = own[own[column].isin(same)]
        sides.append(own.groupby(keys).latency.min().rename(name).reset_index())
    both = sides[0].merge(sides[1], on=keys)
    return both.assign(ratio=both.second_ms / both.first_ms)
