"""Many stacks, splits and loads of one model at once."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.serving.calibration.saved import CalibrationSource
from kernelscale.serving.candidates import as_list, check_count, combinations
from kernelscale.serving.estimate.evaluation import RESULTS, choose_tuning, evaluate, with_note_texts
from kernelscale.serving.model.config import ModelSource, read_model
from kernelscale.serving.options import PER_ROW, PER_SETUP, check_names, names_options, only
from kernelscale.serving.server import Server
from kernelscale.serving.setup import open_setup

_ALWAYS = {"tp": 1, "ep": 1, "dp": 1, "isl": None, "osl": None}  # the first columns of every sweep


@names_options
def sweep_serving(
    model: ModelSource, *, constants: Mapping[str, float] | None = None,
    calibration: CalibrationSource | None = None, **options: Any,
) -> pd.DataFrame:  # fmt: skip
    """`estimate_serving` for every combination of the values given: one row each, with its numbers and notes.

    The `model`, `constants` and `calibration` are those of `estimate_serving`. Each of its options
    may be a list. The column `warnings` repeats those of the `notes` that you should read before acting.

    A candidate that is not `feasible` stays, with its `reason`. An overloaded one has the times of a server
    that queues, and a split that only this framework refuses keeps its times too; otherwise they are NaN.
    For example::

        rows = ks.sweep_serving("Qwen/Qwen3-32B", gpu="h200_sxm", framework="vllm", dtype="fp8",
                                tp=[1, 2, 4, 8], batch=range(1, 251), isl=4096, osl=512)
        rows.query("feasible and tpot_ms < 30").nlargest(1, "tokens_per_s_per_gpu")
    """
    model = read_model(model)
    check_names(options)
    asked = combinations(**_ALWAYS | only(["batch", "rate", *PER_ROW], options))
    listed = {name: as_list(name, value) for name, value in only(PER_SETUP, options).items()}
    check_count(math.prod(map(len, listed.values())) * len(asked))
    servers = [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]

    parts, refusals = [], []
    for server in servers:
        try:
            setup = open_setup(model, Server(**server))
            rows = evaluate(setup, asked, choose_tuning(setup, constants, calibration)).rows
        except KernelscaleError as refusal:  # one stack may lack what the others have
            refusals.append(refusal)
            parts.append(asked.assign(**server, feasible=False, reason=str(refusal), notes="", warnings=""))
        else:
            stack = setup.stack
            names = {"gpu": stack.device.name, "framework": stack.framework, "dtype": setup.dtypes.dense}
            parts.append(with_note_texts(rows).assign(**server | names))
    if len(refusals) == len(servers):
        raise refusals[0]
    given = dict.fromkeys(["gpu", "framework", "dtype", *listed, *asked])
    columns = [*given, "gpus", "feasible", *RESULTS, "reason", "notes", "warnings"]
    return pd.concat(parts, ignore_index=True)[columns]
