"""One model, split and workload: its times and memory, and the operations behind them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.serving.bundled import plain_shape
from kernelscale.serving.candidates import one_value
from kernelscale.serving.config import ModelSource
from kernelscale.serving.layers.exchange import can_exchange
from kernelscale.serving.notes import list_notes
from kernelscale.serving.setup import open_setup
from kernelscale.serving.steady import choose_constants
from kernelscale.serving.step import Part, Split, Step
from kernelscale.serving.sweep import evaluate, possible
from kernelscale.serving.timing import Timed


@dataclass(frozen=True, eq=False)
class Serving:
    """What to expect of a server at a steady concurrency. Times are means over requests.

    Attributes:
        ttft_ms: Time to the first token. Its 90% interval, `ttft_low_ms` to `ttft_high_ms`, comes from the
            error against measured serving runs of this framework.
        tpot_ms: Time per output token after the first, with the prompts that interrupt decoding. Its
            interval is `tpot_low_ms` to `tpot_high_ms`.
        tokens_per_s_per_gpu: Output tokens.
        prefill_ms: The kernel time of one prompt on an idle server.
        decode_step_ms: The kernel time of one step that only decodes, halfway through the output.
        fits: Whether the framework starts this split, and holds the whole batch's cache. If not, `reason`
            says why. Requests beyond `max_batch` queue, which shows in `ttft_ms`; if not even one fits, the
            times are NaN.
        weights_gib: The weights on one GPU. They and `cache_gib` must fit in `usable_gib`, which is what the
            framework leaves after activations and buffers.
        settings: What was asked, with the defaults filled in.
        notes: What was assumed or is unchecked.
        operations: `prefill_ms` and `decode_step_ms` by operation, each with its `basis` and `table`. The
            basis "analytic" marks a term from the GPU's peak rates, which no table backs.
        analytic_share: The share of the server's kernel time, under this load, that rests on such terms.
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

    def __str__(self) -> str:
        times = [
            f"TTFT {self.ttft_ms:,.0f} ms (90% interval {self.ttft_low_ms:,.0f} to {self.ttft_high_ms:,.0f})",
            f"TPOT {self.tpot_ms:.1f} ms (90% interval {self.tpot_low_ms:.1f} to {self.tpot_high_ms:.1f})",
            f"{self.tokens_per_s_per_gpu:,.0f} output tokens per second per GPU",
            f"{self.analytic_share:.0%} of the kernel time rests on analytic terms, which no table backs",
        ]
        memory = f"{self.weights_gib:.1f} GiB of weights and {self.cache_gib:.1f} of cache on each GPU"
        verdict = f"Fits: {memory}, of {self.usable_gib:.1f}" if self.fits else f"Does not fit. {self.reason}"
        return "\n".join([*(times if self.max_batch else []), verdict])


def estimate_serving(
    model: ModelSource, *, gpu: str, framework: str, batch: int, isl: int, osl: int, tp: int = 1, ep: int = 1,
    dp: int = 1, constants: Mapping[str, float] | None = None, **options: Any,
) -> Serving:  # fmt: skip
    """Estimate a model's latency and throughput from the tables of one stack in the collection.

    For example::

        ks.estimate_serving("Qwen/Qwen3-32B", gpu="h200_sxm", framework="vllm", dtype="fp8", tp=2,
                            batch=32, isl=4096, osl=512).tpot_ms

    Args:
        model: Whatever `read_model` takes.
        gpu: A GPU of the collection, such as "h200_sxm".
        framework: "vllm", "sglang" or "trtllm".
        batch: Requests in flight, over all GPUs.
        isl: Tokens in each prompt.
        osl: Tokens in each output.
        tp: GPUs that each layer is sliced over.
        ep: Groups of whole experts. It divides `tp × dp`, the number of GPUs.
        dp: Groups of `tp` GPUs that run attention for their own requests and share the experts.
        constants: Values in place of the framework's calibrated `Constants`, such as `{"burst_share": 1}`.
        **options: `version` of the framework (the newest). `dtype` of the weights (the checkpoint's),
            `moe_dtype` of the routed experts (the same), and `kv_dtype` (16 bits, unless the checkpoint
            declares FP8). `chunk_tokens`, the most prompt tokens in a step (8,192).
            `gpu_memory_utilization`, with the meaning and default of vLLM's option, SGLang's
            `mem_fraction_static` or TensorRT-LLM's `free_gpu_memory_fraction`. Or else `memory_share`, a
            plain part of the GPU's nominal memory for weights and cache. `all_to_all`, whether tokens go
            only to their experts' GPUs where `dp` > 1 and `ep` is all the GPUs. By default TensorRT-LLM sends
            them so, and the others gather every token on every GPU.
    """
    setup = open_setup(model, gpu, framework, **options)
    chosen = choose_constants(setup.stack.framework, constants or {})
    rows = possible(setup, **one_value(tp=tp, ep=ep, dp=dp, batch=batch, isl=isl, osl=osl))
    asked: dict[Any, Any] = rows.to_dict("records")[0]
    if reason := asked.pop("reason"):
        raise KernelscaleError(reason)
    found: dict[Any, Any] = evaluate(setup, rows, chosen).drop(columns=list(asked)).to_dict("records")[0]
    found |= {"fits": found.pop("feasible"), "max_batch": int(found["max_batch"])}

    chunks = -(-asked["isl"] // setup.chunk_tokens)
    decoding = Part(setup.memory(rows).running.item(), 1, asked["isl"] + asked["osl"] // 2)
    prefill = setup.time(rows, Step((Part.chunk(1, asked["isl"], chunks),)))
    decode = setup.time(rows, Step((decoding,)))
    operations = pd.DataFrame([*_describe("prefill", prefill, chunks), *_describe("decode", decode, 1)])
    stack, dtypes = setup.stack, setup.dtypes
    split = Split(asked["tp"], asked["ep"], asked["dp"])
    settings = {
        "model": setup.model.name, "gpu": stack.device.name, "framework": stack.framework,
        "version": stack.version, "dtype": dtypes.dense, "moe_dtype": dtypes.experts,
        "kv_dtype": dtypes.cache, **asked, "chunk_tokens": setup.chunk_tokens,
        "all_to_all": bool(setup.exchange and can_exchange(split)), **setup.budget.settings(split),
        **chosen._asdict(),
    }  # fmt: skip
    return Serving(
        **found,
        prefill_ms=float(operations.total_ms[operations.phase == "prefill"].sum()),
        settings=settings,
        notes=list_notes(setup, split, [prefill, decode], asked["isl"] + asked["osl"]),
        operations=operations,
    )


def _describe(phase: str, timed: list[Timed], steps: int) -> Iterator[dict[str, Any]]:
    for call, source, latency_ms, basis, total_ms in timed:
        yield {
            "phase": phase,
            "group": call.group,
            "operation": call.name,
            "calls": round(float(steps * total_ms.item() / latency_ms.item())),
            "latency_ms": latency_ms.item(),
            "total_ms": steps * total_ms.item(),
            "basis": basis.item(),
            "table": source.table if source else None,
            "shape": plain_shape(call),
        }
