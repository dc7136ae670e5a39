"""What a new version or GPU changes, and what stays, over the collection: `python -m benchmarks.upgrades`.

Every figure is a quantile of measured ratios. A `ratio` is a speed-up: the old time over the new.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from benchmarks.scoring import write
from kernelscale.devices import find_device
from kernelscale.experiments.upgrades import KERNELS, regimes, speedups
from kernelscale.labels import rows_like
from kernelscale.measurements import Measurements, read_measurements, work
from kernelscale.measurements.shapes import number_curves
from kernelscale.tables.collection import entries

# The A100 shares no version with the H100, and the B60 has no successor.
NEXT_GPU = {
    "h100_sxm": "h200_sxm", "h200_sxm": "b200_sxm", "b200_sxm": "b300_sxm", "gb200": "gb300",
    "l40s": "rtx_pro_6000_server",
}  # fmt: skip
# These bundled tables are older than any of their GPU and framework in the collection.
BUNDLED = {
    "moe": ("h200_sxm", "vllm", "0.12.0"),
    "mla_bmm": ("h200_sxm", "trtllm", "1.2.0rc5"),
    "prefill_attention": ("b200_sxm", "trtllm", "1.0.0rc6"),
}
PRECISIONS = ["float16", "fp8", "fp8_block"]
FEWEST_SHAPES = 30
MOVED = 1.1

Stack = tuple[str, str, str]  # GPU, framework and version
Tables = dict[Stack, Measurements]
Rows = Iterator[dict[str, object]]


def read_family(family: str) -> Tables:
    """Every table of a family, with versions from old to new."""
    names = {BUNDLED[family]: family} if family in BUNDLED else {}
    names |= {entry[:3]: entry.name for entry in entries() if entry.family == family and not entry.is_stub}
    return {stack: read_measurements(name) for stack, name in names.items()}


def sixteen_bit(table: Measurements) -> Measurements:
    """The rows in which every dtype has 16 bits."""
    dtypes = dict.fromkeys(table.rows.filter(regex="_dtype$").columns, "float16")
    return table.with_rows(rows_like(table.rows, dtypes).reset_index(drop=True))


def version_steps(tables: Tables) -> Iterator[tuple[Stack, Stack]]:
    """Each pair of successive versions on one GPU."""
    for line in sorted({stack[:2] for stack in tables}):
        yield from pairwise(stack for stack in tables if stack[:2] == line)


def on_next_gpu(stack: Stack) -> Stack:
    """The same software on the GPU's successor. It may have no table."""
    return NEXT_GPU.get(stack[0], ""), *stack[1:]


def summarise(old: Measurements, new: Measurements, gpu: str) -> Rows:
    """The speed-ups of each precision, over all shapes and in each regime of the old GPU."""
    if old.rows.empty or new.rows.empty:
        return
    shared = speedups(old, new).query("precision in @PRECISIONS")
    shared["regime"] = regimes(old.rows, find_device(gpu))
    shared = pd.concat([shared.assign(regime="all"), shared.query("regime != 'middling'")])
    for (precision, regime), ratio in shared.groupby(["precision", "regime"]).ratio:
        if len(ratio) >= FEWEST_SHAPES:
            yield {
                "precision": precision, "regime": regime, "shapes": len(ratio), "ratio": ratio.median(),
                "p10": ratio.quantile(0.1), "p90": ratio.quantile(0.9),
                "slower": (ratio < 1 / MOVED).mean(), "faster": (ratio > MOVED).mean(),
            }  # fmt: skip


def upgrades(tables: Tables, plain: Tables) -> Rows:
    """Every step to the next version, and in 16 bits every step to the next GPU."""
    steps = [("version", tables, old, new) for old, new in version_steps(tables)]
    steps += [("gpu", plain, old, on_next_gpu(old)) for old in plain if on_next_gpu(old) in plain]
    for change, source, old, new in steps:
        about = {"change": change, "framework": old[1], "gpu": old[0], "version": old[2]}
        about["to"] = new[2] if change == "version" else new[0]
        for row in summarise(source[old], source[new], old[0]):
            yield about | row


def version_or_gpu(plain: Tables) -> Rows:
    """An upgrade, and then the next GPU, on the 16-bit shapes that all three tables have."""
    for old, new in version_steps(plain):
        others = [plain.get(stack) for stack in (old, on_next_gpu(new))]
        if any(table is None or table.rows.empty for table in (plain[new], *others)):
            continue
        back, onward = (speedups(plain[new], table).ratio for table in others)
        both = pd.DataFrame({"by_version": 1 / back, "by_gpu": onward}).dropna()
        if len(both) >= FEWEST_SHAPES:
            about = {"framework": old[1], "gpu": old[0], "version": old[2], "to": new[2]}
            yield about | {"next_gpu": NEXT_GPU[old[0]], "shapes": len(both), **both.median()}


def exponents(plain: Tables) -> Rows:
    """The slope of log time on log size, from each size to the next, where both are in one regime."""
    for (gpu, framework, version), table in plain.items():
        if table.rows.empty:
            continue
        rows = table.rows.query("window_size == 0") if "window_size" in table.rows else table.rows
        rows = rows.assign(
            size=work(rows)["size"],
            regime=regimes(rows, find_device(gpu)),
            curve=number_curves(rows, table.family, by_labels=True),
        ).sort_values("size")
        logs = np.log(rows[["latency", "size"]])
        steps = logs.groupby([rows.curve, rows.regime]).diff().query("size > 0.2")  # a short step is noisy
        for regime, slopes in (steps.latency / steps["size"]).groupby(rows.regime):
            if regime != "middling" and len(slopes) >= FEWEST_SHAPES:
                about = {"gpu": gpu, "framework": framework, "version": version, "regime": regime}
                yield about | {"steps": len(slopes), "exponent": slopes.median()}


def main() -> None:
    """Write `upgrades.csv`, `version_or_gpu.csv` and `exponents.csv`."""
    results: dict[str, list[dict[str, object]]] = {"upgrades": [], "version_or_gpu": [], "exponents": []}
    for family in KERNELS:
        tables = read_family(family)
        plain = {stack: sixteen_bit(table) for stack, table in tables.items()}
        counted = (upgrades(tables, plain), version_or_gpu(plain), exponents(plain))
        for kept, rows in zip(results.values(), counted, strict=True):
            kept += [{"family": family} | row for row in rows]
    for name, kept in results.items():
        write(name, pd.DataFrame(kept))


if __name__ == "__main__":
    main()
