"""The options that describe a server and its traffic. One that is left out takes the package's default."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

Config = Annotated[
    str, Argument(help="A config.json, its folder, or a name in the collection: Qwen/Qwen3-32B.")
]
Gpu = Annotated[str | None, Option(help="A GPU of the collection, such as h200_sxm.")]
Framework = Annotated[str | None, Option(help="vllm, sglang or trtllm.")]
Version = Annotated[str | None, Option(help="The framework's version; else the newest.")]
Dtype = Annotated[
    str | None,
    Option(help="Weights: bf16, fp8, fp8_block, nvfp4, mxfp4, int4 and others; else the checkpoint's."),
]
MoeDtype = Annotated[str | None, Option(help="Routed experts, if they differ from --dtype.")]
KvDtype = Annotated[
    str | None,
    Option(help="The KV cache: bf16, fp8 or auto, which is bf16 unless the checkpoint declares fp8."),
]

Tp = Annotated[int | None, Option(help="GPUs that each layer is sliced over.")]
Ep = Annotated[int | None, Option(help="Groups of whole experts; divides tp times dp.")]
Dp = Annotated[int | None, Option(help="Attention groups of tp GPUs each, which share the experts.")]
Workers = Annotated[
    int | None, Option(help="Copies of the server. With --prefill-workers, they only decode.")
]
PrefillWorkers = Annotated[int | None, Option(help="Workers that only run prompts, and send on their cache.")]
PrefillSplit = Annotated[int | None, Option(help="For the prefill workers; else as the decoders'.")]
AllToAll = Annotated[
    bool | None,
    Option(help="With --dp, send tokens only to their experts' GPUs; else as the framework does."),
]

Isl = Annotated[int, Option(help="Tokens in the mean prompt, with any cached prefix.")]
Osl = Annotated[int, Option(help="Tokens in the mean output.")]
Arrivals = Annotated[str | None, Option(help="How requests at a rate arrive: poisson (the default) or even.")]
LengthSpread = Annotated[float | None, Option(help="Each length is uniform within this share of its mean.")]
Requests = Annotated[
    int | None, Option(help="A benchmark of this many, whose users start together; else a steady state.")
]
PrefixTokens = Annotated[int | None, Option(help="Tokens of each prompt that are already in the cache.")]
DraftTokens = Annotated[int | None, Option(help="Speculation: the tokens drafted in each step.")]
AcceptedTokens = Annotated[float | None, Option(help="How many of the drafted are accepted, on average.")]

MaxRunning = Annotated[int | None, Option(help="The most requests that a worker runs; else the framework's.")]
ChunkTokens = Annotated[int | None, Option(help="The most tokens in one step; else the framework's.")]
HoldSteps = Annotated[
    int | None, Option(help="The most steps that a prompt is held back, to run beside others.")
]
StreamTokens = Annotated[int | None, Option(help="Tokens that the server sends to a client at a time.")]
GpuMemoryUtilization = Annotated[
    float | None, Option(help="The framework's own share of memory; else its default.")
]
MemoryShare = Annotated[
    float | None, Option(help="Instead, a plain part of the nominal memory for weights and cache.")
]
Constant = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="Replace a constant, such as request_overhead_ms. May be repeated."),
]
Calibration = Annotated[Path | None, Option(metavar="FILE", help="What `kernelscale calibrate` wrote.")]


def given(context: Context, *but: str) -> dict[str, Any]:
    """The command's parameters that have a value, `but` for some and for where its output goes."""
    skipped = {"form", "output", *but}
    return {
        name: value for name, value in context.params.items() if name not in skipped and value is not None
    }
