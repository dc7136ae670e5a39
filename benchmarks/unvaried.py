"""Intervals along a column that never varied: `python -m benchmarks.unvaried`.

Each trial fits one kernel at one value of a column, and scores the other values. The tables in `guided.txt`
teach the prior. Others score it, and so do the bundled ones, which guided its form. With `--learn` it prints
the prior, for `UNVARIED_ERRORS` in `_fit/intervals_fit.py`.
"""

import random
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from joblib import Parallel, delayed
from statsmodels.regression.quantile_regression import QuantReg

import kernelscale as ks
from benchmarks.scoring import write
from benchmarks.sweep import GUIDED
from kernelscale.estimator.fitting import fit_measurements
from kernelscale.experiments.unvaried import hide_column
from kernelscale.holdouts import metrics
from kernelscale.measurements import read_measurements
from kernelscale.tables import BUNDLED

LEVEL = 0.9
SEEDS = range(2)
TABLES_TO_LEARN_FROM = 3  # of each family
TABLES_TO_TEST = 2
RISKS = ["model", "batch", "size"]


def draw(names: list[str], each: int) -> list[str]:
    """Some tables of each family, by a fixed seed."""
    families = pd.Series(names).groupby([name.rpartition("/")[2] for name in names])
    return [name for _, own in families for name in random.Random(0).sample(list(own), min(each, len(own)))]


def with_and_without_prior(train: pd.DataFrame, shapes: pd.DataFrame) -> pd.DataFrame:
    """Our answers, their interval with no prior, and the half-width that each risk has at a prior of 1."""
    estimator = fit_measurements(read_measurements(train))

    def predict(**changes: object) -> pd.DataFrame:
        intervals = replace(estimator.intervals, **changes)
        return replace(estimator, intervals=intervals).predict(shapes, level=LEVEL, warn=False)

    plain = predict(unvaried=np.zeros(len(RISKS)))
    answers = predict().assign(plain_low_ms=plain.low_ms, plain_high_ms=plain.high_ms)
    for risk, prior in zip(RISKS, np.eye(len(RISKS)), strict=True):
        alone = predict(unvaried=prior, quantiles=0 * estimator.intervals.quantiles)
        # One side may be longer, to reach a rival.
        answers[risk] = np.log(np.minimum(alone.high_ms / alone.latency_ms, alone.latency_ms / alone.low_ms))
    return answers


def trials(name: str) -> pd.DataFrame:
    """The hidden rows of every column and seed of one table."""
    table = read_measurements(name)
    parts = []
    for column in table.family.number_columns:
        for seed in SEEDS:
            answers = hide_column(table, column, seed=seed + 100 * len(parts), method=with_and_without_prior)
            if len(answers):
                parts.append(answers.assign(table=name, family=table.family.name, column=column, seed=seed))
    print(f"{name}: {len(parts)} trials", flush=True)
    return pd.concat(parts) if parts else pd.DataFrame()


def learn_prior(rows: pd.DataFrame) -> np.ndarray:
    """The quantile regression of the absolute log error on the risks. Each trial weighs the same."""
    rows = rows.dropna(subset="error")
    weights = 1 / rows.groupby(["table", "column", "seed"]).error.transform("size")
    errors = np.log1p(rows.error).abs()
    return QuantReg(errors * weights, rows[RISKS].mul(weights, axis=0)).fit(LEVEL).params.to_numpy()


def main(learn: Annotated[bool, typer.Option(help="Print the prior, and write nothing.")] = False) -> None:
    """Write `unvaried.csv`: a row for each trial."""
    if learn:
        names = draw(GUIDED, TABLES_TO_LEARN_FROM)
    else:
        new = [name for name in ks.catalogue().name if name not in GUIDED]
        collectives = [name for name in new if name.endswith(("/nccl", "/custom_allreduce"))]
        # A collective has one column to hide and few rows, so all its tables are scored.
        names = list(dict.fromkeys([*BUNDLED, *draw(new, TABLES_TO_TEST), *collectives]))
    rows = pd.concat(Parallel(n_jobs=2)(map(delayed(trials), names)), ignore_index=True)
    if learn:
        print(dict(zip(RISKS, learn_prior(rows).round(3).tolist(), strict=True)))
        return
    scores = []
    for (table, family, column, seed), trial in rows.groupby(
        ["table", "family", "column", "seed"], sort=False
    ):
        plain = metrics(trial.assign(low_ms=trial.plain_low_ms, high_ms=trial.plain_high_ms))
        about = {"table": table, "family": family, "column": column, "seed": seed}
        scores.append(about | metrics(trial) | {f"plain_{key}": plain[key] for key in ("coverage", "width")})
    card = pd.DataFrame(scores).round(2)
    write("unvaried", card)
    print(card.groupby("family")[["plain_coverage", "coverage"]].mean().round().to_string())
    print(
        f"Coverage is {card.coverage.mean():.0f}%, and {card.plain_coverage.mean():.0f}% without the prior."
    )


if __name__ == "__main__":
    typer.run(main)
