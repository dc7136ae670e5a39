"""Try ways of choosing shapes on a table that is already measured, hiding each latency until it is chosen."""

import warnings
from collections.abc import Iterable
from itertools import product

import numpy as np
import pandas as pd

from kernelscale.analysis.plan import check_count, plan
from kernelscale.errors import KernelscaleError, KernelscaleWarning, choices
from kernelscale.fitting import MIN_ROWS, fit
from kernelscale.kernels import Family
from kernelscale.measurements import prepare, work
from kernelscale.model.correction import Array
from kernelscale.tables import Source

STRATEGIES = ("planned", "rounds", "random", "thinned")
ROUNDS = 3


def replay(
    table: Source,
    shares: Iterable[float] = (0.05,),
    strategies: Iterable[str] = STRATEGIES,
    *,
    seeds: int = 1,
    family: str | None = None,
) -> pd.DataFrame:
    """Choose a share of a table's shapes, fit to them, and score the fit on all the others.

    "planned" is one call of `plan`, and "rounds" is three, each given what the earlier ones measured.
    "random" draws shapes at random. "thinned" takes every so-many-th size of each curve, from a random start.

    The result has a row for each share, strategy and seed. `mean`, `median` and `p90` are of the absolute
    error on the unchosen shapes that the fit can answer, which are `answered` of them. `time` is the chosen
    shapes' part of the table's summed latency. All five are percentages.

    >>> found = replay("mla_bmm", [0.1], ["planned", "random"])
    >>> found.rows.tolist(), bool(found["median"].max() < 10)
    ([85, 85], True)
    """
    check_count("seeds", seeds, least=1)
    strategies = [strategies] if isinstance(strategies, str) else list(strategies)
    for name in (name for name in strategies if name not in STRATEGIES):
        raise KernelscaleError(f"There is no strategy {name!r}. {choices(name, STRATEGIES)}")
    ready = prepare(table, family)
    rows, scores = ready.rows.assign(**ready.stack), []
    rows.attrs["family"] = ready.family.name
    for share, strategy, seed in product(shares, strategies, range(seeds)):
        if not (0 < share < 1 and MIN_ROWS <= (budget := round(share * len(rows))) < len(rows)):
            raise KernelscaleError(
                f"A share of {share!r} of {len(rows):,} shapes cannot be replayed. "
                f"Choose one that leaves at least {MIN_ROWS} shapes to fit and one to score."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelscaleWarning)  # `answered` tells of kernels left out
            chosen = _choose(rows, ready.family, strategy, budget, seed)
            about = {"share": share, "strategy": strategy, "seed": seed, "rows": len(chosen)}
            scores.append(about | _score(rows, ready.family, chosen))
    return pd.DataFrame(scores)


def _choose(rows: pd.DataFrame, family: Family, strategy: str, budget: int, seed: int) -> Array:
    shapes, generator = rows.drop(columns="latency"), np.random.default_rng(seed)
    if strategy == "random":
        return generator.permutation(len(rows))[:budget]
    if strategy == "thinned":
        swept = set(family.sizes[:1])
        curve = rows.groupby(
            [c for c in family.text_columns + family.number_columns if c not in swept]
        ).ngroup()
        # Shuffling the curves keeps the stride from meeting each of them at the same sizes.
        order = np.lexsort([work(shapes)["size"].to_numpy(), generator.permutation(curve.max() + 1)[curve]])
        return order[((np.arange(budget) + generator.random()) * len(rows) / budget).astype(np.intp)]
    chosen = np.empty(0, np.intp)
    for part in np.array_split(range(budget), ROUNDS if strategy == "rounds" else 1):
        more = plan(shapes, len(part), measured=rows.loc[chosen], family=family.name, seed=seed)
        chosen = np.append(chosen, more.index)
    return chosen


def _score(rows: pd.DataFrame, family: Family, chosen: Array) -> dict[str, float]:
    is_chosen, answerable = rows.index.isin(chosen), np.ones(len(rows), bool)
    for columns in filter(None, (family.labels, family.conditions)):
        group = rows.groupby(list(columns)).ngroup().to_numpy()
        answerable &= np.isin(group, group[is_chosen])
    rest = rows[answerable & ~is_chosen]
    model = fit(rows[is_chosen], family=family.name, calibrate=False)
    error = (
        100 * (model.predict(rest.drop(columns="latency"), warn=False).latency_ms / rest.latency - 1).abs()
    )
    return {
        "answered": 100 * len(rest) / (~is_chosen).sum(),
        "mean": error.mean(),
        "median": error.median(),
        "p90": error.quantile(0.9),
        "time": 100 * rows.latency[is_chosen].sum() / rows.latency.sum(),
    }
