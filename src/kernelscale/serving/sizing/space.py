"""The deployments of a model that a search tries: its stacks, precisions, splits and pairs of pools."""

from typing import Any, NamedTuple

import pandas as pd

from kernelscale.devices import Device
from kernelscale.dtypes import precision
from kernelscale.errors import KernelscaleError
from kernelscale.serving.candidates import complete
from kernelscale.serving.closed_form.step_times import StepTimes
from kernelscale.serving.closed_form.steps import time_steps, with_limits
from kernelscale.serving.estimate.evaluation import Tuning, choose_tuning
from kernelscale.serving.estimate.reasons import start_up_reasons
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.precision import other_dtype
from kernelscale.serving.model.step import Split
from kernelscale.serving.options import PER_SETUP, only
from kernelscale.serving.server import Deployment, Server
from kernelscale.serving.setup import Setup, open_setup

GPUS = ("h100_sxm", "h200_sxm", "b200_sxm", "gb200")
DEPLOYMENT = list(Deployment.declared())


class Offer(NamedTuple):
    """A model on one stack in one dtype, with every deployment that a search tries.

    `rows` has every split alone, and then each that `starts` behind prefill workers of each that starts.
    """

    setup: Setup
    tuning: Tuning
    rows: pd.DataFrame
    times: StepTimes

    @property
    def names(self) -> dict[str, Any]:
        """What tells it from other offers."""
        stack = self.setup.stack
        return {
            "gpu": stack.device.name,
            "framework": stack.framework,
            "dtype": self.setup.dtypes.dense,
            "is_own_dtype": not other_dtype(self.setup.model, self.setup.server.dtype),
        }


def open_offer(
    model: Model, gpu: str, framework: str, dtype: str | None, load: pd.DataFrame, options: dict[str, Any]
) -> Offer:
    """Time the steps of every deployment under one `load`. The `options` are those of `estimate_serving`."""
    setup = open_setup(model, Server(gpu, framework, dtype=dtype, **only(PER_SETUP, options)))
    tuning = choose_tuning(setup, options.get("constants"), options.get("calibration"))
    splits = pd.DataFrame(list_splits(model, setup.stack.device.linked_gpus))
    alone = complete(model, splits.merge(load, how="cross"))
    if reason := alone.reason[0]:
        raise KernelscaleError(reason)

    limited = with_limits(setup, alone)
    # Where the framework's default would not start, run as many requests as fit.
    is_lowered = (
        alone.max_running.isna() & (limited.max_running > limited.state_slots) & (limited.max_batch > 0)
    )
    splits["max_running"] = limited.max_running.mask(is_lowered, limited.max_batch)
    reasons = start_up_reasons(setup, with_limits(setup, alone.assign(max_running=splits.max_running)))
    starting = splits[[not reason for reason in reasons]]

    feeders = starting[list(Split._fields)].add_prefix("prefill_").assign(prefill_workers=1)
    rows = pd.concat([splits, starting.merge(feeders, how="cross")], ignore_index=True)
    rows = complete(model, rows.merge(load.drop(columns="max_running", errors="ignore"), how="cross"))
    rows = with_limits(setup, rows).assign(
        starts=rows.index.isin(starting.index) | (rows.prefill_workers > 0)
    )
    return Offer(setup, tuning, rows, time_steps(setup, rows))


def list_splits(model: Model, linked_gpus: int) -> list[Split]:
    """The splits of one worker that are tried, on GPUs of which a fast link joins so many.

    >>> from kernelscale import read_model
    >>> dense = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "vocab_size": 1000,
    ...          "intermediate_size": 1024, "num_attention_heads": 4}
    >>> [split.tp for split in list_splits(read_model(dense), 8)]
    [1, 2, 4]
    """
    sliced = [Split(gpus, ep) for gpus in (1, 2, 4, 8) for ep in dict.fromkeys((1, gpus))]
    dealt = [Split(1, gpus, gpus) for gpus in (2, 4, 8, 16, 32, 64) if gpus <= max(linked_gpus, 32)]
    return [split for split in (*sliced, *dealt) if not model.objection(split)]


def list_dtypes(model: Model, device: Device) -> list[str | None]:
    """None for the checkpoint's own, and those of FP8 and NVFP4 that are narrower and that the GPU has."""
    # Scales make a format a little wider than its name, so one is narrower only if it saves a quarter.
    most_bits = 0.75 * 8 * stored_bytes(model)
    formats = {"fp8": 8, "nvfp4": 4}
    return [None, *(name for name, bits in formats.items() if device.float_bits <= bits < most_bits)]


def stored_bytes(model: Model) -> float:
    """Of each weight, in the format that most of the checkpoint has."""
    return precision(model.weights_by_dtype(model.precision).most_common()[0][0]).stored_bytes


def describe_split(row: "pd.Series[Any]", prefix: str = "") -> str:
    """The split in a row's columns with this prefix.

    >>> describe_split(pd.Series({"tp": 1, "ep": 8, "dp": 8}))
    'EP8 DP8'
    """
    sizes = {name: row[prefix + name] for name in Split._fields}
    return " ".join(f"{name.upper()}{size}" for name, size in sizes.items() if size > 1) or "TP1"


def describe_deployment(row: "pd.Series[Any]") -> str:
    """The workers of a row of `size`, such as "3 × TP2 + 1 × TP4 prefill"."""
    workers = f"{row.workers} × {describe_split(row)}"
    if not row.prefill_workers:
        return workers
    return f"{workers} + {row.prefill_workers} × {describe_split(row, 'prefill_')} prefill"
