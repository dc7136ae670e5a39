"""Five methods on four hold-outs of the five bundled tables: `python -m benchmarks.scorecard`.

These folds are the development set. They guided the laws' forms and the correction's general settings.
"""

import pandas as pd

import kernelscale as ks
from benchmarks.scoring import METHODS, held_out, report, write
from kernelscale.experiments.scorecard import OURS, by_distance, error_ratios, geometric_mean
from kernelscale.holdouts import HOLDOUTS, metrics

TABLES = ("moe", "mla_decode", "mla_bmm", "prefill_attention", "mamba2")


def main() -> None:
    """Write `scorecard.csv` and `distance.csv`."""
    scores, distances = [], []
    for name in TABLES:
        table = ks.load(name)
        for holdout in HOLDOUTS:
            found = {method: held_out(table, holdout, method) for method in METHODS}
            for method, rows in found.items():
                cell = {"table": name, "holdout": holdout, "method": method}
                scores.append(cell | metrics(rows))
                distances += [cell | row for row in by_distance(rows, found[OURS]).to_dict("records")]
            report(scores[-len(METHODS) :])
    card = pd.DataFrame(scores)
    write("scorecard", card)
    write("distance", pd.DataFrame(distances).drop(columns=["median", "p90"]))
    print(f"Our error is {geometric_mean(error_ratios(card)):.2f} times the peer's.")


if __name__ == "__main__":
    main()
