"""The generic family against log-log splines and hand-written laws: `python -m benchmarks.generic`.

The kernels are the collection's kinds that have no family, and Vidur's operations. They were split into those
that guided the search's design and those that score it by their names alone, before any was opened. Of each
kind, the table whose path sorts first is used, with all its columns. One of more than `MAX_ROWS` rows is cut
to a seeded sample of whole curves, and every method gets the same rows. `computescale` was to be scored too,
but its table has one positive latency. The scoring kernels were run twice: a made-up roofline
prompted the search's test of squares after the first run.

Both groups set the constants of the intervals beyond the data. The `further` tables test those intervals, and
guided nothing of the generic family: for each other family with a hand-written law, the last of its tables
that is not in `guided.txt`, fitted as generic.

Vidur's profiles are not ours to ship. Give `--vidur MLP ALL_REDUCE`: the H100 files `mlp.csv` and
`all_reduce.csv` of github.com/microsoft/vidur at 7d475133 (MIT). Without them, their published rows stay.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import kernelscale as ks
from benchmarks.scoring import RESULTS, write
from benchmarks.sweep import GUIDED
from kernelscale.analysis.baselines import interpolate, spline
from kernelscale.holdouts import fit_and_predict, holdouts, metrics, predict_fold
from kernelscale.measurements import read_measurements
from kernelscale.measurements.shapes import whole_curves
from kernelscale.tables import BUNDLED
from kernelscale.tables.collection import data_folder

MAX_ROWS = 3000
FURTHER_KERNELS = 2
HOLDOUTS = ("gaps", "beyond")
METHODS = {"generic": fit_and_predict, "spline": spline, "interpolation": interpolate}
KINDS = {
    "guiding": (
        "scale_matrix", "wideep_moe", "glm5_topk_module", "dsv4_hca_attn_module", "wideep_context_mlp",
    ),
    "scoring": (
        "encoder_attention", "dsv4_paged_mqa_logits_module", "wideep_context_mla",
        "wideep_generation_moe", "glm5_dsa_attn_module", "oneccl",
    ),
}  # fmt: skip
OPERATIONS = {
    "guiding": ("input_layernorm", "mlp_up_proj", "attn_post_proj"),
    "scoring": ("emb", "attn_pre_proj", "attn_rope", "mlp_act", "mlp_down_proj", "add", "all_reduce"),
}


def collection_tables(role: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """The first table of each kind."""
    for kind in KINDS[role]:
        path = min(data_folder().glob(f"*/*/*/*/{kind}_perf.parquet"))
        yield kind, pd.read_parquet(path).rename(columns={"avg_ms": "latency"})


def vidur_tables(role: str, paths: list[Path]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each operation's median time, with every column that is not a time."""
    for profile in map(pd.read_csv, paths):
        shapes = profile.loc[:, ~profile.columns.str.startswith("time_stats.")]
        for operation in OPERATIONS[role]:
            if (median := f"time_stats.{operation}.median") in profile:
                yield operation, shapes.assign(latency=profile[median])


def further_tables() -> Iterator[tuple[str, pd.DataFrame]]:
    """Of a table with many kernels, only the rows of the `FURTHER_KERNELS` largest."""
    tables = ks.catalogue()
    tables = tables[~tables.name.isin(GUIDED) & ~tables.family.isin(BUNDLED)]
    for name in tables.drop_duplicates("family", keep="last").name:
        ready = read_measurements(name)
        kernel = ready.rows.groupby(list(ready.family.text_columns)).ngroup()
        rows = ready.rows[kernel.isin(kernel.value_counts().index[:FURTHER_KERNELS])]
        rows.attrs = {}
        yield name, rows


def score(table: pd.DataFrame, written: str | None = None) -> Iterator[dict[str, object]]:
    """Each method on each hold-out. With a `written` family, the splits are its own, and its law competes."""
    ready = read_measurements(table, written or "generic")
    rows = whole_curves(ready.table, ready.family, MAX_ROWS, np.random.default_rng(0)).reset_index(drop=True)
    generic = read_measurements(rows, "generic").family.key
    as_generic = rows.copy()
    as_generic.attrs["family"] = generic
    for holdout in HOLDOUTS:
        (hidden,) = holdouts(rows)[holdout]
        answers = {name: predict_fold(as_generic, hidden, method) for name, method in METHODS.items()}
        if written:
            answers["hand-written"] = predict_fold(rows, hidden)
        for method, found in answers.items():
            about = {"table_rows": len(ready.rows), "used": len(rows), "holdout": holdout, "method": method}
            law_error = (found.get("law_ms", np.nan) / found.true_ms - 1).abs()
            yield about | metrics(found) | {"law_mean": 100 * law_error.mean()}


def score_table(source: str, role: str, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """The published rows of one table."""
    about = {"source": source, "role": role, "table": name}
    own = pd.DataFrame(about | row for row in score(table, name if source == "bundled" else None))
    print(name, own.pivot_table("mean", "holdout", "method").round(1), sep="\n", flush=True)
    return own


def main() -> None:
    """Write `generic.csv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vidur", nargs=2, type=Path, default=[], metavar=("MLP", "ALL_REDUCE"))
    vidur = parser.parse_args().vidur
    tables = [("bundled", "guiding", name, ks.load(name)) for name in BUNDLED]
    for role in KINDS:
        tables += [("collection", role, *pair) for pair in collection_tables(role)]
        tables += [("vidur", role, *pair) for pair in vidur_tables(role, vidur)]
    tables += [("collection", "further", *pair) for pair in further_tables()]
    scores = Parallel(n_jobs=2)(delayed(score_table)(*one) for one in tables)
    if not vidur:
        scores.append(pd.read_csv(RESULTS / "generic.csv").query("source == 'vidur'"))
    write("generic", pd.concat(scores))


if __name__ == "__main__":
    main()
