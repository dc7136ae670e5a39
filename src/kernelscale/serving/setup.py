"""One model in given precisions on one stack: what fits, and how long its steps take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.checks import check_whole
from kernelscale.errors import KernelscaleError
from kernelscale.serving.architecture import Model
from kernelscale.serving.candidates import LARGEST
from kernelscale.serving.config import ModelSource, read_model
from kernelscale.serving.frameworks import FRAMEWORKS, as_run
from kernelscale.serving.layers import Deployment
from kernelscale.serving.memory import Memory, weights_gib
from kernelscale.serving.precision import Dtypes
from kernelscale.serving.shapes import step_calls
from kernelscale.serving.stack import Stack, open_stack
from kernelscale.serving.step import Part, Split, Step
from kernelscale.serving.timing import Timed, time_call


@dataclass(frozen=True)
class Setup:
    """Everything about a server but its split and its workload, which are the rows of a frame."""

    model: Model
    stack: Stack
    dtypes: Dtypes
    chunk_tokens: int
    budget: Memory
    exchange: str = ""

    def deployment(self, split: Split) -> Deployment:
        """What a layer must know to list its calls."""
        return Deployment(
            split, self.dtypes, self.stack.lacks, self.budget.framework.omissions, self.exchange
        )

    def time(self, rows: pd.DataFrame, step: Step) -> list[Timed]:
        """Every call of one step for each row."""
        calls = step_calls(self.model.groups(self.dtypes), step, self.deployment(_split(rows)))
        return [time_call(self.stack, call, len(rows)) for call in calls]

    def memory(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add one GPU's memory, the most requests that fit at full length, and how many are `running`."""
        split, tokens = _split(rows), (rows.isl + rows.osl).to_numpy()
        usable = self.budget.usable_gib(split)
        weights = weights_gib(self.model, split, self.dtypes)
        request = self.budget.request_gib(split, tokens)
        passing = self.budget.prefill_gib(split, tokens)
        room = np.maximum(usable - weights - passing, 0)
        most = np.floor(room / np.maximum(request, 1e-9)).astype(int) * split.dp
        return rows.assign(
            weights_gib=weights,
            cache_gib=passing + request * -(-rows.batch // split.dp),
            usable_gib=usable,
            max_batch=most,
            # Where nothing fits, the steps are still timed, as if memory were no object.
            running=np.where(most > 0, np.minimum(rows.batch, most), rows.batch),
        )

    def steps(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add `memory`, and the kernel time of a step that decodes, takes one prompt or takes a burst."""
        rows = self.memory(rows)
        isl, osl, running = (rows[column].to_numpy() for column in ("isl", "osl", "running"))
        chunks, context = -(-isl // self.chunk_tokens), isl + osl // 2
        full = np.minimum(np.maximum(self.chunk_tokens // isl, 1) * rows.dp.to_numpy(), running)
        beside = np.where(self.budget.framework.separate_prefill, 0, running - 1)
        # The three steps of every row are timed together, one after another in each array.
        names, none = ("decode_step_ms", "arrival_step_ms", "burst_step_ms"), np.zeros_like(isl)
        prompts = Part.chunk(np.concatenate([none, none + 1, full]), np.tile(isl, 3), np.tile(chunks, 3))
        decodes = Part(np.concatenate([running, beside, none]), 1, np.tile(context, 3))
        timed = self.time(pd.concat([rows] * 3), Step((prompts, decodes)))
        totals_ms = np.sum([one.total_ms for one in timed], axis=0).reshape(3, -1)
        analytic_ms = np.sum([one.total_ms for one in timed if not one.source], axis=0).reshape(3, -1)
        # In the life of one request, the server decodes its output and takes a prompt for each that runs.
        repeats = np.array([osl, none, chunks * running / full])
        share = (repeats * analytic_ms).sum(axis=0) / (repeats * totals_ms).sum(axis=0)
        rows = rows.assign(chunks=chunks, burst_prompts=full, analytic_share=share)
        return rows.assign(**dict(zip(names, totals_ms, strict=True)))


def open_setup(
    model: ModelSource, gpu: str, framework: str, *, version: str | None = None, dtype: str | None = None,
    moe_dtype: str | None = None, kv_dtype: str | None = None, chunk_tokens: int = 8192,
    gpu_memory_utilization: float | None = None, memory_share: float | None = None,
    all_to_all: bool | None = None, **unknown: Any,
) -> Setup:  # fmt: skip
    """Check and look up the options that `estimate_serving` describes."""
    for name in unknown:
        raise KernelscaleError(
            f"There is no option {name!r}. Choose from: batch, isl, osl, tp, ep, dp, constants, "
            f"{', '.join(open_setup.__kwdefaults__ or ())}."
        )
    model = read_model(model)
    stack = open_stack(gpu, framework, version)
    habits = FRAMEWORKS[stack.framework]
    dtypes = as_run(model, habits, stack.device, dtype, moe_dtype, kv_dtype)
    chunk_tokens = check_whole("chunk_tokens", chunk_tokens, most=LARGEST)
    budget = Memory(model, dtypes, habits, stack.device, chunk_tokens, gpu_memory_utilization, memory_share)
    return Setup(model, stack, dtypes, chunk_tokens, budget, _choose_exchange(stack, all_to_all))


def _choose_exchange(stack: Stack, all_to_all: bool | None) -> str:
    """The family that times the all-to-all between experts; empty where tokens are gathered."""
    framework = FRAMEWORKS[stack.framework]
    if all_to_all not in (None, True, False):
        raise KernelscaleError(f"all_to_all={all_to_all!r:.60} is no choice. Use True, False or None.")
    if all_to_all is None:
        return "" if stack.lacks(framework.default_exchange) else framework.default_exchange
    timed = [family for family in framework.exchanges if not stack.lacks(family)]
    if all_to_all and not timed:
        raise KernelscaleError(
            f"No table times the all-to-all of {framework.title} on {stack.device.name}. "
            "Leave all_to_all out, or use another GPU."
        )
    return timed[0] if all_to_all else ""


def _split(rows: pd.DataFrame) -> Split:
    return Split(*(rows[column].to_numpy() for column in Split._fields))
