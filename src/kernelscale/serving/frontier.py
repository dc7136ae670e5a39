"""For each pair of targets, the set-ups of a GPU that are the smallest at some rate.

Each comes with the highest rate of one worker, so that sizing it for any rate is a division.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from kernelscale.devices import Device
from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Array
from kernelscale.serving.candidates import PREFILL_SPLIT, combinations
from kernelscale.serving.closed_form.step_times import take
from kernelscale.serving.estimate.evaluation import evaluate
from kernelscale.serving.frameworks import FRAMEWORKS
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.step import Split
from kernelscale.serving.options import PER_ROW
from kernelscale.serving.sizing.fleet import FAST, SLOW, Fleets, list_fleets
from kernelscale.serving.sizing.space import Offer, list_dtypes, open_offer

RATES = np.geomspace(0.1, 10_000, 2000)  # requests a second, for which the smallest set-up is kept
TARGETS = ["ttft_ms", "tpot_ms"]
SHARES = {
    "share_attention": ("attention", "Mamba2", "projections"),
    "share_feedforward": ("MLP", "MoE"),
    "share_communication": ("collectives",),
    "share_other": ("output head", "element-wise"),
}
# So many requests a second that the counts of workers are as good as continuous.
_HUGE_RATE, _FEW_WORKERS, _MOST_WORKERS = 1e7, 1e3, 1e11
# Both pools add to the TTFT. The decoders may take these parts of what an idle server leaves of it.
_DECODER_PARTS = (0.1, 0.4, 0.8)
_DIGITS = 4


def find_frontier(
    model: Model, device: Device, isl: int, osl: int, ttft_ms: Sequence[float], tpot_ms: Sequence[float]
) -> pd.DataFrame:
    """The rows of every pair of targets that can be met, among the candidates that `size` tries by default.

    Returns:
        The targets and the set-up. `worker_rate` and `prefill_rate` are the most requests a second for one
        worker of each pool; those with `slow_` hold at the slow end of the interval, or are 0. At that full
        load come `tokens_per_s_per_gpu` with its interval, and each `share_` of TPOT in per cent.
    """
    load = combinations(rate=1, isl=isl, osl=osl)
    servers = []
    for framework in FRAMEWORKS:
        for dtype in list_dtypes(model, device):
            with suppress(KernelscaleError):  # `size` gives the reason
                servers.append(open_offer(model, device.name, framework, dtype, load, {}))
    if not any(server.rows.starts.any() for server in servers):
        return pd.DataFrame()
    setups, fleets = list_fleets(servers, np.inf, np.inf)
    fleets = fleets.with_traffic(rate=_HUGE_RATE)
    setups = setups[["server", "place", *Split._fields, *PREFILL_SPLIT]].assign(
        fleet=setups.index,
        gpus_each=fleets.gpus_each,
        prefill_gpus_each=np.where(fleets.is_disaggregated, fleets.prefill_gpus_each, 0),
    )
    rows = pd.concat([_alone(setups, fleets, ttft_ms, tpot_ms), _paired(setups, fleets, ttft_ms, tpot_ms)])
    if rows.empty:
        return pd.DataFrame()
    rows = pd.concat([_smallest(part) for _, part in rows.groupby(TARGETS)], ignore_index=True)
    rows = _with_ends(rows, _aimed(fleets, rows), osl)
    rows = pd.concat([_explained(servers[part.server.iloc[0]], part) for _, part in rows.groupby("server")])
    rows[list(PREFILL_SPLIT)] = rows[list(PREFILL_SPLIT)].where(rows.prefill_gpus_each > 0, 0)
    helping = ["server", "place", "fleet", "gpus_each", "prefill_gpus_each", "decoder_part"]
    return rows.drop(columns=helping).sort_index()


def count_gpus(rows: pd.DataFrame, rate: float | Array) -> Array:
    """The GPUs with which each set-up serves a rate. A column of rates gives a row of counts for each.

    >>> setup = {"tp": 2, "dp": 1, "worker_rate": 4.0, "prefill_tp": 1, "prefill_dp": 1, "prefill_rate": 2.5}
    >>> count_gpus(pd.DataFrame([setup]), 9).tolist()
    [10.0]
    """
    workers = np.ceil(rate / rows.worker_rate.to_numpy())
    prefill_workers = np.ceil(rate / rows.prefill_rate.fillna(np.inf).to_numpy())
    gpus_each, prefill_gpus_each = rows.tp * rows.dp, rows.prefill_tp * rows.prefill_dp
    return np.asarray(workers * gpus_each.to_numpy() + prefill_workers * prefill_gpus_each.to_numpy())


def _aimed(fleets: Fleets, rows: pd.DataFrame) -> Fleets:
    """The fleet of each row, with those of the targets that it has."""
    targets = {name: rows[name].to_numpy(float) for name in TARGETS if name in rows}
    return take(fleets, rows.fleet.to_numpy()).with_targets(**targets)


def _most_rate(fleets: Fleets, pool: str = "workers") -> Array:
    """For one worker of a pool, beside plenty of the other unless that is counted already; NaN if none."""
    if pool == "workers":
        fleets = fleets.with_traffic(prefill_workers=np.where(fleets.is_disaggregated, _MOST_WORKERS, 0))
    precision = 0.01 if (fleets.end == FAST).all() else 10**-_DIGITS  # the fast end is only drawn
    return _rounded_down(fleets.traffic.rate / fleets.least(pool, _FEW_WORKERS, _MOST_WORKERS, precision))


def _rounded_down(rate: Array) -> Array:
    scale = 10 ** (_DIGITS - 1 - np.floor(np.log10(rate)))
    return np.asarray(np.floor(rate * scale) / scale)


def _under(setups: pd.DataFrame, name: str, targets_ms: Sequence[float]) -> pd.DataFrame:
    return setups.merge(pd.DataFrame({name: targets_ms}), how="cross")


def _alone(
    setups: pd.DataFrame, fleets: Fleets, ttft_ms: Sequence[float], tpot_ms: Sequence[float]
) -> pd.DataFrame:
    """Workers that run their own prompts. Each target sets a limit, and the lower one holds."""
    setups = setups[setups.prefill_gpus_each == 0]
    by_ttft, by_tpot = _under(setups, "ttft_ms", ttft_ms), _under(setups, "tpot_ms", tpot_ms)
    by_ttft["ttft_rate"] = _most_rate(_aimed(fleets, by_ttft))
    by_tpot["tpot_rate"] = _most_rate(_aimed(fleets, by_tpot))
    rows = by_ttft.dropna().merge(by_tpot.dropna(), on=list(setups))
    rows["worker_rate"] = np.minimum(rows.pop("ttft_rate"), rows.pop("tpot_rate"))
    return _worth_their_gpus(rows, TARGETS, "gpus_each", "worker_rate")


def _paired(
    setups: pd.DataFrame, fleets: Fleets, ttft_ms: Sequence[float], tpot_ms: Sequence[float]
) -> pd.DataFrame:
    """The best decoders of each server under a TPOT, behind its best prefill workers under a TTFT."""
    pairs = setups[setups.prefill_gpus_each > 0]
    is_even = (pairs[list(Split._fields)].to_numpy() == pairs[list(PREFILL_SPLIT)].to_numpy()).all(axis=1)
    decoders = _under(pairs[is_even], "tpot_ms", tpot_ms)
    decoders["rate"] = _most_rate(_aimed(fleets, decoders))
    decoders = _worth_their_gpus(decoders.dropna(), ["server", "tpot_ms"], "gpus_each", "rate")
    feeders = _under(pairs[is_even], "ttft_ms", ttft_ms)
    feeders["rate"] = _most_rate(
        _aimed(fleets, feeders).with_traffic(workers=_MOST_WORKERS), "prefill_workers"
    )
    feeders = _worth_their_gpus(feeders.dropna(), ["server", "ttft_ms"], "gpus_each", "rate")

    rows = pairs.merge(decoders[["server", *Split._fields, "tpot_ms"]])
    rows = rows.merge(feeders[["server", *PREFILL_SPLIT, "ttft_ms"]])
    rows = _under(rows, "decoder_part", _DECODER_PARTS)
    rows["worker_rate"], rows["prefill_rate"] = _pool_rates(
        _aimed(fleets, rows), rows.decoder_part.to_numpy()
    )
    return rows.dropna()


def _pool_rates(fleets: Fleets, decoder_part: Array) -> tuple[Array, Array]:
    """The most for one worker and for one prefill worker, at which both targets hold."""
    is_paired = fleets.is_disaggregated
    idle = fleets.with_traffic(workers=_MOST_WORKERS, prefill_workers=np.where(is_paired, _MOST_WORKERS, 0))
    idle_ms, _ = idle.latencies_ms()
    decoder_ms = np.where(is_paired, idle_ms + decoder_part * (fleets.ttft_ms - idle_ms), fleets.ttft_ms)
    worker_rate = _most_rate(fleets.with_targets(ttft_ms=decoder_ms))
    is_open = is_paired & ~np.isnan(worker_rate)
    prefill_rate = np.full(len(is_open), np.nan)
    counted = take(fleets.with_traffic(workers=_HUGE_RATE / worker_rate), is_open)
    prefill_rate[is_open] = _most_rate(counted, "prefill_workers")
    return np.where(is_paired & np.isnan(prefill_rate), np.nan, worker_rate), prefill_rate


def _worth_their_gpus(rows: pd.DataFrame, by: list[str], gpus: str, rate: str) -> pd.DataFrame:
    """Those that serve more for each GPU than any smaller worker. Sizes double, so no other can win."""
    rows = rows.assign(per_gpu=rows[rate] / rows[gpus]).sort_values(
        [gpus, "per_gpu"], ascending=[True, False]
    )
    is_best = rows.per_gpu == rows.groupby(by).per_gpu.cummax()
    return rows[is_best].drop_duplicates([*by, "per_gpu"]).drop(columns="per_gpu")


def _smallest(rows: pd.DataFrame) -> pd.DataFrame:
    """Those that win at one of the `RATES`, as `size` ranks them: by GPUs, and then by goodput."""
    rates = RATES[:, None]
    pools = rows[["worker_rate", "prefill_rate"]].to_numpy().T
    goodput = np.fmin(*(np.ceil(rates / pool) * pool for pool in pools))
    gpus = count_gpus(rows, rates)
    winners = np.where(gpus == gpus.min(axis=1, keepdims=True), goodput, 0).argmax(axis=1)
    return rows.iloc[np.unique(winners)]


def _with_ends(rows: pd.DataFrame, fleets: Fleets, osl: int) -> pd.DataFrame:
    def tokens_per_s_per_gpu(worker_rate: Array, prefill_rate: Array) -> Array:
        gpu_s = rows.gpus_each / worker_rate + np.nan_to_num(rows.prefill_gpus_each / prefill_rate)
        return np.asarray(np.nan_to_num(osl / gpu_s).round(1))

    part = rows.decoder_part.to_numpy()
    slow, fast = (_pool_rates(fleets.with_targets(end=end), part) for end in (SLOW, FAST))
    # A worker that needs no balancer has a narrower interval.
    single = fleets._replace(widths=fleets.widths[:, [0, 1, 0, 1]]).with_targets(end=SLOW)
    alone_rate = np.full(len(rows), np.nan)
    alone_rate[~fleets.is_disaggregated] = np.nan_to_num(_most_rate(take(single, ~fleets.is_disaggregated)))
    estimate = tokens_per_s_per_gpu(rows.worker_rate.to_numpy(), rows.prefill_rate.to_numpy())
    return rows.assign(
        slow_worker_rate=np.nan_to_num(slow[0]),
        slow_prefill_rate=slow[1],
        slow_alone_rate=alone_rate,
        tokens_per_s_per_gpu=estimate,
        tokens_low=tokens_per_s_per_gpu(*slow),
        # The fast end shares the TTFT out anew, at times worse. The estimate's rates hold there too.
        tokens_high=np.maximum(tokens_per_s_per_gpu(*fast), estimate),
    )


def _explained(server: Offer, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the names, where the TPOT goes at full load, and the doubts about the tables behind it."""
    places = rows.place.to_numpy()
    times, constants = take(server.times, places), server.tuning.constants
    asked = server.rows.loc[places, PER_ROW].set_axis(rows.index)
    asked["rate"] = rows.worker_rate
    asked["prefill_workers"] = np.ceil(rows.worker_rate / rows.prefill_rate).fillna(0)
    served, timed = evaluate(server.setup, asked, server.tuning, times)

    sequences = np.minimum(1 + served.running.to_numpy(), times.max_running)
    step_ms = np.minimum(times.decode_ms(sequences, constants), served.tpot_ms)
    kernel_ms = np.minimum(times.decode(sequences), step_ms)
    parts_ms = {
        name: sum(one.total_ms[1::2] for one in timed if one.call.group in groups)
        / served.decode_step_ms
        * kernel_ms
        for name, groups in SHARES.items()
    }
    parts_ms |= {"share_host": step_ms - kernel_ms, "share_prompts": served.tpot_ms - step_ms}
    shares = (100 * pd.DataFrame(parts_ms).div(served.tpot_ms, axis=0)).round().astype(int)
    doubts = [" ".join(note.text for note in notes if note.kind == "doubt") for notes in served.notes]
    return rows.assign(**server.names, **shares, doubts=doubts)
