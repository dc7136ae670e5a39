"""What the shared shapes of two tables show: mean ratios, copied rows, and coefficients that moved."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.regression.linear_model import OLS

from kernelscale.errors import KernelscaleWarning
from kernelscale.estimator import Estimator
from kernelscale.fitting import fit
from kernelscale.kernels import Family
from kernelscale.measurements import each_kernel

RATIO_COLUMNS = ["shapes", "curves", "ratio", "low", "high", "p10", "p90"]
COEFFICIENT_COLUMNS = ["kernel", "term", "unit", "old", "new", "effect", "moved"]
_SMALLEST_EFFECT = 0.01


def number_curves(shapes: pd.DataFrame, family: Family) -> Any:
    """A number for each row's curve. Labels play no part, since a curve's dtypes tend to move together."""
    numbers = shapes[list(family.number_columns)].copy()
    for shape, rows in each_kernel(shapes, family):
        numbers.loc[numbers.index[rows], list(family.swept_columns(shape))] = -1
    return numbers.groupby(list(family.number_columns)).ngroup().to_numpy()


def mean_ratio(shared: pd.DataFrame) -> dict[str, float]:
    """The geometric mean of `ratio`, its 95% interval with errors clustered by `curve`, and its spread.

    >>> found = mean_ratio(pd.DataFrame({"ratio": [1.0, 1.0, 4.0, 4.0], "curve": [0, 0, 1, 1]}))
    >>> round(found["ratio"], 2), found["low"] < 1
    (2.0, True)
    """
    logs, curves = np.log(shared.ratio.to_numpy()), shared.curve.nunique()
    low = high = np.nan
    if curves > 1:
        groups = {"groups": pd.factorize(shared.curve)[0]}
        fitted = OLS(logs, np.ones(len(logs))).fit(cov_type="cluster", cov_kwds=groups, use_t=True)
        low, high = np.exp(fitted.conf_int()[0])
    values = [np.exp(logs.mean()), low, high, *shared.ratio.quantile([0.1, 0.9])]
    return dict(zip(RATIO_COLUMNS, [len(logs), curves, *map(float, values)], strict=True))


def mean_ratios(shared: pd.DataFrame, by: str) -> pd.DataFrame:
    """`mean_ratio` for each value of a column."""
    rows = [{by: name, **mean_ratio(part)} for name, part in shared.groupby(by)]
    return pd.DataFrame(rows, columns=[by, *RATIO_COLUMNS])


def copied_rows(shared: pd.DataFrame) -> Any:
    """Which rows have the same latency in both tables, in kernels where that is too common for chance."""
    old_ms, new_ms = shared.old_ms.to_numpy(), shared.new_ms.to_numpy()
    decimals = min(_decimals(old_ms), _decimals(new_ms))  # a copy may have been saved with fewer
    gap_ms = np.abs(new_ms - old_ms)
    equal = gap_ms <= 1e-6 * old_ms + 0.5 * 10.0**-decimals
    if equal.all():
        return equal
    copied = np.zeros(len(shared), bool)
    for rows in shared.groupby("kernel").indices.values():
        # A coarse timer makes reruns agree by chance, but then about as many rows miss by a single tick.
        misses_ms = gap_ms[rows][~equal[rows]]
        near_misses = (misses_ms < 1.02 * misses_ms.min(initial=np.inf)).sum()
        if equal[rows].sum() >= max(5, 0.05 * len(rows), 5 * near_misses):
            copied[rows] = equal[rows]
    return copied


def fit_laws(rows: pd.DataFrame, family: Family, stack: Mapping[str, str]) -> Estimator:
    """The laws alone, without correction or intervals."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KernelscaleWarning)  # the comparison's notes already have them
        return fit(rows.assign(**stack), family=family.name, correction=False, calibrate=False)


def coefficient_changes(old: Estimator, new: Estimator, shapes: pd.DataFrame) -> pd.DataFrame:
    """Each coefficient of two laws that were fitted to the same `shapes`, with the largest effect first."""
    family, before, after = old.family, old.summary().coefficients, new.summary().coefficients
    effects, clear = [], []
    for ours, theirs in zip(old.kernels, new.kernels, strict=True):
        own = shapes[(shapes[list(family.labels)] == pd.Series(ours.layout.labels)).all(axis=1)]
        parts = [family.counts(shape) for shape, _ in each_kernel(own, family)]
        law = ours.law
        for term, price_ms in enumerate(theirs.law.prices_ms):
            swapped = replace(law, prices_ms=(*law.prices_ms[:term], price_ms, *law.prices_ms[term + 1 :]))
            logs = np.hstack([np.log(swapped.latency_ms(part) / law.latency_ms(part)) for part in parts])
            effects.append(np.exp(logs.mean()))
            error = np.hypot(law.relative_errors[term], theirs.law.relative_errors[term])
            clear.append(abs(np.log(price_ms / law.prices_ms[term])) > 2 * error)
    size = pd.Series(np.abs(np.log(effects)))
    found = before.assign(old=before.value, new=after.value, effect=effects)
    found["moved"] = np.array(clear) & (size > _SMALLEST_EFFECT)
    order = size.sort_values(ascending=False, kind="stable").index
    return found.loc[order, COEFFICIENT_COLUMNS].reset_index(drop=True)


def _decimals(latency_ms: Any) -> int:
    return next((d for d in range(3, 12) if np.allclose(latency_ms.round(d), latency_ms, 1e-12, 0)), 12)
