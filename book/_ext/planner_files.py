"""The planner's data: the results of `make frontiers` as one script a model, and the index of its menus."""

from pathlib import Path
from typing import Any

import pandas as pd
from browser_tools import GPUS, write_script

from kernelscale.plots.theme import BLUE, GREEN, GREY, OLIVE, ORANGE, PINK, RED, SKY
from kernelscale.publish.phrases import FRAMEWORKS
from kernelscale.serving.sizing.fleet import MAX_WORKERS

FRONTIERS = Path(__file__).parents[2] / "benchmarks/results/frontiers.parquet"
_USUAL_MODEL = "openai/gpt-oss-120b"
_GPU_COLOURS = dict(zip(GPUS, (BLUE, GREEN, ORANGE, PINK), strict=True))
_SHARES = {
    "share_attention": ("Attention", BLUE),
    "share_feedforward": ("Feed-forward", SKY),
    "share_communication": ("Communication", RED),
    "share_other": ("Other kernels", OLIVE),
    "share_host": ("Host", GREY),
    "share_prompts": ("Other users' prompts", ORANGE),
}
# The columns of a row, in groups that repeat together.
_PARTS = {
    "setup": [
        "framework",
        "dtype",
        "is_own_dtype",
        "tp",
        "ep",
        "dp",
        "prefill_tp",
        "prefill_ep",
        "prefill_dp",
    ],
    "workers": ["worker_rate", "slow_worker_rate", "slow_alone_rate"],
    "prefill_workers": ["prefill_rate", "slow_prefill_rate"],
    "shares": [*_SHARES],
    "notes": ["doubts"],
}
_RATES = [*_PARTS["workers"], *_PARTS["prefill_workers"]]
_TOKENS = ["tokens_per_s_per_gpu", "tokens_low", "tokens_high"]
_CELL = ["workload", "ttft_ms", "tpot_ms", "gpu"]


def read_frontiers() -> pd.DataFrame:
    """A row for each set-up that is the best of its GPU at some rate, under one pair of targets."""
    return pd.read_parquet(FRONTIERS)


def index(rows: pd.DataFrame) -> dict[str, Any]:
    """The options of each menu, and the words and colours that the page uses."""
    workloads = rows[["workload", "isl", "osl"]].drop_duplicates().itertuples(index=False)
    return {
        "models": [
            {"id": model, "text": _short_name(model), "file": _file(model)}
            for model in sorted(rows.model.unique(), key=lambda model: _short_name(model).lower())
        ],
        "usualModel": _USUAL_MODEL,
        "workloads": [
            {"id": name, "text": f"{name.capitalize()}: {isl:,} in, {osl:,} out", "isl": isl, "osl": osl}
            for name, isl, osl in workloads
        ],
        "ttfts": _targets(rows.ttft_ms),
        "tpots": _targets(rows.tpot_ms),
        "gpus": [{"id": gpu, "text": text, "colour": _GPU_COLOURS[gpu]} for gpu, text in GPUS.items()],
        "mostWorkers": MAX_WORKERS,
        "frameworks": FRAMEWORKS,
        "shares": [
            {"id": column, "text": text, "colour": colour} for column, (text, colour) in _SHARES.items()
        ],
    }


def write_models(rows: pd.DataFrame, folder: Path) -> None:
    """Write each model's script."""
    for model, own in rows.groupby("model", observed=True):
        write_script(folder, _file(str(model)), packed(own))


def packed(rows: pd.DataFrame) -> dict[str, Any]:
    """One model's rows. What repeats is stored once, in a table, and named by its position there.

    `cells` is keyed by workload, TTFT and TPOT, and has an entry for each of the index's GPUs: the three
    numbers of its frontier, and then the positions of its rows. It is empty if the GPU misses those targets.
    """
    rows = rows.assign(**{name: [_short(rate, 4) for rate in rows[name]] for name in _RATES})
    parts = {}
    for name, columns in _PARTS.items():
        rows[name], parts[name] = _table(rows, columns)
    rows["row"], distinct = _table(rows, [*_PARTS])
    cells: dict[str, list[list[float]]] = {}
    for (workload, ttft_ms, tpot_ms, gpu), own in rows.groupby(_CELL, observed=True):
        fullest = own.iloc[own.tokens_per_s_per_gpu.argmax()]
        cell = cells.setdefault(f"{workload}/{ttft_ms:g}/{tpot_ms:g}", [[] for _ in GPUS])
        cell[[*GPUS].index(str(gpu))] = [*(_short(fullest[name], 3) for name in _TOKENS), *own.row.tolist()]
    return {"parts": parts, "rows": distinct, "cells": cells}


def _table(rows: pd.DataFrame, columns: list[str]) -> tuple[Any, dict[str, list[Any]]]:
    """The position of each row among the distinct ones, and those, column by column."""
    positions = rows.groupby(columns, sort=False, observed=True).ngroup()
    distinct = rows.drop_duplicates(columns)
    return positions, {name: [_plain(value) for value in distinct[name].tolist()] for name in columns}


def _short(value: float, digits: int) -> float:
    """0 stands for no value."""
    return 0 if pd.isna(value) else _plain(float(f"{value:.{digits}g}"))


def _plain(value: float) -> float:
    """Without the ".0" that JSON would give a whole number."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _targets(times_ms: "pd.Series[float]") -> list[dict[str, str]]:
    return [{"id": f"{ms:g}", "text": f"{ms:,g} ms"} for ms in sorted(times_ms.unique())]


def _short_name(model: str) -> str:
    """Without its maker, so that the menu fits a phone."""
    return model.rpartition("/")[2].removeprefix("NVIDIA-").removeprefix("Meta-")


def _file(model: str) -> str:
    return model.replace("/", "--")
