"""How far an estimate may be off: the errors on measured runs, and more for what no run had."""

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.candidates import split_of
from kernelscale.serving.closed_form.scheduler import Outcome, serve
from kernelscale.serving.closed_form.step_times import StepTimes
from kernelscale.serving.closed_form.steps import most_running
from kernelscale.serving.closed_form.workers import Load
from kernelscale.serving.constants import Constants, Widths
from kernelscale.serving.setup import Setup

LEVEL = 0.9
_FEW_USERS, _MANY_USERS = 4, 512  # the batches between which nearly all measured runs lie
# Guesses at what a feature without a measured run adds to the variance, as a share of the usual variance.
_UNCHECKED_SHARE, _MILD_SHARE = 1.0, 0.25
_MILD = ["Poisson arrivals", "several workers"]  # these change no kernel
_RUN_GPUS = ("h100_sxm", "h200_sxm", "b200_sxm", "b300_sxm", "gb200", "gb300")
_RUN_KINDS = (
    "attention", "windowed attention", "latent attention", "sparse attention (DSA)",
    "linear attention (GDN)", "MLP", "MoE",
)  # fmt: skip


def unchecked(setup: Setup, rows: pd.DataFrame) -> pd.DataFrame:
    """For each feature that no run behind the built-in constants had, whether each candidate uses it."""
    device = setup.stack.device
    split = split_of(rows)
    users = (np.minimum(rows.batch / rows.workers, most_running(rows)) / rows.dp).to_numpy()
    graphed = setup.graphs.graphed_up_to(split, rows.draft_tokens.to_numpy(), users)
    # The runs' servers captured graphs up to 512, so they back larger batches without one.
    features = {
        "a decode batch without a CUDA graph": (users > graphed) & (graphed < _MANY_USERS),
        "a KV cache that each step converts to 16 bits": setup.widens_cache,
        "a cached prefix": rows.prefix_tokens > 0,
        "speculative decoding": rows.draft_tokens > 0,
        "Poisson arrivals": rows.rate.notna() & (rows.arrivals == "poisson"),
        "several workers": (rows.workers > 1) & (rows.prefill_workers == 0),
        "prefill workers": rows.prefill_workers > 0,
        "a worker on several nodes": np.maximum(rows.tp * rows.dp, rows.prefill_tp * rows.prefill_dp)
        > device.node_gpus,
        f"the GPU {device.name}": device.name not in _RUN_GPUS,
        **{kind: kind not in _RUN_KINDS for kind in setup.model.kinds},
    }
    return pd.DataFrame(features, index=rows.index)


def count_unchecked(features: pd.DataFrame) -> Number:
    """What each row's features add to the variance of its errors, as a share of the usual variance."""
    return features @ np.where(features.columns.isin(_MILD), _MILD_SHARE, _UNCHECKED_SHARE)


def predictors(rows: pd.DataFrame) -> pd.DataFrame:
    """The power of each factor in `Widths`. At a rate, the load widens an interval by `shifted_times`."""
    users = rows.batch.fillna(1).astype(float)
    return pd.DataFrame(
        {
            "experts": rows.has_experts,
            "crowd": np.log2(users.clip(_FEW_USERS, _MANY_USERS) / _FEW_USERS),
            "lockstep": (users > 1) & rows.requests.notna() & (rows.length_spread == 0),
        },
        dtype=float,
    )


def widths_of(rows: pd.DataFrame, usual: Widths, own: Widths | None = None) -> Number:
    """The widths in TPOT and in TTFT of rows with `has_experts`, and the count of their `unchecked` features.

    A calibration has its `own` widths, but what its runs did not check is as uncertain as `usual`.
    """

    experts, crowd, lockstep = predictors(rows).to_numpy().T

    def of(widths: Widths) -> Array:
        tpot = widths.tpot * widths.tpot_experts**experts * widths.tpot_crowd**crowd
        ttft = widths.ttft * widths.ttft_experts**experts * widths.ttft_crowd**crowd
        return np.array([tpot, ttft * widths.ttft_lockstep**lockstep])

    return np.sqrt(of(own or usual) ** 2 + rows.unchecked.to_numpy() * of(usual) ** 2)


def shifted_times(
    times: StepTimes, traffic: Load, constants: Constants, outcome: Outcome, tpot_shift: Number,
    ttft_shift: Number,
) -> tuple[Array, Array]:  # fmt: skip
    """TTFT and TPOT at an end of their intervals: a width for the slow end, and its negative for the fast.

    A slower server is also a busier one at the same rate, so near its limit the interval opens upwards.
    The slow end also reaches the times on any faulty rows that others replace.
    """
    tpot_shift = np.where(tpot_shift > 0, np.maximum(tpot_shift, times.reach[:, 0]), tpot_shift)
    ttft_shift = np.where(ttft_shift > 0, np.maximum(ttft_shift, times.reach[:, 1]), ttft_shift)
    slowness = np.exp(tpot_shift)
    loaded = outcome
    if not np.isnan(traffic.rate).all():
        loaded = serve(times, traffic._replace(rate=traffic.rate * slowness), constants)
    with np.errstate(invalid="ignore", divide="ignore"):  # an overload's TTFT is infinite
        by_load = np.log(loaded.ttft_ms / outcome.ttft_ms)
        finite_ms = outcome.ttft_ms * np.exp(np.sign(ttft_shift) * np.hypot(by_load, ttft_shift))
    return np.where(np.isinf(outcome.ttft_ms), loaded.ttft_ms, finite_ms), loaded.tpot_ms * slowness


def with_intervals(
    times: StepTimes, traffic: Load, constants: Constants, tpot_width: Number, ttft_width: Number
) -> dict[str, Array]:
    """The fields of the `Outcome`, and the `_low_ms` and `_high_ms` of TTFT and TPOT."""
    outcome = serve(times, traffic, constants)
    results = outcome._asdict()
    for end, sign in (("low", -1), ("high", 1)):
        shifted = shifted_times(times, traffic, constants, outcome, sign * tpot_width, sign * ttft_width)
        results[f"ttft_{end}_ms"], results[f"tpot_{end}_ms"] = shifted
    return results
