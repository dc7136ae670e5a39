"""Hold the estimates against a user's own benchmark, and fit the constants to it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.devices import find_device
from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError, warn
from kernelscale.kernels.base import Array
from kernelscale.serving.calibration import TIMES
from kernelscale.serving.calibration.fit import SERVER, TimedRuns, fit, time_runs
from kernelscale.serving.calibration.runs import read_runs
from kernelscale.serving.calibration.saved import LEAST_RUNS, Calibration
from kernelscale.serving.candidates import combinations
from kernelscale.serving.constants import Constants, built_in, least_value
from kernelscale.serving.estimate.intervals import LEVEL
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.config import ModelSource, read_model
from kernelscale.serving.options import OPTIONS, PER_ROW, check_names
from kernelscale.tables.sources import Source

MAX_RUNS = 5000
_FOLDS = 10
# What a user's runs may move, each with how far one server plausibly lies from the framework's value.
_SIZES = {
    "step_overhead_ms": 1.0, "sequence_overhead_ms": 0.04, "request_overhead_ms": 15.0, "launch_ms": 0.1,
    "prefill_slowdown": 0.2, "decode_slowdown": 0.15, "lag_steps": 1.0,
}  # fmt: skip
_TRUST = 0.02  # about the error that is left in a calibrated TPOT
_POOR_ERROR, _POOR_RATIO = 0.15, 1.6
_LEAST_WIDTHS = {"tpot": 0.03, "ttft": 0.1}  # repeats of one setting differ by about this much


def calibrate_serving(runs: Source, *, model: ModelSource | None = None, **settings: Any) -> Calibration:
    """Compare the estimates with your own runs, fit the constants, and find the error on runs left out.

    The constants move from the framework's own only as far as the runs demand. With fewer than five runs,
    nothing is fitted, and the result says how many more it needs. For example::

        runs = pd.DataFrame({"batch": [1, 4, 8, 16, 32], "tpot_ms": [11, 11.5, 12, 13, 15]})  # made up
        server = {"model": "Qwen/Qwen3-32B", "gpu": "h200_sxm", "framework": "vllm", "tp": 2}
        mine = ks.calibrate_serving(runs.assign(isl=1024, osl=512), **server)
        ks.estimate_serving(**server, rate=2, isl=1024, osl=512, calibration=mine)

    Args:
        runs: Result files of `vllm bench serve`, SGLang's `bench_serving` or GuideLLM, a folder of them, or
            a plain table. All are of one model on one GPU and framework.
        model: Whatever `read_model` takes; else the one that the runs name.
        **settings: `gpu`, `framework`, and any other argument of `estimate_serving` that the runs do not
            record, such as `tp`. One that contradicts a run is refused.
    """
    rows = read_runs(runs)
    if len(rows) > MAX_RUNS:
        raise KernelscaleError(
            f"{len(rows):,} runs are more than {MAX_RUNS:,}. Calibrate on a sample of them."
        )
    model = _named_model(rows) if model is None else read_model(model)
    check_names(settings)
    given = {
        name: OPTIONS[name].checked(name, value) for name, value in settings.items() if value is not None
    }
    version = given.pop("version", None)
    rows = _with_settings(rows.drop(columns="config", errors="ignore"), given)
    stack = {name: _only(rows, name) for name in ("gpu", "framework")}
    timed = time_runs(rows.assign(model=model.name, **stack), model=model, version=version)
    if len(unfit := timed.rows[timed.rows.max_batch == 0]):
        raise KernelscaleError(
            f"{unfit.source.iloc[0]}: by our count not even one request fits in memory, so this is not the "
            "server that ran. Check tp, dtype and gpu_memory_utilization."
        )

    warn(*_doubts(rows, timed.rows))
    calibration = fit_calibration(model, timed)
    if not calibration.runs_needed:
        warn(*_misfit(calibration.runs))
    return calibration


def fit_calibration(model: Model, timed: TimedRuns) -> Calibration:
    """The calibration of some runs of one model on one stack."""
    settings = pd.DataFrame(timed.rows.settings.tolist(), timed.rows.index)
    framework, version = settings.pop("framework").iloc[0], settings.pop("version").iloc[0]
    default = built_in(framework)[0]
    table = timed.rows[["source", "model"]].join(settings)
    table = table.join(timed.rows[[*PER_ROW, "measured_ttft_ms", "measured_tpot_ms"]])
    table = table.join(timed.predict(default, "default_"))
    features = tuple(dict.fromkeys(name for names in timed.rows.features for name in names))
    record = partial(
        Calibration, framework, features=features, config_json=model.config_json, version=version
    )
    if len(table) < LEAST_RUNS:
        return record(default, None, None, runs=table.assign(ttft_ms=np.nan, tpot_ms=np.nan))
    table = table.join(_left_out(timed, default))
    widths = {time: _width(table, time) for time in TIMES}
    return record(_fit(timed, default), widths["tpot"], widths["ttft"], runs=table)


def _named_model(rows: pd.DataFrame) -> Model:
    name = _only(rows, "config" if "config" in rows and rows.config.notna().all() else "model")
    try:
        return read_model(name)
    except KernelscaleError as error:
        raise KernelscaleError(
            f"{error}\nThe runs name this model. Give another as model (--model)."
        ) from error


def _only(rows: pd.DataFrame, name: str) -> str:
    """The one value that all runs have in a column."""
    given: list[str] = rows[name].dropna().astype(str).tolist() if name in rows else []
    values = list({_meaning(name, value): value for value in given}.values())
    argument = "model" if name == "config" else name
    if not values:
        raise KernelscaleError(f"The runs do not name their {argument}. Give {argument} (--{argument}).")
    if len(values) > 1:
        raise KernelscaleError(
            f"The runs have more than one {argument}: {', '.join(values[:4])}. Calibrate each apart."
        )
    return str(values[0])


def _meaning(name: str, value: Any) -> Any:
    """One spelling for a setting, so that `H200` agrees with `h200_sxm`, and `bf16` with `bfloat16`."""
    if not isinstance(value, str) or name not in SERVER:
        return value
    device = find_device(value) if name == "gpu" else None
    return device.name if device else canonical(value)


def _with_settings(rows: pd.DataFrame, given: dict[str, Any]) -> pd.DataFrame:
    """Fill in what the runs do not record, and check every argument as `estimate_serving` would."""
    rows = rows.assign(isl=rows.isl.round(), osl=rows.osl.round(), prefix_tokens=rows.prefix_tokens.round())
    for name, value in given.items():
        recorded = rows[name] if name in rows else pd.Series(np.nan, rows.index)
        is_other = recorded.notna() & (recorded.map(partial(_meaning, name)) != _meaning(name, value))
        if is_other.any():
            raise KernelscaleError(
                f"{name}={value} contradicts {rows.source[is_other].iloc[0]}, which has "
                f"{recorded.convert_dtypes()[is_other].iloc[0]}. Leave out {name}, or that run."
            )
        rows[name] = value
    if "arrivals" in given and rows.rate.notna().any():
        rows["arrivals"] = rows.arrivals.where(rows.rate.notna())
    for source, run in zip(rows.source, rows.filter(PER_ROW).to_dict("records"), strict=True):
        try:
            combinations(**{str(name): value for name, value in run.items() if pd.notna(value)})
        except KernelscaleError as error:
            raise KernelscaleError(f"{source}: {error}") from error
    return rows


def _fit(timed: TimedRuns, start: Constants) -> Constants:
    """`start`, moved as far as these runs demand."""
    first, sizes = np.array([[getattr(start, name), size] for name, size in _SIZES.items()]).T

    def constants_at(moves: Array) -> Constants:
        return start._replace(**dict(zip(_SIZES, (first + moves * sizes).tolist(), strict=True)))

    least = np.array([least_value(name) for name in _SIZES])
    return constants_at(fit(timed, constants_at, (least - first) / sizes, _TRUST))


def _left_out(timed: TimedRuns, start: Constants) -> pd.DataFrame:
    """Each run's times from constants fitted to other runs. Repeats of one setting are left out together."""
    setting = timed.rows.groupby(PER_ROW, dropna=False, sort=False).ngroup().to_numpy()
    if setting.max() == 0:
        raise KernelscaleError("All the runs have the same settings. Add runs at other loads or lengths.")
    folds = setting % _FOLDS
    parts = [
        timed.only(folds == fold).predict(_fit(timed.only(folds != fold), start)) for fold in np.unique(folds)
    ]
    return pd.concat(parts)


def _width(table: pd.DataFrame, time: str) -> float | None:
    """The width that would hold a further run's error, from those of the runs left out."""
    from scipy.stats import t

    sizes = np.log(table[f"{time}_ms"] / table[f"measured_{time}_ms"]).abs()
    sizes = np.sort(sizes[np.isfinite(sizes)])
    if len(sizes) < LEAST_RUNS:
        return None
    rank = int(np.ceil(LEVEL * (len(sizes) + 1)))
    # With enough runs it is the conformal quantile. Fewer need the assumption that errors are normal.
    normal = t.ppf((1 + LEVEL) / 2, len(sizes)) * np.sqrt(np.mean(sizes**2))
    return float(max(sizes[rank - 1] if rank < len(sizes) else normal, _LEAST_WIDTHS[time]))


def _doubts(given: pd.DataFrame, runs: pd.DataFrame) -> Iterator[str]:
    """Warnings on settings that were assumed, and that would change the estimates much."""
    if (given.length_spread.isna() & (given.batch > 1) & given.requests.notna()).any():
        yield (
            "Some runs do not record how their lengths varied, and are taken to be all equal. That keeps "
            "users in step, and can raise TTFT severalfold. Give length_spread (--length-spread), even if 0."
        )
    crowded = runs[np.minimum(runs.batch, runs.workers * runs.max_running) > runs.workers * runs.max_batch]
    if len(crowded):
        yield (
            f"By our count the cache has no room for the users of {len(crowded)} of the runs, such as "
            f"{crowded.source.iloc[0]}. If it had room, check tp, kv_dtype and gpu_memory_utilization."
        )


def _misfit(table: pd.DataFrame) -> Iterator[str]:
    """A warning if TPOT is so far off that a setting is probably wrong."""
    error = (table.tpot_ms / table.measured_tpot_ms - 1).abs().median()
    ratio = (table.default_tpot_ms / table.measured_tpot_ms).median()
    if error > _POOR_ERROR or max(ratio, 1 / ratio) > _POOR_RATIO:
        yield (
            f"The built-in constants give {ratio:.2f} times the measured TPOT, and the calibrated ones are "
            f"off by {error:.0%}. Check that the split, dtypes, prefix and drafts are those of the server."
        )
