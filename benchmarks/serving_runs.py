"""The collection's measured serving runs, cleaned, and AIConfigurator's answers about any runs.

The runs are those of `silicon_sample.csv` in AIConfigurator's package (NVIDIA, Apache-2.0). The ones whose
origin is "public dumps" appear to be SemiAnalysis's InferenceX.

The peer is asked with the same repaired settings that we get. It uses its default (newest) tables, first
in its SILICON mode and, where that has no answer, in its HYBRID mode. It is not calibrated.
"""

import hashlib
import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from importlib.resources import files
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

# The checkpoint that was served, where the run's own label names only the base model.
CHECKPOINTS = {
    ("MiniMaxAI/MiniMax-M2.5", "fp4"): "nvidia/MiniMax-M2.5-NVFP4",
    ("Qwen/Qwen3.5-397B-A17B", "fp4"): "nvidia/Qwen3.5-397B-A17B-NVFP4",
    ("moonshotai/Kimi-K2.5", "fp4"): "nvidia/Kimi-K2.5-NVFP4",
    ("zhipuai/GLM-5", "fp4"): "nvidia/GLM-5-NVFP4",
    ("zhipuai/GLM-5", "fp8"): "zai-org/GLM-5-FP8",
}
CONFIGS = {
    "Llama-3.1-8B": "meta-llama/Meta-Llama-3.1-8B",
    "Llama-3.1-70B": "meta-llama/Meta-Llama-3.1-70B",
    "Qwen3-32B": "Qwen/Qwen3-32B",
    "Qwen3-235B": "Qwen/Qwen3-235B-A22B-FP8",
    "Qwen3.5-397B": "Qwen/Qwen3.5-397B-A17B",
    "MiniMax-M2.5": "MiniMaxAI/MiniMax-M2.5",
    "DeepSeek": "deepseek-ai/DeepSeek-V3",  # R1 and V3.1 have V3's shapes
    "Kimi-K2.5": "moonshotai/Kimi-K2.5",
    "gpt-oss-120b": "openai/gpt-oss-120b",
    "GLM-5": "zai-org/GLM-5",
}
DENSE = ("Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-32B")
OWN_PRECISION = ("gpt-oss-120b", "Kimi-K2.5", "GLM-5")  # their checkpoints say it better than the labels do
NODE_GPUS = 8

SPLITS = ["tp", "ep", "dp", "prefill_tp", "prefill_ep", "prefill_dp"]
OPTIONAL = [*SPLITS, "dtype", "workers", "prefill_workers", "batch", "in_flight"]
ANSWERS = ["peer_ttft_ms", "peer_tpot_ms", "peer_mode"]


def read_runs() -> pd.DataFrame:
    """Each distinct measurement whose settings are complete.

    An empty `dtype` is the checkpoint's own. `batch` is the requests in flight over all GPUs. With
    `workers`, the `tp`, `ep` and `dp` are a decode worker's.
    """
    raw = _read_measurements()
    source = raw.silicon_data_source  # holds a home directory: never write it out
    is_disaggregated = raw["mode"] == "disagg"
    model = raw.model_path.str.extract(f"({'|'.join(CONFIGS)})")[0]
    labels = zip(raw.model_path, raw.precision, strict=True)
    checkpoint = pd.Series([CHECKPOINTS.get(label) for label in labels], raw.index)
    decode = _read_split(raw).mask(is_disaggregated, _read_split(raw, "decode_"), axis=0)
    prefill = _read_split(raw, "prefill_").add_prefix("prefill_").where(is_disaggregated, axis=0)
    concurrency = source.str.extract(r"silicon_concurrency=(\d+)")[0].astype(float)
    in_flight = raw.batch_size.fillna(raw.decode_batch_size * raw.decode_num_workers) * decode.dp
    runs = pd.DataFrame(
        {
            "run": [hashlib.sha256(name.encode()).hexdigest()[:8] for name in raw.id],
            "origin": np.where(source.str.contains("aic-auto-gap"), "nvidia", "public dumps"),
            "model": model,
            "config": checkpoint.fillna(model.map(CONFIGS)),
            "gpu": raw.system,
            "framework": raw.backend,
            "version": raw.backend_version,
            "dtype": raw.moe_quant_mode.fillna("bf16").mask(model.isin(OWN_PRECISION) | checkpoint.notna()),
            **decode,
            "batch": concurrency.fillna(in_flight).astype(int),
            "isl": raw.isl,
            "osl": raw.osl,
            "workers": raw.decode_num_workers,
            "prefill_workers": raw.prefill_num_workers,
            **prefill,
            "measured_ttft_ms": raw.silicon_ttft_ms,
            "measured_tpot_ms": raw.silicon_tpot_ms,
        }
    )
    runs.loc[runs.model.isin(DENSE), "ep"] = 1
    runs.loc[(runs.model == "DeepSeek") & (runs.dtype == "fp8"), "dtype"] = "fp8_block"
    # A single server on more than one node is a mislabelled disaggregated run.
    runs = runs[is_disaggregated | (runs.tp * runs.dp <= NODE_GPUS)]
    return runs.sort_values(["gpu", "framework", "config"], kind="stable", ignore_index=True)


def _read_measurements() -> pd.DataFrame:
    """Upstream's rows without repeats, and without disaggregated runs of unknown load."""
    raw = pd.read_csv(files("aiconfigurator_core") / "systems/silicon_sample.csv")
    # Of repeated measurements keep the dump that records attention DP.
    is_dump = raw.silicon_data_source.str.startswith("db-dump")
    raw = raw.loc[is_dump.sort_values(ascending=False, kind="stable").index]
    is_repeat = raw[["silicon_ttft_ms", "silicon_tpot_ms"]].round(3).duplicated()
    raw = raw[~is_repeat].sort_index()
    return raw[(raw["mode"] != "disagg") | raw.decode_batch_size.notna()]


def _read_split(raw: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """The tp, ep and dp, on tp × dp GPUs. Some labels count the GPUs twice: TP8 with EP8 appears as TP64."""
    names = ("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size")
    tp, dp, moe_tp, ep = (raw[prefix + name].fillna(1).clip(lower=1).astype(int) for name in names)
    labelled = np.maximum(tp * dp, moe_tp * ep)
    is_squared = (moe_tp == ep) & (ep > 1) & raw.silicon_data_source.str.startswith("db-dump")
    is_squared |= (tp == dp) & (dp > 1)
    gpus = labelled.mask(is_squared, np.sqrt(labelled).astype(int))
    tp = gpus.where(dp == 1, tp.mask(is_squared, 1))
    return pd.DataFrame({"tp": tp, "ep": ep.mask(is_squared, gpus), "dp": gpus // tp})


def ask_peer(runs: pd.DataFrame) -> pd.DataFrame:
    """The peer's `ANSWERS`, with the index of `runs`; NaN where it has none.

    A run needs `config`, `gpu`, `framework`, `isl`, `osl` and a load. The peer takes no request rate, so a
    run without a `batch` is asked at its measured concurrency, `in_flight`. A split left out is 1.
    """
    runs = runs.reindex(columns=runs.columns.union(OPTIONAL))
    runs[SPLITS] = runs[SPLITS].fillna(1).astype(int)
    runs["batch"] = runs.batch.fillna(runs.in_flight.round().clip(lower=1)).astype(int)
    with _hastened_peer():
        answers = [_answer(run) for run in runs.itertuples()]
    return pd.DataFrame(answers, index=runs.index, columns=ANSWERS)


@contextmanager
def _hastened_peer() -> Iterator[None]:
    """The peer lists its folders anew for every question, which takes two seconds. They do not change."""
    from aiconfigurator_core.sdk import perf_database

    listing = cache(perf_database.get_supported_databases)
    logging.disable(logging.CRITICAL)
    try:
        with patch.object(perf_database, "get_supported_databases", lambda *_, **__: listing()):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _answer(run: Any) -> tuple[float, float, str | None]:
    from aiconfigurator.cli.api import cli_estimate

    question = _question(run)
    # Some stacks have no table for the attention precision that the peer infers.
    for mode, attention in product(("SILICON", "HYBRID"), (None, "bfloat16")):
        with suppress(Exception), redirect_stdout(io.StringIO()):  # its refusals share no narrower type
            estimate = cli_estimate(
                run.config, run.gpu, database_mode=mode, fmha_quant_mode=attention, **question
            )
            return estimate.ttft, estimate.tpot, mode
    return np.nan, np.nan, None


def _question(run: Any) -> dict[str, Any]:
    """A run's settings as arguments of `cli_estimate`, whose batch is that of one DP rank of one worker."""

    def split(prefix: str, tp: int, ep: int, dp: int) -> dict[str, int]:
        sizes = {"tp_size": tp, "attention_dp_size": dp}
        if not any(name in run.config for name in DENSE):
            sizes |= {"moe_tp_size": tp * dp // ep, "moe_ep_size": ep}
        return {prefix + name: size for name, size in sizes.items()}

    question = {"backend_name": run.framework, "isl": round(run.isl), "osl": round(run.osl)}
    if pd.notna(run.dtype) and run.dtype != "bf16":
        question |= {"gemm_quant_mode": run.dtype, "moe_quant_mode": run.dtype}
    workers = 1 if pd.isna(run.workers) else int(run.workers)
    batch = math.ceil(run.batch / (workers * run.dp))
    if pd.isna(run.prefill_workers) or run.prefill_workers == 0:
        return {**question, **split("", run.tp, run.ep, run.dp), "batch_size": batch}
    return {
        **question,
        **split("decode_", run.tp, run.ep, run.dp),
        **split("prefill_", run.prefill_tp, run.prefill_ep, run.prefill_dp),
        "mode": "disagg",
        "prefill_batch_size": 1,
        "prefill_num_workers": int(run.prefill_workers),
        "decode_batch_size": batch,
        "decode_num_workers": workers,
    }
