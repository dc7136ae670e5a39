"""Time the steps of measured runs, and fit constants to them.

A run is a row with its `model` (or its `config`), its options, and its `measured_ttft_ms` and
`measured_tpot_ms`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Array
from kernelscale.serving.calibration import TIMES
from kernelscale.serving.candidates import complete
from kernelscale.serving.closed_form.scheduler import load_of, serve
from kernelscale.serving.closed_form.step_times import StepTimes, join, take
from kernelscale.serving.closed_form.steps import time_steps, with_limits
from kernelscale.serving.constants import Constants
from kernelscale.serving.estimate.intervals import count_unchecked, unchecked
from kernelscale.serving.model.config import read_model
from kernelscale.serving.model.step import Split
from kernelscale.serving.options import PER_SETUP
from kernelscale.serving.server import Server
from kernelscale.serving.setup import Setup, open_setup

# A run's `version` is that of its server, which the collection's tables rarely have.
SERVER = [name for name in PER_SETUP if name != "version"]
_WEIGHTS = (0.5, 1.0)  # TTFT is the noisier
_SMALL_ERROR = 0.07  # beyond this, an error counts less and less: some runs are mislabelled
_STEP = 1e-6
_LARGEST_ERROR = 5.0  # in natural logarithms; stands in for an overload's infinite TTFT


class TimedRuns(NamedTuple):
    """Complete runs, each with the `settings` of its server, and the times of their steps."""

    rows: pd.DataFrame
    times: StepTimes

    def only(self, chosen: Any) -> "TimedRuns":
        """The runs for which `chosen` is true."""
        chosen = np.asarray(chosen)
        return TimedRuns(self.rows[chosen], take(self.times, chosen))

    def predict(self, constants: Constants, prefix: str = "") -> pd.DataFrame:
        """Each run's `ttft_ms` and `tpot_ms`, after this prefix. NaN where not one request fits."""
        outcome = serve(self.times, load_of(self.rows), constants)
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
        model = read_model(server.pop("model", rows[name].iloc[0]))
        setup = open_setup(model, Server(**server))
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
    splits = rows[list(Split._fields)].to_numpy()
    rows = rows.assign(
        settings=pd.Series([setup.settings(Split(*split)) for split in splits], rows.index),
        has_experts=setup.model.has_experts,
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

    traffic, count = load_of(timed.rows), len(timed.rows)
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
