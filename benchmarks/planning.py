"""Planned, random and thinned sweeps, replayed on measured tables: `python -m benchmarks.planning`.

The planner was designed on the bundled moe, prefill_attention and mla_decode, and on tables of `guided.txt`.

Those in `OTHERS` are from other stacks, and were named before that work. They scored two earlier designs, and
chose no setting. `further_tables` adds one of each other large family by a rule. Do not tune anything on
either. Large ones are cut to whole curves.
"""

import pandas as pd

import kernelscale as ks
from benchmarks.other_tables import thin
from benchmarks.scoring import write
from benchmarks.sweep import GUIDED
from kernelscale.analysis.plan_replay import replay

BUNDLED = ("moe", "prefill_attention")
OTHERS = (
    "a100_sxm/vllm/0.14.0/moe",
    "b300_sxm/sglang/0.5.14/moe",
    "h100_sxm/trtllm/1.3.0rc10/moe",
    "b200_sxm/vllm/0.22.0/prefill_attention",
    "b60/vllm/0.20.0/prefill_attention",
    "rtx_pro_6000_server/sglang/0.5.14/prefill_attention",
    "gb200/trtllm/1.3.0rc20/decode_attention",
    "h100_sxm/sglang/0.5.14/decode_attention",
    "l40s/vllm/0.24.0/decode_attention",
    "a100_sxm/sglang/0.5.10/gemm",
    "gb200/vllm/0.24.0/gemm",
    "l40s/trtllm/1.3.0rc20/gemm",
)
SHARE, MORE_SHARES = 0.05, (0.01, 0.02, 0.1, 0.2)
SEEDS, MORE_SEEDS = 10, 3
FEWEST_ROWS = 2000


def further_tables() -> list[str]:
    """For each family that `OTHERS` lacks, its first table that guided nothing and has enough rows."""
    tables = ks.catalogue().query("rows >= @FEWEST_ROWS")
    is_named = tables.family.isin([name.rpartition("/")[2] for name in OTHERS])
    return tables[~is_named & ~tables.name.isin(GUIDED)].drop_duplicates("family").name.tolist()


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
    """Write `planning.csv` and `planning_more.csv`."""
    names = [*BUNDLED, *OTHERS, *further_tables()]
    runs = pd.concat(map(replay_table, names)).set_index(["table", "role"]).round(3).reset_index()
    # The first file has the families of the bundled tables, and the second has the others.
    is_known = runs.table.str.rpartition("/")[2].isin(BUNDLED)
    write("planning", runs[is_known])
    write("planning_more", runs[~is_known])


if __name__ == "__main__":
    main()
