"""Fit the serving constants to measured runs, and score them on runs that they were not fitted to.

A run is a row with its `model` (or its `config`), `gpu`, `framework`, the arguments of its split and traffic,
and its `measured_ttft_ms` and `measured_tpot_ms`. In the collection, only the `sample` "main" is ever fitted.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Array
from kernelscale.serving.candidates import complete
from kernelscale.serving.constants import Constants, Widths
from kernelscale.serving.intervals import LEVEL, count_unchecked, predictors, unchecked, widths_of
from kernelscale.serving.scheduler import serve, traffic_of
from kernelscale.serving.setup import Setup, open_setup
from kernelscale.serving.step_times import StepTimes, join, take
from kernelscale.serving.steps import time_steps, with_limits

TIMES = ("ttft", "tpot")
MAIN = "main"
SERVER = ("gpu", "framework", "dtype", "moe_dtype", "kv_dtype", "chunk_tokens", "gpu_memory_utilization")
# A loaded server hides these two. `benchmarks/serving.py` says where each comes from.
UNFITTED = Constants(request_overhead_ms=8.0, token_overhead_ms=0.0023)
# What the collection's runs set, each with its rough size. The frameworks share the first two.
_SHARED = {"sequence_overhead_ms": 0.05, "prefill_slowdown": 0.15}
_BY_FRAMEWORK = {"kernel_gap_ms": 0.002, "launch_ms": 0.1}
_WEIGHTS = (0.5, 1.0)  # TTFT is the noisier
_SMALL_ERROR = 0.07  # beyond this, an error counts less and less: some runs are mislabelled
_STEP = 1e-6
_LARGEST_ERROR = 5.0  # in natural logarithms; stands in for an overload's infinite TTFT


class TimedRuns(NamedTuple):
    """Complete runs, and the times of their steps."""

    rows: pd.DataFrame
    times: StepTimes

    def only(self, chosen: Any) -> "TimedRuns":
        """The runs for which `chosen` is true."""
        chosen = np.asarray(chosen)
        return TimedRuns(self.rows[chosen], take(self.times, chosen))

    def predict(self, constants: Constants, prefix: str = "") -> pd.DataFrame:
        """Each run's `ttft_ms` and `tpot_ms`, after this prefix. NaN where not one request fits."""
        outcome = serve(self.times, traffic_of(self.rows), constants)
        times = pd.DataFrame({"ttft_ms": outcome.ttft_ms, "tpot_ms": outcome.tpot_ms}, self.rows.index)
        return times.where(self.rows.max_batch > 0, axis=0).add_prefix(prefix)


def time_runs(runs: pd.DataFrame, *, tables: bool = True, **options: Any) -> TimedRuns:
    """Time each run's steps. Without `tables`, every kernel runs at the GPU's peak rates.

    A run's `SERVER` columns count where they are filled in, and the `options` overrule them.
    """
    name = "config" if "config" in runs else "model"
    columns = [column for column in SERVER if column in runs]
    parts = []
    for _, rows in runs.groupby([name, *columns], dropna=False, sort=False):
        server: dict[Any, Any] = rows[columns].iloc[0].dropna().to_dict() | options
        setup = open_setup(server.pop("model", rows[name].iloc[0]), **server)
        if not tables:
            setup = replace(setup, stack=replace(setup.stack, tables={}))
        parts.append(_time_on(setup, rows))
    rows = pd.concat([part.rows for part in parts])
    order = rows.index.get_indexer(runs.index)
    return TimedRuns(rows.iloc[order], take(join([part.times for part in parts]), order))


def _time_on(setup: Setup, runs: pd.DataFrame) -> TimedRuns:
    rows = complete(setup.model, runs)
    refused = rows[rows.reason != ""]
    if len(refused):
        raise KernelscaleError(f"{refused.get('source', refused.model).iloc[0]}: {refused.reason.iloc[0]}")
    rows = with_limits(setup, rows)
    features = unchecked(setup, rows)
    rows = rows.assign(
        dense_dtype=setup.dtypes.dense,
        has_experts=setup.model.moe_layers > 0,
        features=pd.Series([tuple(features.columns[used]) for used in features.to_numpy()], rows.index),
        unchecked=count_unchecked(features),
    )
    return TimedRuns(rows, time_steps(setup, rows))


def fit(
    timed: TimedRuns, constants_at: Callable[[Array], Constants], least: Array, trust: float = 0
) -> Array:
    """The values, each at least `least` and roughly of size 1, whose constants have the least robust error.

    The error is in log TTFT and log TPOT. A value of 1 costs as much as an error of `trust` in one TPOT.
    """
    from scipy.optimize import least_squares

    traffic, count = traffic_of(timed.rows), len(timed.rows)
    measured = timed.rows[[f"measured_{time}_ms" for time in TIMES]].to_numpy(float)

    def residuals(trials: Array) -> Array:
        """A row for each row of values. All are served at once, which for few runs costs as much as one."""
        copies = np.tile(np.arange(count), len(trials))
        constants = np.hstack([np.broadcast_arrays(*constants_at(one), traffic.osl)[:-1] for one in trials])
        outcome = serve(take(timed.times, copies), take(traffic, copies), Constants(*constants))
        logs = np.log(np.column_stack([outcome.ttft_ms, outcome.tpot_ms]) / measured[copies])
        weighted = np.nan_to_num(logs.clip(max=_LARGEST_ERROR) * _WEIGHTS)
        return np.hstack([weighted.reshape(len(trials), -1), trust * trials])

    def jacobian(values: Array) -> Array:
        here, *moved = residuals(np.vstack([values, values + _STEP * np.eye(len(values))]))
        return np.asarray((moved - here).T / _STEP)

    guess = np.maximum(least + 0.5, 0.1)  # the solver is slow to leave a bound
    options = {"bounds": (least, np.inf), "loss": "cauchy", "f_scale": _SMALL_ERROR, "ftol": 1e-5}
    return np.asarray(least_squares(lambda values: residuals(values[None])[0], guess, jacobian, **options).x)


def fit_frameworks(timed: TimedRuns) -> dict[str, Constants]:
    """Each framework's constants, from the runs of the main sample."""
    timed = timed.only((timed.rows["sample"] == MAIN) & (timed.rows.max_batch > 0))
    codes, frameworks = pd.factorize(timed.rows.framework)

    def constants_at(values: Array, code: Any = codes) -> Constants:
        shared, own = np.split(values, [len(_SHARED)])
        chosen = [*shared, *own.reshape(len(_BY_FRAMEWORK), -1)[:, code]]
        sizes = _SHARED | _BY_FRAMEWORK
        return UNFITTED._replace(**{name: sizes[name] * one for name, one in zip(sizes, chosen, strict=True)})

    values = fit(timed, constants_at, least=np.zeros(len(_SHARED) + len(_BY_FRAMEWORK) * len(frameworks)))
    return {name: Constants(*map(float, constants_at(values, code))) for code, name in enumerate(frameworks)}


def fit_constants(timed: TimedRuns, framework: str) -> Constants:
    """One of `fit_frameworks`."""
    return fit_frameworks(timed)[framework]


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


def errors(scored: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Each run's error in TTFT and TPOT as a share of the measurement, for the columns with this prefix.

    >>> run = {"ttft_ms": [50], "measured_ttft_ms": 100, "tpot_ms": 12.5, "measured_tpot_ms": 10}
    >>> errors(pd.DataFrame(run)).loc[0].to_dict()
    {'ttft': 0.5, 'tpot': 0.25}
    """
    times = [time for time in TIMES if f"{prefix}{time}_ms" in scored]
    ratios = {time: scored[f"{prefix}{time}_ms"] / scored[f"measured_{time}_ms"] for time in times}
    return (pd.DataFrame(ratios) - 1).abs()
