"""Rules of thumb: two or three round constants, with the error that they really have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from kernelscale.publish.prose import count, duration, percent, say

_RATES = {"byte": "TB/s", "FLOP": "TFLOP/s"}
_ROWS_PER_CONSTANT = 3
_NEGLIGIBLE = 0.03  # a term that never reaches this share of a latency is not worth remembering

# For each term's name in prose: its count for every row, and "byte", "FLOP" or "each".
Counts = Mapping[str, tuple[Any, str]]


@dataclass(frozen=True)
class Thumb:
    """A rule as Markdown, and its absolute relative error on each row that it was fitted to."""

    formula: str
    errors: "pd.Series[float]"


def fit_thumb(rows: pd.DataFrame, counts: Counts) -> Thumb | None:
    """Fit latency as a floor plus a price for each count, rounded to two digits. None if rows are too few.

    >>> rows = pd.DataFrame({"bytes": 2.0 ** np.arange(20, 30)})
    >>> fit_thumb(rows.assign(latency=0.005 + rows.bytes / 3e9), {"bytes": (rows.bytes, "byte")}).formula
    '5 µs + bytes ÷ 3 TB/s'
    """
    terms = {"": (1.0, "each"), **counts}
    if len(rows) < _ROWS_PER_CONSTANT * len(terms):
        return None
    shares = np.column_stack([amount / rows.latency for amount, _ in terms.values()])
    scales = np.maximum(np.median(shares, axis=0), 1e-30)
    start = np.full(len(terms), 1 / len(terms))
    found = least_squares(
        lambda x: np.log(shares / scales @ x), start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.1
    )
    words, fitted = [], np.zeros(len(rows))
    for (name, (_, unit)), price_ms, share in zip(terms.items(), found.x / scales, shares.T, strict=True):
        if price_ms * share.max() >= _NEGLIGIBLE:
            rounded_ms, wording = _rounded(name, unit, price_ms)
            words.append(wording)
            fitted += rounded_ms * share
    return Thumb(" + ".join(words), pd.Series(np.abs(fitted - 1), rows.index))


def show_thumb(rows: pd.DataFrame, counts: Counts, valid: str, subject: str = "latency") -> None:
    """Show the rule for `rows`. `valid` is Markdown that says which rows they are, to follow "for"."""
    thumb = fit_thumb(rows, counts)
    if thumb is None:
        say(f"The table has {count(len(rows), 'row')} for {valid}: too few for a rule of thumb.")
        return
    say(f"""
        :::{{admonition}} Rule of thumb
        :class: tip

        **{subject} ≈ {thumb.formula}**

        Valid for {valid}. On those {count(len(rows), "row")}, to which it was fitted, its median error is
        {percent(thumb.errors.median())}, and nine in ten are within {percent(thumb.errors.quantile(0.9))}.
        :::
    """)


def _rounded(name: str, unit: str, price_ms: float) -> tuple[float, str]:
    if unit in _RATES:
        rate = float(f"{1e-9 / price_ms:.2g}")
        return 1e-9 / rate, f"{name} ÷ {rate:,.10g} {_RATES[unit]}"
    price_ms = float(f"{price_ms:.2g}")
    digits, suffix = duration(price_ms).split() if price_ms >= 1e-3 else (str(price_ms * 1e6), "ns")
    time = f"{float(digits.replace(',', '')):.6g} {suffix}"
    return price_ms, f"{name} × {time}" if name else time
