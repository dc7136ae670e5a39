"""``kernelscale size``: from a load and its latency targets to GPUs and dollars."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from kernelscale.cli import common
from kernelscale.cli import serving_options as flags
from kernelscale.cli.printing import Format, choose_format, emit, printable, render
from kernelscale.serving.server import Deployment

if TYPE_CHECKING:
    import pandas as pd

_SEARCHED = ("gpu", "framework", "dtype", "batch", "requests", *Deployment.declared())
_LEADERS = 8  # rows shown, beside the best of each other GPU and the best at the slow end
_LEGEND = (
    "slow: the GPUs at the slow end of the 90% interval, if any count will do.\n"
    "goodput: the most requests a second within the targets.\n"
    "*: one of the {tied} that cannot be told apart. --format csv lists all {count}, with their notes."
)


@flags.with_flags(but=_SEARCHED, rate=flags.REQUIRED, isl=flags.REQUIRED, osl=flags.REQUIRED)
def size(
    config: flags.Config,
    ttft_ms: Annotated[float, Option(help="The slowest acceptable mean time to the first token.")],
    tpot_ms: Annotated[float, Option(help="The slowest acceptable mean time per output token.")],
    price: Annotated[
        list[str] | None, Option(metavar="GPU=DOLLARS", help="An hour of one GPU. May be repeated.")
    ] = None,
    gpu: Annotated[
        list[str] | None,
        Option(help="May be repeated; else those with a price, or H100, H200, B200 and GB200."),
    ] = None,
    framework: Annotated[list[str] | None, Option(help="May be repeated; else all three.")] = None,
    dtype: Annotated[
        list[str] | None,
        Option(help="May be repeated; else the checkpoint's, and any narrower of fp8 and nvfp4."),
    ] = None,
    constant: flags.Constant = None,
    calibration: flags.Calibration = None,
    jobs: Annotated[
        int | None, Option(help="Stacks to search side by side; else one a core, up to 4.")
    ] = None,
    form: common.FormatOption = None,
    output: common.OutputOption = None,
    **options: Any,
) -> None:
    """Find the GPUs, framework, precision and split that serve a rate within two latency targets.

    Deployments are ranked by cost, or by GPUs if no price is given. The status is 1 if none will do.

    Example: kernelscale size Qwen/Qwen3-32B --rate 20 --isl 4096 --osl 512 --ttft-ms 1000 --tpot-ms 30
    """
    from kernelscale import serving

    form = choose_format(form, output)
    shared = flags.given(options | {"calibration": calibration})
    searched: dict[str, Any] = {"gpu": gpu or None, "framework": framework or None, "dtype": dtype or None}
    searched |= {"prices": common.parse_pairs(price), "constants": common.parse_pairs(constant)}
    with common.telling_fits():
        rows = serving.size(config, ttft_ms=ttft_ms, tpot_ms=tpot_ms, n_jobs=jobs, **searched, **shared)
    if form == Format.TABLE:
        emit(_summary(rows, _command(config, rows.iloc[0], shared, constant or [])), form, output)
    else:
        emit(render(rows, form), form, output)
    if not rows.feasible.any():
        raise Exit(1)


def _summary(rows: "pd.DataFrame", command: str) -> str:
    from kernelscale.serving.sizing.space import describe_deployment, describe_split

    best = rows.iloc[0]
    if not best.feasible:
        nearest = f"{best.gpu} under {best.framework}, in {best['dtype']} with {describe_split(best)}"
        return printable(f"Nothing meets the targets. The nearest is {nearest}. {best.reason}\n")
    slow_cost = (rows.gpus_high * (rows.dollars_per_hour / rows.gpus).fillna(1)).astype(float)
    is_safest = rows.index == slow_cost.fillna(float("inf")).argmin()
    shown = rows[rows.feasible & ((rows.index < _LEADERS) | ~rows.duplicated("gpu") | is_safest)]
    table = shown[["gpu", "framework", "dtype"]].assign(
        deployment=[describe_deployment(row) for _, row in shown.iterrows()],
        gpus=shown.gpus,
        slow=shown.gpus_high,
        **shown[["ttft_ms", "tpot_ms", "goodput"]].round(1),
    )
    if rows.dollars_per_hour.notna().any():
        table["$/M tokens"] = shown.dollars_per_million_tokens.round(3)
    table[""] = shown.is_tied.map({True: "*", False: ""})
    legend = _LEGEND.format(count=len(rows), tied=rows.is_tied.sum())
    parts = [legend, *best.warnings.splitlines(), f"To see the first in detail:\n{command}"]
    return render(table, Format.TABLE) + printable("".join(f"\n{part}\n" for part in parts))


def _command(config: str, row: "pd.Series[Any]", shared: dict[str, Any], constants: list[str]) -> str:
    """The `model` command that gives a row's times."""
    names = ["gpu", "framework", "tp", "ep", "dp", "workers", "max_running"]
    if not row.is_own_dtype:
        names.append("dtype")
    if row.feasible and row.prefill_workers:
        names += ["prefill_workers", "prefill_tp", "prefill_ep", "prefill_dp"]
    words = ["kernelscale", "model", config]
    for name, value in ({name: row[name] for name in names} | shared).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join([*words, *(word for constant in constants for word in ("--constant", constant))])
