"""``kernelscale calibrate``: hold the serving estimates against your own benchmark, and fit them to it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from kernelscale.cli import common
from kernelscale.cli import serving_options as options
from kernelscale.cli.printing import Format, choose_format, emit, json_text, printable, render, tell

_SHOWN = {
    "source": "run", "isl": "isl", "osl": "osl", "batch": "batch", "rate": "rate",
    "measured_ttft_ms": "ttft_ms", "default_ttft_ms": "default", "ttft_ms": "calibrated",
    "measured_tpot_ms": "tpot_ms", "default_tpot_ms": "default ", "tpot_ms": "calibrated ",
}  # fmt: skip
_TITLE = "Each measured time, its estimate by default, and that from a calibration on the other runs."


def calibrate(
    context: Context,
    runs: Annotated[
        list[str],
        Argument(
            help="Result files of vllm bench serve, SGLang's bench_serving or GuideLLM, folders or tables."
        ),
    ],
    model: Annotated[
        str | None, Option(help="A config.json, its folder or a name in the collection; else the runs' own.")
    ] = None,
    gpu: options.Gpu = None,
    framework: options.Framework = None,
    version: options.Version = None,
    dtype: options.Dtype = None,
    moe_dtype: options.MoeDtype = None,
    kv_dtype: options.KvDtype = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    dp: options.Dp = None,
    workers: options.Workers = None,
    prefill_workers: options.PrefillWorkers = None,
    prefill_tp: options.PrefillSplit = None,
    prefill_ep: options.PrefillSplit = None,
    prefill_dp: options.PrefillSplit = None,
    all_to_all: options.AllToAll = None,
    arrivals: options.Arrivals = None,
    length_spread: options.LengthSpread = None,
    requests: options.Requests = None,
    prefix_tokens: options.PrefixTokens = None,
    draft_tokens: options.DraftTokens = None,
    accepted_tokens: options.AcceptedTokens = None,
    max_running: options.MaxRunning = None,
    chunk_tokens: options.ChunkTokens = None,
    hold_steps: options.HoldSteps = None,
    stream_tokens: options.StreamTokens = None,
    gpu_memory_utilization: options.GpuMemoryUtilization = None,
    form: common.FormatOption = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write the calibration to this file, for --calibration.")
    ] = None,
) -> None:
    """Compare the serving estimates with your own benchmark, and fit the server's constants to it.

    The options say what the result files do not. Five runs or more are fitted; fewer are only compared.

    Example: kernelscale calibrate results/ --gpu h200_sxm --framework vllm --tp 2 -o mine.json
    """
    from kernelscale.serving import calibrate_serving

    form = choose_format(form, None)
    with common.telling_fits():
        calibration = calibrate_serving(runs, **options.given(context, "runs"))
    if form == Format.JSON:
        text = json_text(vars(calibration) | {
            "constants": calibration.constants._asdict(),
            "errors": calibration.errors.to_dict("index"),
            "runs_needed": calibration.runs_needed,
        })  # fmt: skip
    elif form == Format.CSV:
        text = render(calibration.runs, form)
    else:
        shown = calibration.runs[list(_SHOWN)].rename(columns=_SHOWN).dropna(axis="columns", how="all")
        text = f"{render(shown, form, _TITLE)}\n{printable(str(calibration))}\n"
    emit(text, form)
    if output:
        calibration.save(output)
        tell(f"Wrote {output}")
