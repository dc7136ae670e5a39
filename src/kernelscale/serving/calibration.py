"""Fit the serving constants to measured runs, and score them on models that they were not fitted to.

A run is a row with its `model`, `gpu`, `framework`, `dtype`, `tp`, `ep`, `dp`, `batch`, `isl` and `osl`, and
its `measured_ttft_ms` and `measured_tpot_ms`. Only rows in the `sample` "main" are ever fitted.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.dtypes import precision
from kernelscale.kernels.base import Array
from kernelscale.serving.setup import open_setup
from kernelscale.serving.steady import Constants, steady_state

TIMES = ("ttft", "tpot")
MAIN = "main"
_WEIGHTS = (0.5, 1.0)  # TTFT is the noisier
_SMALL_ERROR = 0.05  # beyond this, an error counts by its size and not by its square


def time_runs(runs: pd.DataFrame, *, tables: bool = True, **options: Any) -> pd.DataFrame:
    """Add each run's `Setup.steps`. Without `tables`, every kernel runs at the GPU's peak rates.

    Runs with quantised weights are given an FP8 cache, which most of their launch scripts turn on.
    """
    parts = []
    for (model, gpu, framework, dtype), rows in runs.groupby(["model", "gpu", "framework", "dtype"]):
        cache = "fp8" if precision(str(dtype)).stored_bytes < 2 else None
        chosen: dict[str, Any] = {"dtype": dtype, "kv_dtype": cache} | options
        setup = open_setup(str(model), str(gpu), str(framework), **chosen)
        if not tables:
            setup = replace(setup, stack=replace(setup.stack, tables={}))
        parts.append(setup.steps(rows.assign(gpus=rows.tp * rows.dp)))
    return pd.concat(parts).loc[runs.index]


def fit_constants(timed: pd.DataFrame, framework: str) -> Constants:
    """The constants with the least robust error in log TTFT and log TPOT over one framework's runs."""
    from scipy.optimize import least_squares

    timed = timed[(timed.framework == framework) & (timed["sample"] == MAIN) & (timed.max_batch > 0)]
    timed = timed.select_dtypes("number")

    def misses(values: Array) -> Array:
        found = steady_state(timed, framework, Constants(*values))
        ratios = [found[f"{time}_ms"] / timed[f"measured_{time}_ms"].to_numpy() for time in TIMES]
        return np.concatenate(
            [weight * np.log(ratio) for weight, ratio in zip(_WEIGHTS, ratios, strict=True)]
        )

    bounds = (0, Constants(np.inf, np.inf, 1))
    best = least_squares(
        misses, [0.3] * 3, bounds=bounds, loss="soft_l1", f_scale=_SMALL_ERROR, x_scale="jac"
    )
    return Constants(*map(float, best.x))


def predict_runs(timed: pd.DataFrame) -> pd.DataFrame:
    """Each run's times with constants fitted to the other models alone, and `uncalibrated`, with none."""
    parts = []
    for (framework, model), rows in timed.groupby(["framework", "model"]):
        constants = fit_constants(timed[timed.model != model], str(framework))
        found: dict[str, Array] = {}
        for prefix, used in (("", constants), ("uncalibrated_", Constants())):
            times = steady_state(rows, str(framework), used)
            found |= {f"{prefix}{time}_ms": times[f"{time}_ms"] for time in TIMES}
        parts.append(pd.DataFrame(found, index=rows.index))
    return pd.concat(parts).loc[timed.index]


def score_runs(timed: pd.DataFrame) -> pd.DataFrame:
    """`predict_runs` and `max_batch`, with the TPOT of two variants, each calibrated afresh.

    `peak` uses no table, only the GPU's peak rates. `wide_cache` assumes a 16-bit cache in every run.
    """
    found = predict_runs(timed).assign(max_batch=timed.max_batch)
    peak, wide = predict_runs(time_runs(timed, tables=False)), predict_runs(time_runs(timed, kv_dtype="bf16"))
    return found.assign(
        peak_tpot_ms=peak.tpot_ms,
        uncalibrated_peak_ttft_ms=peak.uncalibrated_ttft_ms,
        uncalibrated_peak_tpot_ms=peak.uncalibrated_tpot_ms,
        wide_cache_tpot_ms=wide.tpot_ms,
    )


def interval_factors(scored: pd.DataFrame, framework: str) -> dict[str, float]:
    """What to multiply an estimate by, for an interval that holds 90% of the framework's held-out runs.

    Errors cluster by model and a framework has few, so the interval is never narrower than that of all runs.
    """
    rows, factors = scored[scored["sample"] == MAIN], {}
    for time in TIMES:
        ratios = rows[f"measured_{time}_ms"] / rows[f"{time}_ms"]
        both = (ratios, ratios[rows.framework == framework])
        factors[f"{time}_low"] = float(min(some.quantile(0.05) for some in both))
        factors[f"{time}_high"] = float(max(some.quantile(0.95) for some in both))
    return factors


def is_covered(scored: pd.DataFrame) -> pd.DataFrame:
    """For TTFT and TPOT, whether each run lies in an interval made from the other models' errors."""
    parts = []
    for (framework, model), rows in scored.groupby(["framework", "model"]):
        factors = interval_factors(scored[scored.model != model], str(framework))
        ratios = {time: rows[f"measured_{time}_ms"] / rows[f"{time}_ms"] for time in TIMES}
        parts.append(
            pd.DataFrame({t: r.between(factors[f"{t}_low"], factors[f"{t}_high"]) for t, r in ratios.items()})
        )
    return pd.concat(parts).loc[scored.index]


def errors(scored: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Each run's error in TTFT and TPOT as a share of the measurement, for the columns with this prefix.

    >>> run = {"ttft_ms": [50], "measured_ttft_ms": 100, "tpot_ms": 12.5, "measured_tpot_ms": 10}
    >>> errors(pd.DataFrame(run)).loc[0].to_dict()
    {'ttft': 0.5, 'tpot': 0.25}
    """
    times = [time for time in TIMES if f"{prefix}{time}_ms" in scored]
    ratios = {time: scored[f"{prefix}{time}_ms"] / scored[f"measured_{time}_ms"] for time in times}
    return (pd.DataFrame(ratios) - 1).abs()
