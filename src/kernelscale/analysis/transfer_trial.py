"""A held-out test of `transfer`, on two GPUs for which both tables are known."""

import numpy as np
import pandas as pd

from kernelscale.analysis.compare_changes import fit_laws, number_curves
from kernelscale.analysis.compare_pairs import pair
from kernelscale.analysis.plan import plan
from kernelscale.analysis.transfer import datasheet_ratio, transfer
from kernelscale.devices import find_device
from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError
from kernelscale.fitting import fit
from kernelscale.holdouts import metrics
from kernelscale.measurements import prepare
from kernelscale.tables import Source, load

MAX_ROWS = 2000


def trial(source: Source, target: Source, budget: int = 50, seed: int = 0) -> pd.DataFrame:
    """Reveal `budget` planned shapes of `target`, and give each method's `metrics` on the hidden rest.

    The methods are `transfer`; a fit to the revealed shapes `alone`; the source times their median, `one
    ratio`; and, where both GPUs are known, the source scaled by `datasheet`. All get the same shapes: the
    16-bit ones that both tables have, cut by `seed` to whole curves of about `MAX_ROWS` rows in all.

    >>> old = load("mla_bmm")
    >>> scores = trial(old, old.assign(latency=old.latency * 2), budget=20).set_index("method")
    >>> scores["mean"][["one ratio", "datasheet"]].round().tolist(), int(scores.rows["transfer"])
    ([0.0, 50.0], 404)
    """
    old, new = (prepare(_sixteen_bit(load(table))) for table in (source, target))
    family = old.family
    if new.family is not family:
        raise KernelscaleError(f"The tables hold {family.name} and {new.family.name}. Use two of one family.")
    pairing = pair(old.rows, new.rows, family)
    rows = old.rows.iloc[pairing.old].assign(true_ms=new.rows.latency.to_numpy()[pairing.new])
    if len(rows) <= budget:
        raise KernelscaleError(
            f"The tables share {len(rows):,} 16-bit shapes, so budget={budget} leaves none to score. "
            "Lower it."
        )
    curve = number_curves(rows, family)
    order = np.random.default_rng(seed).permutation(curve.max() + 1)
    rows = rows[np.isin(curve, order[np.bincount(curve)[order].cumsum() <= MAX_ROWS])].reset_index(drop=True)
    true_ms = rows.pop("true_ms")
    shapes = rows.drop(columns="latency")
    chosen = plan(shapes, budget, family=family.name, seed=seed).index
    few, hidden = shapes.loc[chosen].assign(latency=true_ms, **new.stack), shapes.drop(index=chosen)
    carried = transfer(rows.assign(**old.stack), few, family=family.name)
    answers = {
        "transfer": shapes.merge(carried, how="left").rename(columns={"estimate_ms": "latency_ms"}),
        "alone": fit(few, family=family.name).predict(hidden, warn=False),
        "one ratio": (rows.latency * (few.latency / rows.latency).median()).to_frame("latency_ms"),
    }
    laws, device = fit_laws(rows, family, old.stack), find_device(new.stack.get("device", ""))
    if laws.device and device:
        answers["datasheet"] = (rows.latency * datasheet_ratio(laws, shapes, device)).to_frame("latency_ms")
    scores = []
    for method, found in answers.items():
        scored = found.loc[hidden.index].assign(true_ms=true_ms, error=found.latency_ms / true_ms - 1)
        scores.append({"method": method, **metrics(scored)})
    return pd.DataFrame(scores)


def _sixteen_bit(table: pd.DataFrame) -> pd.DataFrame:
    for column in table.filter(regex="_dtype$"):
        table = table[table[column].map(canonical) == "float16"]
    if table.empty:
        raise KernelscaleError("A table has no 16-bit rows, on which the trial runs. Use another pair.")
    return table
