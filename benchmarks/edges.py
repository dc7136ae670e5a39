"""GEMMs one token past a full tile: `python -m benchmarks.edges`.

The tables are those of `gemm_and_attention`, which guided nothing. `gaps` is scored beside the edges, as the
error at other sizes.
"""

import pandas as pd

import kernelscale as ks
from benchmarks.gemm_and_attention import draw
from benchmarks.other_tables import thin
from benchmarks.scoring import METHODS, write
from kernelscale.experiments.edges import edge_folds, without_steps
from kernelscale.experiments.scorecard import OURS, PEER
from kernelscale.holdouts import holdouts, metrics, predict_fold

COMPARED = {OURS: METHODS[OURS], "without steps": without_steps, PEER: METHODS[PEER]}


def main() -> None:
    """Write `edges.csv`."""
    scores = []
    for name in draw().query("family == 'gemm'").name:
        table = thin(ks.load(name)).reset_index(drop=True)
        for holdout, folds in (edge_folds(table) | {"gaps": holdouts(table)["gaps"]}).items():
            for method, predict in COMPARED.items():
                found = pd.concat(predict_fold(table, hidden, predict) for hidden in folds)
                if method == PEER:  # as in `scoring.held_out`
                    found["error"] = found.error.clip(upper=1)
                scores.append({"table": name, "holdout": holdout, "method": method} | metrics(found))
    card = pd.DataFrame(scores)
    write("edges", card)
    print(card.pivot_table("mean", "holdout", "method").round(1))


if __name__ == "__main__":
    main()
