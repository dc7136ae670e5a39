"""Fit the built-in constants to the collection's runs, and score them on runs that they were not fitted to.

Only the runs of the `sample` "main" are ever fitted.
"""

from typing import Any

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array
from kernelscale.serving.calibration import TIMES
from kernelscale.serving.calibration.fit import TimedRuns, fit, time_runs
from kernelscale.serving.constants import Constants, Widths
from kernelscale.serving.estimate.intervals import LEVEL, predictors, widths_of

MAIN = "main"
# A loaded server hides these two. `benchmarks/serving.py` says where each comes from.
UNFITTED = Constants(request_overhead_ms=8.0, token_overhead_ms=0.0023)
# What the collection's runs set, each with its rough size. The frameworks share the first two.
_SHARED = {"sequence_overhead_ms": 0.05, "prefill_slowdown": 0.15}
_BY_FRAMEWORK = {"kernel_gap_ms": 0.002, "launch_ms": 0.1}


def fit_frameworks(timed: TimedRuns) -> dict[str, Constants]:
    """Each framework's constants, from the runs of the main sample."""
    timed = timed.only((timed.rows["sample"] == MAIN) & (timed.rows.max_batch > 0))
    codes, frameworks = pd.factorize(timed.rows.framework)

    def constants_at(values: Array, code: Any = codes) -> Constants:
        shared, own = np.split(values, [len(_SHARED)])
        sizes = _SHARED | _BY_FRAMEWORK
        scaled = zip(sizes, [*shared, *own.reshape(len(_BY_FRAMEWORK), -1)], strict=True)
        fitted = {name: sizes[name] * value for name, value in scaled}
        # Few runs decode without a graph. The lowest cost of a launch has absorbed the least else.
        fitted["decode_launch_ms"] = fitted["launch_ms"].min()
        return UNFITTED._replace(**fitted | {name: fitted[name][code] for name in _BY_FRAMEWORK})

    values = fit(timed, constants_at, least=np.zeros(len(_SHARED) + len(_BY_FRAMEWORK) * len(frameworks)))
    return {name: Constants(*map(float, constants_at(values, code))) for code, name in enumerate(frameworks)}


def fit_left_out(timed: TimedRuns, column: str) -> dict[Any, dict[str, Constants]]:
    """For each value of a column, `fit_frameworks` on the runs that have another."""
    return {
        value: fit_frameworks(timed.only(timed.rows[column] != value))
        for value in timed.rows[column].unique()
    }


def predict_runs(
    timed: TimedRuns,
    column: str = "model",
    prefix: str = "",
    fits: dict[Any, dict[str, Constants]] | None = None,
) -> pd.DataFrame:
    """Each run's times, with the constants that `fit_left_out` gives for it, or gave as `fits`."""
    fits = fits or fit_left_out(timed, column)
    rows, parts = timed.rows, []
    for framework, value in rows[["framework", column]].drop_duplicates().to_numpy():
        hidden = timed.only((rows[column] == value) & (rows.framework == framework))
        parts.append(hidden.predict(fits[value][framework], prefix))
    return pd.concat(parts).loc[rows.index]


def score_runs(timed: TimedRuns, fits: dict[Any, dict[str, Constants]] | None = None) -> pd.DataFrame:
    """`predict_runs` with each model left out, and the same for three variants.

    `uncalibrated` has no constant. `peak` uses no table, only the GPU's peak rates, and is calibrated afresh.
    `wide_cache` assumes a 16-bit cache in every run.
    """
    fits = fits or fit_left_out(timed, "model")
    peak, wide = time_runs(timed.rows, tables=False), time_runs(timed.rows, kv_dtype="bf16")
    parts = [
        predict_runs(timed, fits=fits),
        timed.rows[["max_batch", "has_experts", "unchecked"]],
        timed.predict(Constants(), "uncalibrated_"),
        predict_runs(peak, prefix="peak_").peak_tpot_ms,
        peak.predict(Constants(), "uncalibrated_peak_"),
        predict_runs(wide, prefix="wide_cache_", fits=fits).wide_cache_tpot_ms,
    ]
    return pd.concat(parts, axis=1)


def fit_widths(scored: pd.DataFrame, framework: str) -> Widths:
    """The widths that hold 90% of the main sample's held-out errors, by a quantile regression on their logs.

    Errors cluster by model and a framework has few, so all frameworks share the factors.
    """
    from statsmodels.regression.quantile_regression import QuantReg

    rows = scored[(scored["sample"] == MAIN) & scored.tpot_ms.notna()]
    design = pd.get_dummies(rows.framework, dtype=float).join(predictors(rows))
    widths: dict[Any, float] = {}
    for time, columns in (("tpot", design.columns.drop("lockstep")), ("ttft", design.columns)):
        size = np.log(np.log(rows[f"measured_{time}_ms"] / rows[f"{time}_ms"]).abs() + 1e-4)
        factors = np.exp(QuantReg(size, design[columns]).fit(LEVEL, max_iter=5000).params)
        widths |= {time: factors[framework], **factors.add_prefix(f"{time}_")}
    return Widths(*(float(widths[name]) for name in Widths._fields))


def is_covered(scored: pd.DataFrame) -> pd.DataFrame:
    """For TTFT and TPOT, whether each run of a batch lies in an interval made from other models' errors."""
    parts = []
    for (framework, model), rows in scored.groupby(["framework", "model"]):
        widths = widths_of(rows, fit_widths(scored[scored.model != model], str(framework)))
        logs = {time: np.log(rows[f"measured_{time}_ms"] / rows[f"{time}_ms"]).abs() for time in TIMES}
        parts.append(pd.DataFrame({"ttft": logs["ttft"] <= widths[1], "tpot": logs["tpot"] <= widths[0]}))
    return pd.concat(parts).loc[scored.index]
