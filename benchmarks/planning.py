"""Planned, random and thinned sweeps, replayed on measured tables: `python -m benchmarks.planning`.

The planner was designed on the two bundled tables, on b200_sxm/sglang/0.5.14/moe and on
h100_sxm/trtllm/1.3.0rc20/prefill_attention. Those in `OTHERS` played no part; they are cut to whole curves.
"""

import pandas as pd
from joblib import Parallel, delayed

import kernelscale as ks
from benchmarks.other_tables import thin
from benchmarks.scoring import write
from kernelscale.experiments.plan_replay import replay

BUNDLED = ("moe", "prefill_attention")
OTHERS = (
    "gb200/vllm/0.24.0/moe",
    "l40s/sglang/0.5.14/moe",
    "a100_sxm/sglang/0.5.10/prefill_attention",
    "gb300/trtllm/1.3.0rc20/prefill_attention",
)
SHARE, MORE_SHARES = 0.05, (0.01, 0.02, 0.1, 0.2)
SEEDS, MORE_SEEDS = 3, 2


def replay_table(name: str) -> pd.DataFrame:
    """Every strategy at `SHARE`, and chance at twice that. The bundled tables get more shares."""
    table = ks.load(name) if name in BUNDLED else thin(ks.load(name))
    parts = [replay(table, [SHARE], seeds=SEEDS)]
    if name in BUNDLED:
        parts.append(replay(table, MORE_SHARES, ["planned", "random", "thinned"], seeds=MORE_SEEDS))
    else:
        parts.append(replay(table, [2 * SHARE], ["random"], seeds=MORE_SEEDS))
    role = "bundled" if name in BUNDLED else "new"
    errors = parts[0].groupby("strategy", sort=False)["mean"].mean()
    print(f"{name}: " + ", ".join(f"{key} {error:.2f}%" for key, error in errors.items()), flush=True)
    return pd.concat(parts).assign(table=name, role=role)


def main() -> None:
    """Write `planning.csv`."""
    found = pd.concat(Parallel(n_jobs=2)(map(delayed(replay_table), BUNDLED + OTHERS)))
    write("planning", found.set_index(["table", "role"]).round(3).reset_index())


if __name__ == "__main__":
    main()
