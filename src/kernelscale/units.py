"""Notice latencies that are in another unit than their column says.

A row is held against a launch plus its roofline at the GPU's peak rates. Over the public collection, a
table's median row takes a few times that, and few rows are outside the `PLAUSIBLE` range.
"""

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array

PLAUSIBLE = (0.05, 500.0)
LAUNCH_MS = 0.003
_SHARE = 0.02  # of the rows; fewer are outliers, unless they make up a whole curve
_ROWS = 3
_MARGIN = 4


def suspect_unit(latency_ms: Array, ideal_ms: Array, curve: Array) -> list[str]:
    """A message for each way in which many rows, or a whole curve, are implausible.

    >>> suspect_unit(np.array([6.0, 8.5]), np.array([0.001, 0.002]), np.zeros(2))
    ['All 2 latencies are about 1,600 times what the GPU should need. Check the unit: ... latency_us.']
    """
    ratio = pd.Series(latency_ms / (LAUNCH_MS + ideal_ms))
    low, high = PLAUSIBLE
    many = max(_SHARE * len(ratio), _ROWS)
    messages = []
    for is_off, is_near in ((ratio < low, ratio < _MARGIN * low), (ratio > high, ratio > high / _MARGIN)):
        # Another unit leaves a gap. A kernel that is merely slow has as many rows just inside the limit.
        if (is_near & ~is_off).sum() > max(is_off.sum() / _MARGIN, many):
            continue
        by_curve = is_off.groupby(curve).agg(["all", "size"])
        has_whole_curve = (by_curve["all"] & (by_curve["size"] >= _ROWS)).any()
        if is_off.any() and (has_whole_curve or is_off.sum() >= min(many, len(ratio))):
            messages.append(_message(ratio[is_off], len(ratio)))
    return messages


def _message(ratios: "pd.Series[float]", rows: int) -> str:
    typical = float(f"{np.median(ratios):.2g}")
    if typical < 1:
        size, unit, column = f"1/{float(f'{1 / typical:.2g}'):,.0f} of", "seconds", "latency_s"
    elif typical < 1000 * PLAUSIBLE[1]:
        size, unit, column = f"{typical:,.0f} times", "microseconds", "latency_us"
    else:
        size, unit, column = f"{typical:,.0f} times", "nanoseconds", "latency_ns"
    if len(ratios) == rows:
        which = f"All {rows:,} latencies"
        way_out = f"If they are in {unit}, name the column {column}."
    else:
        which = f"{len(ratios):,} of {rows:,} latencies"
        way_out = f"If those are in {unit}, convert them, or move them to a file whose column is {column}."
    return (
        f"{which} are about {size} what the GPU should need. Check the unit: a plain latency is in "
        f"milliseconds. {way_out}"
    )
