"""``kernelscale model``: from a model's config.json to time per token."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kernelscale.cli import common
from kernelscale.cli.printing import Format, choose_format, emit, json_text, printable, render, tell
from kernelscale.errors import KernelscaleError

if TYPE_CHECKING:
    import pandas as pd

    from kernelscale.serving import Serving

_NO_TOTAL = "Each row is one call. The rows come from different GPUs and frameworks: do not add them up."
_INSTALL = "the collection: pip install '.[upstream]'"


def model(
    config: Annotated[
        str, Argument(help="A config.json, its folder, or a name in the collection: Qwen/Qwen3-32B.")
    ],
    gpu: Annotated[str | None, Option(help="A GPU of the collection, such as h200_sxm.")] = None,
    framework: Annotated[str | None, Option(help="vllm, sglang or trtllm.")] = None,
    version: Annotated[str | None, Option(help="The framework's version; else the newest.")] = None,
    dtype: Annotated[
        str | None,
        Option(help="Weights: bf16, fp8, fp8_block, nvfp4, mxfp4, int4 and others; else the checkpoint's."),
    ] = None,
    moe_dtype: Annotated[str | None, Option(help="Routed experts, if they differ from --dtype.")] = None,
    kv_dtype: Annotated[
        str | None,
        Option(help="The KV cache: bf16, fp8 or auto, which is bf16 unless the checkpoint declares fp8."),
    ] = None,
    tp: Annotated[int, Option(help="GPUs that each layer is sliced over.")] = 1,
    ep: Annotated[int, Option(help="Groups of whole experts; divides tp times dp.")] = 1,
    dp: Annotated[int, Option(help="Attention groups of tp GPUs each, which share the experts.")] = 1,
    batch: Annotated[int, Option(help="Requests in flight, over all GPUs.")] = 1,
    isl: Annotated[int, Option(help="Tokens in each prompt.")] = 1024,
    osl: Annotated[int, Option(help="Tokens in each output.")] = 1024,
    chunk_tokens: Annotated[int, Option(help="The most prompt tokens in one step.")] = 8192,
    gpu_memory_utilization: Annotated[
        float | None, Option(help="The framework's own share of memory; else its default.")
    ] = None,
    memory_share: Annotated[
        float | None, Option(help="Instead, a plain part of the nominal memory for weights and cache.")
    ] = None,
    all_to_all: Annotated[
        bool | None,
        Option(help="With --dp, send tokens only to their experts' GPUs; else as the framework does."),
    ] = None,
    constant: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE",
            help="Replace step_overhead_ms, request_overhead_ms or burst_share. May be repeated.",
        ),
    ] = None,
    form: common.FormatOption = None,
    output: common.OutputOption = None,
) -> None:
    """Estimate a whole model's time to first token (TTFT) and time per output token (TPOT).

    It needs the collection, --gpu and --framework. Without them it lists the model's kernel shapes, with
    what the bundled tables say about each. CSV holds the operations alone.

    Example: kernelscale model Qwen/Qwen3-32B --gpu h200_sxm --framework vllm --dtype fp8 --tp 2 --batch 32
    """
    from kernelscale.serving import bundled_estimates, estimate_serving
    from kernelscale.tables import has_collection

    form = choose_format(form, output)
    asked: dict[str, Any] = {"batch": batch, "isl": isl, "osl": osl, "tp": tp, "ep": ep, "dp": dp}
    asked |= {"dtype": dtype, "moe_dtype": moe_dtype, "kv_dtype": kv_dtype}
    if bool(gpu) != bool(framework):
        raise KernelscaleError("--gpu and --framework name a stack together. Give both, or neither.")
    with common.telling_fits():
        if gpu and framework and has_collection():
            asked |= {"version": version, "chunk_tokens": chunk_tokens, "memory_share": memory_share}
            asked |= {"gpu_memory_utilization": gpu_memory_utilization, "all_to_all": all_to_all}
            asked["constants"] = common.parse_pairs(constant)
            text = _whole(estimate_serving(config, gpu=gpu, framework=framework, **asked), form)
        else:
            text = _kernels(bundled_estimates(config, **asked), form)
            needs = "--gpu and --framework" if has_collection() else _INSTALL
            tell(f"These are single kernels from the bundled tables. TTFT and TPOT need {needs}.")
    emit(text, form, output)


def _whole(serving: "Serving", form: Format) -> str:
    if form == Format.JSON:
        return json_text(vars(serving))
    if form == Format.CSV:
        return render(_flat(serving.operations), form)
    settings = serving.settings
    stack = "{model} on {gpus} × {gpu}, {framework} {version}".format_map(settings)
    dtypes = [f"weights {settings['dtype']}", f"cache {settings['kv_dtype']}"]
    if settings["moe_dtype"] != settings["dtype"]:
        dtypes.insert(1, f"experts {settings['moe_dtype']}")
    load = " ".join(f"{name}={settings[name]}" for name in ("tp", "ep", "dp", "batch", "isl", "osl"))
    titles = {
        "prefill": f"Prefill of one prompt: {serving.prefill_ms:,.1f} ms in kernels",
        "decode": f"One decode step: {serving.decode_step_ms:,.2f} ms in kernels",
    }
    parts = [printable(f"{stack}; {', '.join(dtypes)}\n{load}\n\n{serving}\n")]
    for phase, title in titles.items():
        rows = serving.operations[serving.operations.phase == phase]
        share = rows.total_ms[rows.basis == "analytic"].sum() / rows.total_ms.sum()
        shown = rows.drop(columns=["phase", "table", "shape"])
        parts.append(render(shown, form, f"{title}, {share:.0%} of it analytic"))
    return "\n".join([*parts, *(f"Note: {note}\n" for note in serving.notes)])


def _kernels(rows: "pd.DataFrame", form: Format) -> str:
    if form == Format.JSON:
        return json_text({"ttft_ms": None, "tpot_ms": None, "notes": [_NO_TOTAL], "operations": rows})
    rows = _flat(rows)
    if form == Format.CSV:
        return render(rows, form)
    columns = ["phase", "operation", "calls", "latency_ms", "basis", "stack", "shape"]
    noted = rows[(rows.note != "") & (rows.note != "No bundled table.")]
    notes = dict.fromkeys("\nNote on " + noted.operation + ": " + noted.note + "\n")
    return render(rows[columns], form, _NO_TOTAL) + "".join(notes)


def _flat(rows: "pd.DataFrame") -> "pd.DataFrame":
    """Shapes as the words that `kernelscale estimate` takes."""
    return rows.assign(shape=[" ".join(f"{c}={value}" for c, value in one.items()) for one in rows["shape"]])
