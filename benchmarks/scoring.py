"""What the benchmarks share: the methods, a cache of the rivals' answers, and the results folder."""

import hashlib
import inspect
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pandas as pd

import kernelscale as ks
from benchmarks import peer
from kernelscale.analysis.baselines import interpolate, power_law
from kernelscale.experiments.scorecard import OURS, PEER
from kernelscale.files import replacing
from kernelscale.holdouts import Method, fit_and_predict
from kernelscale.tables import checksum

RESULTS = Path(__file__).parent / "results"
CACHE = Path(__file__).parent / "cache"


def remembered(method: Method) -> Method:
    """Keep a method's answers on disk until its rows, its module or the peer's version change."""
    code = inspect.getsource(inspect.getmodule(method)) + method.__name__ + version("aiconfigurator-core")

    def answer(train: pd.DataFrame, shapes: pd.DataFrame) -> pd.DataFrame:
        path = (
            CACHE / f"{hashlib.sha256((code + checksum([train, shapes])).encode()).hexdigest()[:32]}.parquet"
        )
        if not path.exists():
            CACHE.mkdir(exist_ok=True)
            with replacing(path) as draft:
                method(train, shapes).to_parquet(draft)
        return pd.read_parquet(path)

    return answer


METHODS: dict[str, Method] = {
    "power law": remembered(power_law),
    "interpolation": remembered(interpolate),
    "law": partial(fit_and_predict, correction=False, calibrate=False),
    OURS: fit_and_predict,
    PEER: remembered(peer.predict),
}


def held_out(table: pd.DataFrame, holdout: str, method: str, max_folds: int | None = None) -> pd.DataFrame:
    """One method's answers. In the peer's favour, none of its errors counts for more than 100%."""
    found = ks.held_out(table, holdout, method=METHODS[method], max_folds=max_folds)
    return found.assign(error=found.error.clip(upper=1)) if method == PEER else found


def write(name: str, frame: pd.DataFrame) -> None:
    """Replace one published result."""
    with replacing(RESULTS / f"{name}.csv") as draft:
        frame.to_csv(draft, index=False, float_format="%.6g", lineterminator="\n")
    print(f"Wrote benchmarks/results/{name}.csv", flush=True)


def report(cell: list[dict[str, object]]) -> None:
    """Print the methods' mean errors on one table and hold-out."""
    ours = next(row for row in cell if row["method"] == OURS)
    errors = ", ".join(f"{row['method']} {row['mean']:.1f}%" for row in cell)
    print(f"{ours['table']}, {ours['holdout']}: {errors}; coverage {ours['coverage']:.0f}%", flush=True)
