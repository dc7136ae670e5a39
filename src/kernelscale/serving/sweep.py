"""Many batches and splits of one model at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.serving.candidates import Values, list_candidates
from kernelscale.serving.config import ModelSource
from kernelscale.serving.setup import Setup, open_setup
from kernelscale.serving.steady import Constants, calibration, choose_constants, steady_state

NODE_GPUS = 8  # the collectives were timed within one node
_RESULTS = [
    "ttft_ms", "ttft_low_ms", "ttft_high_ms", "tpot_ms", "tpot_low_ms", "tpot_high_ms",
    "tokens_per_s_per_gpu", "decode_step_ms", "weights_gib", "cache_gib", "usable_gib", "max_batch",
]  # fmt: skip


def sweep_serving(
    model: ModelSource, *, gpu: str, framework: str, batch: Values, isl: Values, osl: Values, tp: Values = 1,
    ep: Values = 1, dp: Values = 1, constants: Mapping[str, float] | None = None, **options: Any,
) -> pd.DataFrame:  # fmt: skip
    """`estimate_serving` for every combination of the values given: one row each, with its numbers.

    A candidate that is not `feasible` stays, with its `reason`. If only its cache is too large, it has the
    times of a server that queues what does not fit; otherwise its times are NaN. For example::

        rows = ks.sweep_serving("Qwen/Qwen3-32B", gpu="h200_sxm", framework="vllm", dtype="fp8",
                                tp=[1, 2, 4, 8], batch=range(1, 251), isl=4096, osl=512)
        rows.query("feasible and tpot_ms < 30").nlargest(1, "tokens_per_s_per_gpu")
    """
    setup = open_setup(model, gpu, framework, **options)
    rows = possible(setup, tp=tp, ep=ep, dp=dp, isl=isl, osl=osl, batch=batch)
    return evaluate(setup, rows, choose_constants(setup.stack.framework, constants or {}))


def possible(setup: Setup, **given: Values) -> pd.DataFrame:
    """`list_candidates`, with a reason too for those that span more than a node."""
    rows = list_candidates(setup.model, **given)
    too_wide = (
        "tp × dp = " + rows.gpus.astype(str) + f" GPUs span more than a node of {NODE_GPUS}, and no table "
        "times the network between nodes. Use fewer."
    )
    return rows.assign(reason=rows.reason.mask((rows.reason == "") & (rows.gpus > NODE_GPUS), too_wide))


def evaluate(setup: Setup, rows: pd.DataFrame, constants: Constants) -> pd.DataFrame:
    """Add the results to what `possible` returns."""
    found, reason = rows[rows.reason == ""], rows.reason.copy()
    if len(found):
        found, factors = setup.steps(found), calibration(setup.stack.framework)
        found = found.assign(**steady_state(found, setup.stack.framework, constants))
        for time in ("ttft", "tpot"):
            for end in ("low", "high"):
                found[f"{time}_{end}_ms"] = found[f"{time}_ms"] * factors[f"{time}_{end}"]
        reason.loc[found.index] = np.array([_shortage(row) for row in found.itertuples()], object)
    results = found.reindex(index=rows.index, columns=_RESULTS).astype(float)
    return rows.drop(columns="reason").assign(feasible=reason == "").join(results).assign(reason=reason)


def _shortage(row: Any) -> str:
    if row.batch <= row.max_batch:
        return ""
    if row.weights_gib >= row.usable_gib:
        return (
            f"The weights take {row.weights_gib:,.1f} GiB on each GPU, and {row.usable_gib:.1f} are usable. "
            "Use more GPUs or a narrower dtype."
        )
    return (
        f"The cache takes {row.cache_gib:,.1f} GiB on each GPU, and the weights leave "
        f"{row.usable_gib - row.weights_gib:.1f}: room for {row.max_batch:,} of the {row.batch:,} requests. "
        "Use a smaller batch, shorter sequences or more GPUs."
    )
