"""From a load and its latency targets to the deployments that serve it, cheapest first."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed

from kernelscale.checks import as_number, check_whole
from kernelscale.devices import DEVICES, Device, find_device
from kernelscale.dtypes import precision
from kernelscale.errors import KernelscaleError, choices
from kernelscale.serving.calibration.saved import Calibration, CalibrationSource
from kernelscale.serving.candidates import as_list, combinations
from kernelscale.serving.closed_form.step_times import take
from kernelscale.serving.estimate.evaluation import TIMES, evaluate, with_note_texts
from kernelscale.serving.frameworks import FRAMEWORKS
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.config import ModelSource, read_model
from kernelscale.serving.model.precision import is_named, other_dtype
from kernelscale.serving.model.step import Split
from kernelscale.serving.notes import Note
from kernelscale.serving.options import OPTIONS, PER_ROW, check_names, only
from kernelscale.serving.sizing.fleet import MAX_WORKERS, SLOW, list_fleets
from kernelscale.serving.sizing.space import DEPLOYMENT, GPUS, Offer, list_dtypes, open_offer, stored_bytes

Names = str | Iterable[str]
COLUMNS = [
    "gpu", "framework", "dtype", "is_own_dtype", *DEPLOYMENT, "max_running", "gpus", "gpus_high", *TIMES,
    "goodput", "dollars_per_hour", "dollars_per_million_tokens", "is_tied", "feasible", "reason", "notes",
    "warnings",
]  # fmt: skip
_IDLE_RATE = 1e-6
_USUAL_JOBS = 4  # each process takes some 400 MB
_log = logging.getLogger(__name__)


class _Question(NamedTuple):
    """What is the same on every stack."""

    model: Model
    load: pd.DataFrame
    ttft_ms: float
    tpot_ms: float
    options: dict[str, Any]


def size(
    model: ModelSource, *, rate: float, isl: int, osl: int, ttft_ms: float, tpot_ms: float,
    gpu: Names | None = None, framework: Names | None = None, dtype: Names | None = None,
    prices: Mapping[str, float] | None = None, constants: Mapping[str, float] | None = None,
    calibration: CalibrationSource | None = None, n_jobs: int | None = None, **options: Any,
) -> pd.DataFrame:  # fmt: skip
    """Find the deployments that serve a rate within two targets, and rank them by cost or else by GPUs.

    There is a row for each stack, precision and split, and another with its best prefill workers::

        ks.size("Qwen/Qwen3-32B", rate=20, isl=4096, osl=512, ttft_ms=1000, tpot_ms=30,
                prices={"h200_sxm": 3.0}, framework="vllm").head()

    Args:
        model: Whatever `read_model` takes.
        rate: Requests a second.
        isl: Tokens in the mean prompt.
        osl: Tokens in the mean output.
        ttft_ms: The slowest acceptable mean time to the first token.
        tpot_ms: The slowest acceptable mean time per output token.
        gpu: Those to search. By default, the ones with a price, or else H100, H200, B200 and GB200.
        framework: Those to search; by default, all three.
        dtype: The weights' formats to search. By default, the checkpoint's, and the narrower of FP8 and NVFP4
            that the GPU computes in.
        prices: Dollars for an hour of each GPU.
        constants: As in `estimate_serving`.
        calibration: As in `estimate_serving`. It answers only for its own framework.
        n_jobs: The stacks to search side by side; by default one for each core, up to four. They go through
            joblib, whose `parallel_config` can choose another backend, such as Dask's.
        **options: Those of `estimate_serving`, but for what is searched.

    Returns:
        The best first. `gpus` meet the targets at the estimate, and `gpus_high` at the slow end of its
        interval, where NaN means that no count does. `goodput` is the highest rate that the `gpus` serve
        within the targets. A row `is_tied` with the best if it costs no more than the cheapest at the slow
        end. `is_own_dtype` marks the checkpoint's own precisions. A row that is not `feasible` has a
        `reason`, and the times of an idle server. `max_running` is the framework's default, unless you give
        it or the server would not start with it. `warnings` repeats the `notes` to read before acting.
    """
    model = read_model(model)
    if searched := [name for name in options if name in (*DEPLOYMENT, "batch", "requests")]:
        raise KernelscaleError(
            f"size takes no {searched[0]}: it searches the deployments for a steady rate. Use sweep_serving."
        )
    check_names(options)
    options |= {"rate": rate, "isl": isl, "osl": osl}
    for name, value in options.items():
        OPTIONS[name].checked(name, value)
    _positive("rate", rate)
    if isinstance(calibration, str | os.PathLike):  # another process may not find the file
        calibration = Calibration.load(calibration)
    question = _Question(
        model,
        combinations(**only(PER_ROW, options)),
        _positive("ttft_ms", ttft_ms),
        _positive("tpot_ms", tpot_ms),
        options | {"constants": constants, "calibration": calibration},
    )
    price_of = _check_prices(gpu, prices)
    stacks = list(product(price_of, _check_frameworks(framework)))
    dtypes = None if dtype is None else list(dict.fromkeys(as_list("dtype", dtype)))
    n_jobs = min(cpu_count(), _USUAL_JOBS) if n_jobs is None else check_whole("n_jobs", n_jobs)

    tasks = (delayed(_size_stack)(question, *stack, dtypes) for stack in stacks)
    _log.info("Searching the stacks. Each takes about ten seconds the first time, to fit its tables.")
    parts = []
    for part in Parallel(min(n_jobs, len(stacks)), return_as="generator")(tasks):
        parts.append(part)
        _log.info("%d of %d: %s %s", len(parts), len(stacks), part.gpu[0], part.framework[0])
    rows = pd.concat(parts, ignore_index=True).reindex(
        columns=[*COLUMNS, "weights_gib", "usable_gib", "starts"]
    )
    if rows.tp.isna().all():
        raise KernelscaleError(rows.reason[0])
    return _ranked(rows, {device.name: price for device, price in price_of.items()}, question)


def _positive(name: str, value: Any) -> float:
    if not 0 < (number := as_number(name, value, "a number, such as 2 or 3.5")) < math.inf:
        raise KernelscaleError(f"{name}={number:g} cannot be: use a finite number above 0.")
    return number


def _check_prices(gpu: Names | None, prices: Mapping[str, float] | None) -> dict[Device, float]:
    """The price of each GPU to search; NaN without prices."""
    if not isinstance(prices, Mapping | None):
        raise KernelscaleError(f"prices={prices!r:.60} names no GPU. Give a dict, as {{'h200_sxm': 3.0}}.")
    if not prices:
        return dict.fromkeys(map(_find_gpu, as_list("gpu", GPUS if gpu is None else gpu)), math.nan)
    priced = {_find_gpu(name): _positive(f"The price of {name}", price) for name, price in prices.items()}
    if len(priced) < len(prices):
        raise KernelscaleError(f"Two of {', '.join(prices)} name one GPU. Give each GPU one price.")
    devices = priced if gpu is None else list(map(_find_gpu, as_list("gpu", gpu)))
    if unpriced := [device.name for device in devices if device not in priced]:
        raise KernelscaleError(
            f"{unpriced[0]} has no price, so it cannot be ranked. Give one, or leave it out."
        )
    return {device: priced[device] for device in devices}


def _find_gpu(name: Any) -> Device:
    if device := find_device(str(name).lower()):
        return device
    raise KernelscaleError(f"There is no GPU {name!r}. {choices(name, (one.name for one in DEVICES))}")


def _check_frameworks(framework: Names | None) -> list[str]:
    names = [
        str(name).lower() for name in as_list("framework", FRAMEWORKS if framework is None else framework)
    ]
    if unknown := [name for name in names if name not in FRAMEWORKS]:
        raise KernelscaleError(f"There is no framework {unknown[0]!r}. {choices(unknown[0], FRAMEWORKS)}")
    return list(dict.fromkeys(names))


def _size_stack(
    question: _Question, device: Device, framework: str, dtypes: Sequence[str | None] | None
) -> pd.DataFrame:
    """The rows of one GPU and framework."""
    model, load, ttft_ms, tpot_ms, options = question
    servers, parts = [], []
    for dtype in dtypes or list_dtypes(model, device):
        try:
            servers.append(open_offer(model, device.name, framework, dtype, load, options))
        except KernelscaleError as error:  # one stack may lack what the others have
            names = {"gpu": device.name, "framework": framework, "dtype": dtype or model.dtype}
            is_own = not is_named(dtype) or dtype == model.dtype
            refused = names | {"is_own_dtype": is_own, "reason": str(error), "notes": "", "warnings": ""}
            parts.append(pd.DataFrame([refused]))
    if servers:
        counts = _count(servers, ttft_ms, tpot_ms)
        parts += [
            _describe(one, counts[counts.server == number], question) for number, one in enumerate(servers)
        ]
    return pd.concat(parts, ignore_index=True)


def _count(servers: list[Offer], ttft_ms: float, tpot_ms: float) -> pd.DataFrame:
    """The counts of each split that can meet the targets: alone, and behind its best prefill workers."""
    rows, fleets = list_fleets(servers, ttft_ms, tpot_ms)
    rivals = rows.groupby(["server", *Split._fields, "prefill_workers"]).ngroup().to_numpy()
    counts = fleets.fewest(rivals).assign(server=rows.server, place=rows.place, rivals=rivals)
    counts = counts.dropna().sort_values("gpus", kind="stable").drop_duplicates("rivals")
    fleets = take(fleets, counts.index.to_numpy())
    chosen = fleets.with_traffic(workers=counts.workers, prefill_workers=counts.prefill_workers)
    slow = fleets.with_targets(end=SLOW).fewest(np.arange(len(counts)))
    return counts.assign(gpus_high=slow.gpus.to_numpy(), goodput=chosen.goodput())


def _describe(server: Offer, counts: pd.DataFrame, question: _Question) -> pd.DataFrame:
    """One server's rows, with their times, reasons and notes."""
    setup, tuning, rows, times = server
    is_listed = (rows.prefill_workers == 0) | rows.index.isin(counts.place)
    rows = rows[is_listed]
    counts = counts.set_index("place").reindex(rows.index)
    is_met = counts.gpus.notna()
    asked = rows.assign(
        workers=counts.workers.fillna(1),
        prefill_workers=counts.prefill_workers.fillna(0),
        rate=rows.rate.where(is_met, _IDLE_RATE),
        accepted_tokens=rows.accepted_tokens.mask(rows.is_accepted_guessed),
    )
    rows = evaluate(setup, asked[PER_ROW], tuning, take(times, is_listed.to_numpy())).rows
    is_missed = ~is_met & (rows.reason == "")
    rows.loc[is_missed, "reason"] = [_binding(row, question) for row in rows[is_missed].itertuples()]
    is_narrower = precision(setup.dtypes.dense).stored_bytes < stored_bytes(setup.model)
    if is_narrower and other_dtype(setup.model, setup.server.dtype):
        text = f"This takes a checkpoint in {setup.dtypes.dense}, whose quality is not estimated."
        rows["notes"] = rows.notes.map(lambda notes: (*notes, Note("assumption", text, "warning")))
    found = counts[["workers", "gpus", "gpus_high", "goodput"]]
    return with_note_texts(rows).assign(**server.names, **found, starts=asked.starts)


def _binding(row: Any, question: _Question) -> str:
    """Which target a server misses even when it is idle."""
    times_ms = ("TTFT", row.ttft_ms, question.ttft_ms), ("TPOT", row.tpot_ms, question.tpot_ms)
    missed = [
        f"its {name} is {idle_ms:,.1f} ms, over the target of {target_ms:g}"
        for name, idle_ms, target_ms in times_ms
        if idle_ms > target_ms
    ]
    if missed:
        return f"Even when idle, {' and '.join(missed)}."
    return f"It would take more than {MAX_WORKERS:,} workers. Use a lower rate or looser targets."


def _ranked(rows: pd.DataFrame, price_of: dict[str, float], question: _Question) -> pd.DataFrame:
    price = rows.gpu.map(price_of)
    million_tokens_per_hour = 3600 * question.load.rate[0] * question.load.osl[0] / 1e6
    rows = rows.assign(
        dollars_per_hour=rows.gpus * price,
        dollars_per_million_tokens=rows.gpus * price / million_tokens_per_hour,
        feasible=rows.gpus.notna(),
    )
    cost = rows.gpus * price.fillna(1)
    # Of equal costs, the one with the most to spare. Of those that miss, the one that comes nearest.
    excess = np.fmax(rows.ttft_ms / question.ttft_ms, rows.tpot_ms / question.tpot_ms)
    cannot_run = ~rows.starts.eq(True)
    lacking_gib = rows.weights_gib - rows.usable_gib
    order = np.lexsort([lacking_gib, excess, -rows.goodput, cost.round(9), cannot_run])
    safe_cost = (rows.gpus_high * price.fillna(1)).min()
    rows["is_tied"] = rows.feasible & ~(cost > safe_cost)
    rows = rows.astype(dict.fromkeys([*DEPLOYMENT, "max_running", "gpus", "gpus_high"], "Int64"))
    return rows.iloc[order][COLUMNS].reset_index(drop=True)
