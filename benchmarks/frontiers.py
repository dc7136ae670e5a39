"""The frontiers behind the planner page and the chapter on cost: `python -m benchmarks.frontiers`."""

from itertools import product
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed

import kernelscale as ks
from kernelscale.devices import find_device
from kernelscale.files import replacing
from kernelscale.serving.frontier import find_frontier
from kernelscale.serving.sizing.space import GPUS

PATH = Path(__file__).parent / "results" / "frontiers.parquet"
MODELS = (
    "meta-llama/Meta-Llama-3.1-8B",
    "openai/gpt-oss-20b",
    "Qwen/Qwen3-32B",
    "Qwen/Qwen3.5-35B-A3B",
    "meta-llama/Meta-Llama-3.1-70B",
    "openai/gpt-oss-120b",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "MiniMaxAI/MiniMax-M2.5",
    "Qwen/Qwen3-235B-A22B-FP8",
    "Qwen/Qwen3.5-397B-A17B",
    "deepseek-ai/DeepSeek-R1",
    "zai-org/GLM-5-FP8",
    "moonshotai/Kimi-K2.5",
)
WORKLOADS = {"chat": (1024, 1024), "long prompt": (8192, 1024), "long answer": (1024, 8192)}
TTFT_MS = (200, 300, 500, 1000, 2000, 3000, 5000, 10_000)
TPOT_MS = (5, 7, 10, 15, 20, 25, 30, 40, 50, 75, 100, 200)


def frontiers(name: str, gpu: str) -> pd.DataFrame:
    """The frontier of each workload."""
    model, parts = ks.read_model(name), []
    for workload, (isl, osl) in WORKLOADS.items():
        rows = find_frontier(model, find_device(gpu), isl, osl, TTFT_MS, TPOT_MS)
        parts.append(rows.assign(model=name, workload=workload, isl=isl, osl=osl))
    print(name, gpu, flush=True)
    return pd.concat([part for part in parts if len(part)] or [pd.DataFrame()])


def write(parts: list[pd.DataFrame]) -> None:
    """Write `frontiers.parquet`."""
    rows = pd.concat([part for part in parts if len(part)])
    rows = rows.sort_values("model", key=lambda names: names.map(MODELS.index), kind="stable")
    models = {name: ks.read_model(name) for name in MODELS}
    rows["parameters"] = rows.model.map({name: model.parameters for name, model in models.items()})
    rows["active_parameters"] = rows.model.map({name: one.active_parameters for name, one in models.items()})
    first = ["model", "workload", "isl", "osl", "gpu", "ttft_ms", "tpot_ms", "framework", "dtype"]
    with replacing(PATH) as draft:
        rows[[*first, *rows.columns.drop(first)]].to_parquet(draft, index=False, compression="zstd")


if __name__ == "__main__":
    # GPU by GPU, so that each process keeps few stacks open.
    write(Parallel(n_jobs=-1)(delayed(frontiers)(name, gpu) for gpu, name in product(GPUS, MODELS)))
