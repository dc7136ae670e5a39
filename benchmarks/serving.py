"""Whole-model estimates against measured serving runs: `python -m benchmarks.serving`.

The runs are those of `silicon_sample.csv` in AIConfigurator's package (NVIDIA, Apache-2.0) in which one
server both prefills and decodes. They fall into three samples:

- `main`: the runs that `serving_peer.csv` names. They guided the formula, and they calibrate its constants.
- `other GPUs`: the same models on the remaining GPUs.
- `DeepSeek-V3`. Neither of these two played any part in the formula or the constants.

`serving_peer.csv` holds AIConfigurator's TTFT and TPOT for the main sample, empty where it gave no answer.
They were recorded once, uncalibrated; this script does not rerun them, and the settings of that run were not
kept. A `run` is the first eight hex digits of the SHA-256 of upstream's `id`.
"""

import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from benchmarks.scoring import write
from kernelscale.files import replacing
from kernelscale.serving import calibration
from kernelscale.serving.calibration import MAIN
from kernelscale.serving.steady import CONSTANTS_FILE
from kernelscale.serving.sweep import NODE_GPUS
from kernelscale.tables.collection import data_folder

MODELS = r"(Llama-3\.1-8B|Llama-3\.1-70B|Qwen3-32B|Qwen3-235B-A22B-FP8|MiniMax-M2\.5|DeepSeek-V3$)"
MAIN_GPUS = ["h100_sxm", "h200_sxm", "b200_sxm"]
COLUMNS = {
    "backend": "framework", "backend_version": "version", "system": "gpu", "isl": "isl", "osl": "osl",
    "silicon_ttft_ms": "measured_ttft_ms", "silicon_tpot_ms": "measured_tpot_ms",
}  # fmt: skip


def read_splits(raw: pd.DataFrame) -> pd.DataFrame:
    """The runs' splits and concurrency in our terms. Upstream's `batch_size` is per DP group.

    Some labels count the GPUs twice: TP 8 with EP 8 appears as TP 64, or DP 4 as TP 4 × DP 4. Their ids show
    this. Such a run has the square root of that many GPUs, with whole experts on each.
    """
    names = ["tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size"]
    tp, dp, moe_tp, ep = (raw[name].fillna(1).clip(lower=1).astype(int) for name in names)
    labelled = np.maximum(tp * dp, moe_tp * ep)
    is_squared = (labelled > NODE_GPUS) | ((tp == dp) & (dp > 1))
    gpus = labelled.mask(is_squared, np.sqrt(labelled).astype(int))
    tp = tp.mask(is_squared, gpus.where(dp == 1, 1))
    batch = (raw.batch_size * dp).astype(int)
    return pd.DataFrame({"tp": tp, "ep": ep.mask(is_squared, gpus), "dp": gpus // tp, "batch": batch})


def read_runs() -> pd.DataFrame:
    """The three samples, with each measurement once."""
    # The column left out holds a person's home directory.
    raw = pd.read_csv(
        data_folder().parent / "silicon_sample.csv", usecols=lambda c: c != "silicon_data_source"
    )
    raw = raw[raw["mode"] == "agg"]
    runs = pd.DataFrame(
        {
            "run": [hashlib.sha256(name.encode()).hexdigest()[:8] for name in raw.id],
            "model": raw.model_path.str.extract(MODELS)[0],
            "dtype": raw.gemm_quant_mode.fillna("bf16"),
        }
    ).join([read_splits(raw), raw[list(COLUMNS)].rename(columns=COLUMNS)])
    peer = pd.read_csv(Path(__file__).with_name("serving_peer.csv"), dtype={"run": str})
    samples = {
        MAIN: runs.run.isin(peer.run),
        "DeepSeek-V3": runs.model == "DeepSeek-V3",
        "other GPUs": runs.model.notna() & ~runs.gpu.isin(MAIN_GPUS),
    }
    runs = pd.concat([runs[chosen].assign(sample=name) for name, chosen in samples.items()])
    is_repeat = runs.duplicated(["measured_ttft_ms", "measured_tpot_ms"]) & (runs["sample"] != MAIN)
    return runs[~is_repeat].merge(peer, on="run", how="left")


def main(
    adopt: Annotated[bool, typer.Option(help="Make the constants the package's.")] = False,
) -> None:
    """Write `serving.csv`, and fit the constants. The package's own change only with --adopt."""
    runs = read_runs()
    timed = calibration.time_runs(runs)
    scored = runs.join(calibration.score_runs(timed))
    write("serving", scored.round(2))
    constants = [
        {"framework": name}
        | calibration.fit_constants(timed, name)._asdict()
        | calibration.interval_factors(scored, name)
        for name in sorted(set(runs.framework))
    ]
    fitted = pd.DataFrame(constants).round(3)
    print(fitted.to_string(index=False))
    if adopt:
        with replacing(CONSTANTS_FILE) as draft:
            fitted.to_csv(draft, index=False, lineterminator="\n")
    shared = scored.round(2).dropna(subset="peer_tpot_ms")
    for prefix, method in {"": "Ours", "uncalibrated_": "Uncalibrated", "peer_": "The peer"}.items():
        median = calibration.errors(shared, prefix).median()
        print(f"{method}: median error {median.tpot:.1%} in TPOT, {median.ttft:.1%} in TTFT")


if __name__ == "__main__":
    typer.run(main)
