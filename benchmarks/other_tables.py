"""Our estimator and the peer on tables from outside development: `python -m benchmarks.other_tables`.

The rule that picks them looks at file paths alone. For each family, take the peer's tables from GPUs other
than the bundled table's; of those, keep the ones from other frameworks too, if there are any; then draw two
by a fixed seed, from different GPUs.

To bound the time, a large table is cut to a seeded sample of whole curves, and `unseen` hides at most three
architectures. Both methods get the same rows. The cut leaves both fewer models to borrow from.
"""

import random
from pathlib import Path

import numpy as np
import pandas as pd

import kernelscale as ks
from benchmarks.peer import SYSTEMS, kind_of
from benchmarks.scorecard import TABLES
from benchmarks.scoring import held_out, report, write
from kernelscale.devices import find_device
from kernelscale.experiments.scorecard import OURS, PEER, error_ratios, geometric_mean
from kernelscale.holdouts import HOLDOUTS, metrics
from kernelscale.kernels import recognise

SEED = 0
MAX_ROWS = 8000
MAX_FOLDS = 3


def draw(name: str) -> list[Path]:
    """Two of the peer's tables of the bundled table's family."""
    bundled = ks.load(name)
    gpu, framework = find_device(bundled.device[0]).name, bundled.framework[0].lower()
    paths = sorted((SYSTEMS / "data").glob(f"*/*/*/*/{kind_of(bundled)}_perf.parquet"))
    paths = [path for path in paths if path.parts[-5] != gpu]
    paths = [path for path in paths if path.parts[-3] != framework] or paths
    generator = random.Random(f"{name} {SEED}")
    first = generator.choice(paths)
    return [first, generator.choice([path for path in paths if path.parts[-5] != first.parts[-5]])]


def thin(table: pd.DataFrame) -> pd.DataFrame:
    """At most `MAX_ROWS` rows. Each model and split stays whole, with all its sizes and dtypes, or goes."""
    family = recognise(table)
    columns = [column for column in family.number_columns if column not in family.sizes and column in table]
    model = table.groupby(columns).ngroup().to_numpy()
    order = np.random.default_rng(SEED).permutation(model.max() + 1)
    return table[np.isin(model, order[np.bincount(model)[order].cumsum() <= MAX_ROWS])]


def main() -> None:
    """Write `other_tables.csv`."""
    scores = []
    for family in TABLES:
        for path in draw(family):
            gpu, _, framework, version, _ = path.parts[-5:]
            whole = ks.load(path)
            table = thin(whole)
            about = {"table": f"{family} {gpu} {framework} {version}", "family": family, "gpu": gpu}
            about |= {
                "framework": framework,
                "version": version,
                "table_rows": len(whole),
                "used": len(table),
            }
            for holdout in HOLDOUTS:
                for method in (OURS, PEER):
                    found = held_out(table, holdout, method, MAX_FOLDS)
                    scores.append(about | {"holdout": holdout, "method": method} | metrics(found))
                report(scores[-2:])
    card = pd.DataFrame(scores)
    write("other_tables", card)
    print(f"Our error is {geometric_mean(error_ratios(card)):.2f} times the peer's; the target is 0.40.")


if __name__ == "__main__":
    main()
