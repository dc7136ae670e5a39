"""Many batches and splits of one model at once."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.serving.candidates import Values, list_candidates
from kernelscale.serving.config import ModelSource
from kernelscale.serving.frameworks import refusal
from kernelscale.serving.setup import Setup, open_setup
from kernelscale.serving.steady import Constants, calibration, choose_constants, steady_state
from kernelscale.serving.step import Split

NODE_GPUS = 8  # the most that the collectives were timed on
_RESULTS = [
    "ttft_ms", "ttft_low_ms", "ttft_high_ms", "tpot_ms", "tpot_low_ms", "tpot_high_ms",
    "tokens_per_s_per_gpu", "decode_step_ms", "weights_gib", "cache_gib", "usable_gib", "max_batch",
    "analytic_share",
]  # fmt: skip


def sweep_serving(
    model: ModelSource, *, gpu: str, framework: str, batch: Values, isl: Values, osl: Values, tp: Values = 1,
    ep: Values = 1, dp: Values = 1, constants: Mapping[str, float] | None = None, **options: Any,
) -> pd.DataFrame:  # fmt: skip
    """`estimate_serving` for every combination of the values given: one row each, with its numbers.

    A candidate that is not `feasible` stays, with its `reason`. If only its cache is too large, it has the
    times of a server that queues what does not fit, and a split that only this framework refuses keeps its
    times too; otherwise they are NaN. For example::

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
        "tp × dp = "
        + rows.gpus.astype(str)
        + f" GPUs are more than the {NODE_GPUS} that the collectives were "
        "timed on, and span more than a node. Use fewer."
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
        reason.loc[found.index] = np.array(list(_reasons(setup, found)), object)
    results = found.reindex(index=rows.index, columns=_RESULTS).astype(float)
    return rows.drop(columns="reason").assign(feasible=reason == "").join(results).assign(reason=reason)


def _reasons(setup: Setup, rows: pd.DataFrame) -> Iterator[str]:
    """For each row that was timed, why its framework would not start or hold it; empty if it would."""
    framework = setup.budget.framework
    splits = [Split(*one) for one in rows[list(Split._fields)].to_numpy().tolist()]
    refusals = {split: refusal(framework, setup.model, split, setup.dtypes) for split in set(splits)}
    for split, row in zip(splits, rows.itertuples(), strict=True):
        yield f"{refusals[split]} {_shortage(row, framework.title)}".strip()


def _shortage(row: Any, framework: str) -> str:
    if row.batch <= row.max_batch:
        return ""
    if row.weights_gib >= row.usable_gib:
        return (
            f"The weights take {row.weights_gib:,.1f} GiB on each GPU, and {row.usable_gib:.1f} are usable. "
            "Use more GPUs or a narrower dtype."
        )
    if not row.max_batch:
        return (
            f"{framework} does not start: the weights leave {row.usable_gib - row.weights_gib:.1f} GiB on "
            f"each GPU, which is no room for even one request of {row.isl + row.osl:,} tokens. "
            "Use shorter sequences, more GPUs or a narrower dtype."
        )
    return (
        f"The cache takes {row.cache_gib:,.1f} GiB on each GPU, and the weights leave "
        f"{row.usable_gib - row.weights_gib:.1f}: room for {row.max_batch:,} of the {row.batch:,} requests. "
        "Use a smaller batch, shorter sequences or more GPUs."
    )
