"""GEMM and decode attention beside the peer: `python -m benchmarks.gemm_and_attention`.

For each family and framework, two tables from different GPUs are drawn by a fixed seed. Tables that guided
the laws are left out, and so is the Intel GPU, which the peer's adapter does not cover. Tables are cut as in
`other_tables`.
"""

import random

import pandas as pd

import kernelscale as ks
from benchmarks.other_tables import MAX_FOLDS, SEED, thin
from benchmarks.scoring import held_out, report, write
from benchmarks.sweep import GUIDED
from kernelscale.experiments.scorecard import OURS, PEER, error_ratios, geometric_mean
from kernelscale.holdouts import HOLDOUTS, metrics


def draw() -> pd.DataFrame:
    """Six tables of each family."""
    tables = ks.catalogue().query("family in ('gemm', 'decode_attention') and gpu != 'b60'")
    tables = tables[~tables.name.isin(GUIDED)].drop_duplicates(["gpu", "framework", "family"], keep="last")
    groups = tables.groupby(["family", "framework"]).groups
    return tables.loc[
        [row for key, rows in groups.items() for row in random.Random(f"{key} {SEED}").sample(list(rows), 2)]
    ]


def main() -> None:
    """Write `gemm_and_attention.csv`."""
    scores = []
    for about in draw().rename(columns={"name": "table", "rows": "table_rows"}).to_dict("records"):
        table = thin(ks.load(about["table"]))
        for holdout in HOLDOUTS:
            for method in (OURS, PEER):
                found = held_out(table, holdout, method, MAX_FOLDS)
                scores.append(
                    about | {"used": len(table), "holdout": holdout, "method": method} | metrics(found)
                )
            report(scores[-2:])
    card = pd.DataFrame(scores)
    write("gemm_and_attention", card)
    print(f"Our error is {geometric_mean(error_ratios(card)):.2f} times the peer's.")


if __name__ == "__main__":
    main()
