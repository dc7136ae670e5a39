"""What differs between frameworks, and what follows from it: the formats that run and the splits that start.

The facts are from the sources of vLLM 0.24.0, SGLang 0.5.14 and TensorRT-LLM, with default settings.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from kernelscale.devices import Device
from kernelscale.dtypes import precision
from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import Model
from kernelscale.serving.layers import Omissions
from kernelscale.serving.precision import WIDE, Dtypes, choose_dtypes, is_named
from kernelscale.serving.step import Split

EVERY_TYPE = ("",)  # model types are matched by their start


class Limits(NamedTuple):
    """The most tokens in a step and the most running requests, on each rank. They skip the GPU in `but`."""

    chunk_tokens: int
    max_running: int
    from_gib: float = 0
    but: str = ""


class Framework(NamedTuple):
    """One framework's habits.

    Attributes:
        memory_option: Its own name for `gpu_memory_utilization`.
        utilization: That option's default; None if it follows from the GPU and the split.
        share_holds: What must fit in that share. "everything": weights, activations, buffers and cache.
            "weights and cache": activations take the rest. "cache": it is a share of what the others leave.
        length_option: Unless this option says less, it needs room for the model's longest request to start.
        pads_layers: Whether layers of all kinds share one pool of equal pages, in groups of equal size.
        window_types: The model types whose windowed layers give back the tokens that left the window.
        window_pool: Their pool has this many places for each place in a full layer, whatever the window.
        state_keys: The keys of a config in which it looks for the dtype of a recurrent state.
        float32_state_types: The model types whose state has 32 bits where those keys say nothing.
        widens_weights: Whether it runs a format that the GPU lacks, in 16-bit arithmetic.
        mxfp4_on_fp4_gpus: How it runs a checkpoint's MXFP4 on a GPU with 4-bit arithmetic.
        fp8_cache_on_fp4_gpus: The model types that it gives an FP8 cache there, unasked.
        whole_block_roles: The matrices whose slices must be whole FP8 blocks.
        all_or_one: The setting of a split that must be 1 or the number of GPUs, if there is one.
        separate_prefill: Whether prompts get steps of their own, or join a decode step.
        chunks_prompts: Whether it cuts a long prompt into chunks unasked.
        limits: Its default limits, each for GPUs of at least so much memory.
        limits_are_shared: Whether the ranks of attention DP divide a step's tokens, or each has them all.
        max_speculating: The most running requests with speculation, if that has a default of its own.
        hold_steps: With attention DP, the most steps that a prompt waits for one on every other rank. This
            is TensorRT-LLM's enable_balance, which is off by default but on in the measured runs' scripts.
        graph_sizes: The batches that it captures as CUDA graphs. One in between is padded to the next.
        graph_tokens: The most tokens of a step with prompts that still runs as graphs.
        graphs_plain_models: Whether any such step does, with plain attention and no DP, drafts or prefill
            workers. For latent attention this is recent, and we count none.
        exchanges: The families that time its all-to-all between experts, the one that it prefers first.
        default_exchange: The one that it uses unasked with attention DP. Without one, it gathers all tokens.
        omissions: What its tables leave out of a layer.
        shared_kv_before: In its tables of older versions, attention's keys and values shared their memory.
    """

    title: str
    memory_option: str
    utilization: float | None
    share_holds: Literal["everything", "weights and cache", "cache"]
    length_option: str = ""
    pads_layers: bool = False
    window_types: tuple[str, ...] = EVERY_TYPE
    window_pool: float = 0
    state_keys: tuple[str, ...] = ()
    float32_state_types: tuple[str, ...] = ()
    widens_weights: bool = True
    mxfp4_on_fp4_gpus: str = "w4a8_mxfp4_mxfp8"
    fp8_cache_on_fp4_gpus: tuple[str, ...] = ()
    whole_block_roles: tuple[str, ...] = ("dense", "experts")
    all_or_one: Literal["ep", "dp"] | None = None
    separate_prefill: bool = False
    chunks_prompts: bool = True
    limits: tuple[Limits, ...] = ()
    limits_are_shared: bool = False
    max_speculating: int | None = None
    hold_steps: int = 0
    graph_sizes: tuple[int, ...] = ()
    graph_tokens: int = 0
    graphs_plain_models: bool = False
    exchanges: tuple[str, ...] = ("moe_a2a",)
    default_exchange: str = ""
    omissions: Omissions = Omissions()
    shared_kv_before: str = "0"

    def limits_on(self, device: Device) -> Limits:
        """The defaults on one GPU.

        >>> from kernelscale.devices import find_device
        >>> FRAMEWORKS["vllm"].limits_on(find_device("a100_sxm")).max_running
        256
        """
        suited = [one for one in self.limits if device.total_gib >= one.from_gib and device.name != one.but]
        return suited[-1]

    def padded(self, sequences: Number) -> Number:
        """The batch of the graph that runs so many sequences. Past the largest, there is none.

        >>> FRAMEWORKS["vllm"].padded(np.array([0, 3, 33, 600])).tolist()
        [0, 4, 40, 600]
        """
        sizes = np.array([0, *self.graph_sizes])
        return np.maximum(sizes[np.minimum(np.searchsorted(sizes, sequences), len(sizes) - 1)], sequences)


FRAMEWORKS = {
    "vllm": Framework(
        title="vLLM",
        memory_option="--gpu-memory-utilization",
        utilization=0.92,
        share_holds="everything",
        length_option="--max-model-len",
        pads_layers=True,
        state_keys=("mamba_ssm_cache_dtype", "mamba_ssm_dtype"),
        float32_state_types=("nemotron_h",),
        mxfp4_on_fp4_gpus="w4a16_mxfp4",
        all_or_one="ep",
        limits=(Limits(2048, 256), Limits(8192, 1024, from_gib=70, but="a100_sxm")),
        graph_sizes=(1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)),
        graph_tokens=512,
    ),
    "sglang": Framework(
        title="SGLang",
        memory_option="--mem-fraction-static",
        utilization=None,
        share_holds="weights and cache",
        window_types=("gemma4", "gpt_oss", "llama4", "mimo_v2", "step3p"),
        window_pool=0.8,
        state_keys=("mamba_ssm_dtype",),
        float32_state_types=EVERY_TYPE,
        fp8_cache_on_fp4_gpus=("deepseek_v32", "glm_moe_dsa"),
        separate_prefill=True,
        limits=(Limits(2048, 2048), Limits(4096, 2048, 35), Limits(8192, 2048, 60), Limits(16384, 2048, 160)),
        limits_are_shared=True,
        max_speculating=48,
        graphs_plain_models=True,
        graph_sizes=(1, 2, 4, 8, 12, *range(16, 256, 8), *range(256, 513, 16)),
        exchanges=("deepep_ll",),
        omissions=Omissions(latent_down=True),
    ),
    "trtllm": Framework(
        title="TensorRT-LLM",
        memory_option="free_gpu_memory_fraction",
        utilization=0.9,
        share_holds="cache",
        state_keys=("mamba_ssm_cache_dtype",),
        widens_weights=False,
        whole_block_roles=("experts",),
        all_or_one="dp",
        chunks_prompts=False,
        hold_steps=50,
        limits=(Limits(8192, 2048),),
        graph_sizes=(1, 2, 4, *range(8, 128, 8), *range(128, 513, 64)),  # with enable_padding
        exchanges=("trtllm_alltoall", "moe_a2a"),
        default_exchange="trtllm_alltoall",
        omissions=Omissions(convolved_values=True),
        shared_kv_before="1.3.0rc20",
    ),
}
_WIDENED = {
    "fp8": "w8a16_fp8", "fp8_block": "w8a16_fp8", "mxfp8": "w8a16_fp8", "nvfp4": "w4a16_nvfp4",
    "w4afp8": "int4_wo",
}  # fmt: skip


def as_run(
    model: Model, framework: Framework, device: Device, dtype: str | None = None,
    moe_dtype: str | None = None, kv_dtype: str | None = None,
) -> Dtypes:  # fmt: skip
    """`choose_dtypes`, as this framework runs them on this GPU, and with its own defaults."""
    dtypes = choose_dtypes(model, dtype, moe_dtype, kv_dtype)
    changes = {}
    for label in dtypes.formats:
        if label in _WIDENED and precision(label).math_bits < device.float_bits:
            if not framework.widens_weights:
                raise KernelscaleError(
                    f"{framework.title} cannot run {label!r} on {device.name}, which has no arithmetic in "
                    f"that format. Use a newer GPU, vLLM or SGLang, or dtype={WIDE!r}."
                )
            changes[label] = _WIDENED[label]
    if device.float_bits > 4:
        changes["w4a8_mxfp4_mxfp8"] = "w4a16_mxfp4"
    else:
        if not is_named(moe_dtype):
            changes["w4a16_mxfp4"] = framework.mxfp4_on_fp4_gpus
        if not is_named(kv_dtype) and model.model_type.startswith(framework.fp8_cache_on_fp4_gpus):
            dtypes = dtypes._replace(cache="fp8")
    declared = dict(dtypes.declared_states)
    default = "float32" if model.model_type.startswith(framework.float32_state_types) else WIDE
    state = next((declared[key] for key in framework.state_keys if key in declared), default)
    return dtypes.with_formats(changes)._replace(state=state)


def precision_notes(model: Model, dtypes: Dtypes, device: Device) -> Iterator[str]:
    """What ran, where one dtype does not say it all."""
    weights = model.weights_by_dtype(dtypes)
    if len(weights) > 1:
        shares = [f"{count / weights.total():.1%} {dtype}" for dtype, count in weights.most_common()]
        yield f"Apart from the embedding, the output head and routers, the weights are {', '.join(shares)}."
    elif model.is_mixed:
        yield "The checkpoint mixes precisions. Here dtype covers all but the embedding, head and routers."
    for dtype in ("w8a16_fp8", "w4a16_nvfp4"):
        if dtype in weights:
            yield f"On {device.name}, {dtype} keeps the weights narrow and does the arithmetic in 16 bits."


def refusal(framework: Framework, model: Model, split: Split, dtypes: Dtypes) -> str:
    """Why this framework would not start a split that the kernels could run; empty if it would."""
    name = framework.all_or_one
    if name and getattr(split, name) not in (1, split.gpus):
        return (
            f"{framework.title} does not start with {name}={getattr(split, name)} on {split.gpus} GPUs: "
            f"it has only {name}=1 and {name}={split.gpus}. Use one of those."
        )
    for _, layer in model.groups(dtypes):
        for part, whole in zip(layer.matrices(split), layer.matrices(Split()), strict=True):
            has_blocks = part.role in framework.whole_block_roles and layer.dtype(part, dtypes) == "fp8_block"
            if has_blocks and part.k < whole.k and part.k % dtypes.block:
                way_out = "a larger ep" if part.role == "experts" else "a smaller tp"
                return (
                    f"{framework.title} does not start: block FP8 needs slices that are multiples of "
                    f"{dtypes.block}, and this split cuts the {whole.k:,} inputs of {part.name!r} "
                    f"into {part.k:,}. Use {way_out}."
                )
    return ""
