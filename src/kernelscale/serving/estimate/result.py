"""One model, split and workload: its times and memory, and the operations behind them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.serving.bundled import plain_shape
from kernelscale.serving.calibration.saved import CalibrationSource
from kernelscale.serving.candidates import one_row
from kernelscale.serving.cost.timing import Timed, one_step
from kernelscale.serving.estimate.evaluation import RESULTS, choose_tuning, evaluate
from kernelscale.serving.model.config import ModelSource, read_model
from kernelscale.serving.model.layers.exchange import can_exchange
from kernelscale.serving.model.step import Split
from kernelscale.serving.notes import Note
from kernelscale.serving.options import OPTIONS, PER_ROW, explains_options, read_options
from kernelscale.serving.setup import Setup, open_setup


@dataclass(frozen=True, eq=False)
class Serving:
    """What to expect of a server under a load. Times are means over requests.

    Attributes:
        ttft_ms: Time to the first token. Its 90% interval, `ttft_low_ms` to `ttft_high_ms`, comes from the
            error against measured serving runs. It is infinite where a steady rate overloads the server.
        tpot_ms: Time per output token after the first, with the prompts that interrupt decoding. Its
            interval is `tpot_low_ms` to `tpot_high_ms`. All are NaN for an output of one token.
        tokens_per_s_per_gpu: Output tokens.
        prefill_ms: The kernel time of one prompt on an idle server.
        decode_step_ms: The kernel time of one step that only decodes, halfway through the output.
        fits: Whether the framework starts this split, holds the whole batch's cache, and keeps up with the
            rate. If not, `reason` says why. Requests beyond `max_batch` queue, which shows in `ttft_ms`; if
            not even one fits, the times are NaN.
        weights_gib: The weights on one GPU. They and `cache_gib` must fit in `usable_gib`, which is what the
            framework leaves after activations and buffers.
        settings: What was asked, with the defaults filled in.
        notes: What was assumed or is unchecked. Each of the `tagged_notes` has one as its `text`, with its
            `kind` and a `severity` of "info" or "warning".
        operations: `prefill_ms` and `decode_step_ms` by operation, each with its `basis` and `table`. The
            basis "analytic" marks a term from the GPU's peak rates, which no table backs.
        analytic_share: The share of the server's kernel time, under this load, that rests on such terms.
        requests_per_s: Those that finish. With a `rate`, `max_rate` is the most that could, at any latency.
            A server that starts `is_overloaded` from that rate on.
        running: The requests that are decoding at once, on average.

    For example::

        server = {"gpu": "h200_sxm", "framework": "vllm", "dtype": "fp8", "tp": 2}
        served = ks.estimate_serving("Qwen/Qwen3-32B", **server, batch=32, isl=4096, osl=512)
        print(served.fits, served.tpot_low_ms, served.tpot_high_ms)
        print(served.operations)
    """

    ttft_ms: float
    ttft_low_ms: float
    ttft_high_ms: float
    tpot_ms: float
    tpot_low_ms: float
    tpot_high_ms: float
    tokens_per_s_per_gpu: float
    prefill_ms: float
    decode_step_ms: float
    fits: bool
    reason: str
    max_batch: int
    weights_gib: float
    cache_gib: float
    usable_gib: float
    settings: dict[str, Any]
    notes: tuple[str, ...]
    operations: pd.DataFrame = field(repr=False)
    analytic_share: float = 0.0
    requests_per_s: float = math.nan
    max_rate: float = math.nan
    running: float = math.nan
    is_overloaded: bool = False
    tagged_notes: tuple[Note, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        most = "" if math.isnan(self.max_rate) else f", of at most {self.max_rate:,.2f}"
        times = [
            _with_interval("TTFT", self.ttft_ms, self.ttft_low_ms, self.ttft_high_ms, ",.0f"),
            _with_interval("TPOT", self.tpot_ms, self.tpot_low_ms, self.tpot_high_ms, ",.1f"),
            f"{self.tokens_per_s_per_gpu:,.0f} output tokens per second per GPU",
            f"{self.requests_per_s:,.2f} requests a second{most}",
            f"{self.analytic_share:.0%} of the kernel time rests on analytic terms, which no table backs",
        ]
        memory = f"{self.weights_gib:.1f} GiB of weights and {self.cache_gib:.1f} of cache on each GPU"
        verdict = f"Fits: {memory}, of {self.usable_gib:.1f}" if self.fits else f"Does not fit. {self.reason}"
        if self.is_overloaded:
            verdict = self.reason
        return "\n".join([*(times if self.max_batch else []), verdict])


def _with_interval(name: str, time_ms: float, low_ms: float, high_ms: float, form: str) -> str:
    if not math.isfinite(time_ms):
        return f"{name} grows without limit" if math.isinf(time_ms) else f"No {name}"
    high = format(high_ms, form) if math.isfinite(high_ms) else "an overload"
    return f"{name} {time_ms:{form}} ms (90% interval {low_ms:{form}} to {high})"


@explains_options
def estimate_serving(
    model: ModelSource, *, constants: Mapping[str, float] | None = None,
    calibration: CalibrationSource | None = None, **options: Any,
) -> Serving:  # fmt: skip
    """Estimate a model's latency and throughput from the tables of one stack in the collection.

    For example::

        ks.estimate_serving("Qwen/Qwen3-32B", gpu="h200_sxm", framework="vllm", dtype="fp8", tp=2,
                            rate=3, isl=4096, osl=512).tpot_ms

    Args:
        model: Whatever `read_model` takes.
        constants: Values in place of the framework's calibrated `Constants`, such as `{"lag_steps": 0}`.
        calibration: What `calibrate_serving` made of your own runs, or its file.
    """
    server, deployment, traffic = read_options(options)
    setup = open_setup(read_model(model), server)
    tuning = choose_tuning(setup, constants, calibration)
    rows, timed = evaluate(setup, one_row(server, deployment, traffic), tuning)
    row: dict[Any, Any] = rows.to_dict("records")[0]
    if not timed:
        raise KernelscaleError(row["reason"])
    operations = [
        *_describe("prefill", one_step(timed, 0), row["chunks"]),
        *_describe("decode", one_step(timed, 1), 1),
    ]
    return Serving(
        **{name: row[name] for name in RESULTS} | {"max_batch": int(row["max_batch"])},
        fits=row["feasible"],
        reason=row["reason"],
        settings=_settings(setup, row) | tuning.constants._asdict(),
        notes=tuple(note.text for note in row["notes"]),
        tagged_notes=row["notes"],
        is_overloaded=row["is_overloaded"],
        operations=pd.DataFrame(operations),
    )


def _settings(setup: Setup, row: dict[str, Any]) -> dict[str, Any]:
    """Every option as it applies, and the GPUs that the deployment takes."""
    split = Split(row["tp"], row["ep"], row["dp"])
    own = {name: None if pd.isna(row[name]) else OPTIONS[name].check(name, row[name]) for name in PER_ROW}
    longest = math.ceil((row["isl"] + row["osl"]) * (1 + row["length_spread"]))
    return {
        "model": setup.model.name,
        **setup.settings(split),
        **own,
        "gpus": row["gpus"],
        "max_model_len": setup.server.max_model_len or min(longest, setup.model.max_tokens),
        "all_to_all": bool(setup.exchange and can_exchange(split)),
        "memory_share": setup.server.memory_share or float(row["usable_gib"] / setup.stack.device.memory_gib),
    }


def _describe(phase: str, timed: list[Timed], steps: int) -> Iterator[dict[str, Any]]:
    for call, source, latency_ms, basis, total_ms in timed:
        yield {
            "phase": phase,
            "group": call.group,
            "operation": call.name,
            "calls": round(float(steps * total_ms / latency_ms)),
            "latency_ms": float(latency_ms),
            "total_ms": steps * float(total_ms),
            "basis": basis,
            "table": source.table if source else None,
            "shape": plain_shape(call),
        }
