"""From the times of single steps to a server that always has the same number of requests in flight."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale.checks import as_number
from kernelscale.errors import KernelscaleError, choices
from kernelscale.serving.frameworks import FRAMEWORKS

CONSTANTS_FILE = Path(__file__).with_name("constants.csv")


class Constants(NamedTuple):
    """What no kernel table can tell. All zero gives the uncalibrated estimate.

    Attributes:
        step_overhead_ms: Time in each step outside the kernels counted, such as scheduling and sampling.
        request_overhead_ms: Time before the first token outside the steps, such as HTTP and tokenising.
        burst_share: The share of requests that arrive together with all the others, as at the start of a
            benchmark. The rest arrive evenly spread.
    """

    step_overhead_ms: float = 0.0
    request_overhead_ms: float = 0.0
    burst_share: float = 0.0


def calibration(framework: str) -> dict[str, float]:
    """A framework's constants, and the factors that turn an estimate into its 90% interval.

    >>> found = calibration("vllm")
    >>> found["tpot_low"] < 1 < found["tpot_high"]
    True
    """
    rows = pd.read_csv(CONSTANTS_FILE, index_col="framework")
    if framework not in rows.index:
        raise KernelscaleError(f"No serving runs calibrate {framework!r}. {choices(framework, rows.index)}")
    return {str(name): float(value) for name, value in rows.to_dict("index")[framework].items()}


def choose_constants(framework: str, given: Mapping[str, Any]) -> Constants:
    """A framework's calibrated constants, with those `given` in their place.

    >>> choose_constants("vllm", {"burst_share": 1}).burst_share
    1.0
    """
    values = {name: value for name, value in calibration(framework).items() if name in Constants._fields}
    for name, value in given.items():
        if name not in values:
            raise KernelscaleError(f"There is no constant {name!r}. {choices(name, values)}")
        values[name], is_share = as_number(name, value), name.endswith("_share")
        if not (0 <= values[name] < math.inf and (values[name] <= 1 or not is_share)):
            raise KernelscaleError(f"{name}={value} cannot be: use {'0 to 1' if is_share else '0 or more'}.")
    return Constants(**values)


def steady_state(steps: pd.DataFrame, framework: str, constants: Constants) -> dict[str, Any]:
    """Mean `ttft_ms`, `tpot_ms` and `tokens_per_s_per_gpu`, from the columns that `Setup.steps` adds.

    In the life of one request, each of the other running requests is replaced once, and its prompt holds
    everyone up. If arrivals are spread out, all of that falls between this request's tokens. In a burst,
    half of the prompts are ahead of its first token on average, and half come after.
    """
    s = {str(name): column.to_numpy() for name, column in steps.items()}
    overhead_ms, burst, others = constants.step_overhead_ms, constants.burst_share, s["running"] - 1
    decode_ms, arrival_ms = s["decode_step_ms"] + overhead_ms, s["arrival_step_ms"] + overhead_ms
    lost_ms = arrival_ms if FRAMEWORKS[framework].separate_prefill else np.maximum(arrival_ms - decode_ms, 0)
    spread_ms = others * lost_ms * s["chunks"]
    half_burst_ms = others / 2 * (s["burst_step_ms"] + overhead_ms) * s["chunks"] / s["burst_prompts"]

    tpot_ms = decode_ms + ((1 - burst) * spread_ms + burst * half_burst_ms) / s["osl"]
    # A request waits out the step under way, if there is one, and then runs its own prompt.
    first_ms = (others > 0) * tpot_ms + s["chunks"] * arrival_ms + burst * half_burst_ms
    first_ms = first_ms + constants.request_overhead_ms
    life_ms = first_ms + (s["osl"] - 1) * tpot_ms
    queue_ms = (s["batch"] / s["running"] - 1) * life_ms  # Little's law, for those that memory keeps out
    served = np.where(s["max_batch"] > 0, 1.0, np.nan)
    return {
        "ttft_ms": served * (first_ms + queue_ms),
        "tpot_ms": served * tpot_ms,
        "tokens_per_s_per_gpu": served * 1000 * s["running"] * s["osl"] / life_ms / s["gpus"],
    }
