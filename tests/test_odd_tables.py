"""Odd but valid tables get a law or a KernelscaleError, and never another exception."""

import warnings
from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks

SIZE_NAMES = ["tokens", "chunk_ms", "duration_s", "s", "n", "us_east", "GB", "steps_per_s", "size", "rank"]
LABEL_NAMES = ["impl", "ms_backend", "dtype", "op_name", "kernel"]
TIME_NAMES = ["latency_ms", "latency", "Latency (µs)"]
AXES = [
    [0, 32, 512, 2048], [0, 1, 2], [0, 7], [5], [0], [1, 2, 4, 8, 16, 32, 64, 128], [1, 10**6, 10**9],
    [1000, 1001, 1002, 1003], [0, 0, 0, 64], [3, 96],
]  # fmt: skip
SEEDS = range(24)


def odd_table(seed):
    """Up to 60 rows with zeros, constant columns, labels of one row and names that look like units."""
    generator = np.random.default_rng(seed)
    names = generator.choice(SIZE_NAMES, generator.integers(1, 5), replace=False).tolist()
    axes = [AXES[generator.integers(len(AXES))] for _ in names]
    sizes = pd.DataFrame(product(*axes), columns=names).sample(
        generator.integers(8, 61), replace=True, random_state=generator
    )
    sizes = sizes.reset_index(drop=True)
    if len(names) > 1 and generator.random() < 0.3:  # as in a profile of prefills and decodes
        sizes.loc[sizes[names[0]] > 0, names[1]] = 0
    work = (sizes.astype(float) ** generator.integers(0, 3, len(names))).prod(axis=1)
    noise = np.exp(generator.choice([0, 0.02, 0.5]) * generator.normal(size=len(sizes)))
    latency = (0.01 + generator.choice([0, 1]) * work / max(work.max(), 1)) * noise
    table = sizes.assign(**{generator.choice(TIME_NAMES): latency})
    if generator.random() < 0.6:
        rare = [f"rare {row}" for row in range(generator.integers(0, 4))]
        table[generator.choice(LABEL_NAMES)] = [*rare, *["usual"] * (len(table) - len(rare))]
    return table


@pytest.fixture(autouse=True)
def own_warnings_are_fine():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ks.KernelscaleWarning)
        yield


def check_answers(source):
    """Whether the table was fitted. If so, every answer is a finite time inside its interval."""
    try:
        table = ks.load(source, family="generic")
        model = ks.fit(table)
    except ks.KernelscaleError:
        return False
    shapes = table.filter(model.family.columns)
    zeros = shapes.assign(**dict.fromkeys(model.family.may_be_zero, 0))
    larger = shapes.assign(**{size: 8 * shapes[size] + 1 for size in model.family.sizes})
    answers = model.predict(pd.concat([shapes, zeros, larger], ignore_index=True))
    assert np.isfinite(answers[["low_ms", "latency_ms", "high_ms"]]).all(axis=None)
    assert ((answers.low_ms > 0) & answers.latency_ms.between(answers.low_ms, answers.high_ms)).all()
    assert "Scaling law" in str(model.summary())
    return True


def test_an_odd_table_gets_a_law_or_a_refusal(tmp_path):
    fitted = []
    for seed in SEEDS:
        odd_table(seed).to_csv(path := tmp_path / f"{seed}.csv", sep=",;\t"[seed % 3], index=False)
        fitted.append(check_answers(path))
    assert sum(fitted) > len(SEEDS) / 3


@pytest.mark.parametrize("seed", SEEDS)
def test_an_odd_table_can_be_audited_and_planned(seed):
    table = odd_table(seed)
    with suppress(ks.KernelscaleError):
        assert ks.audit(table, family="generic").check.notna().all()
    with suppress(ks.KernelscaleError):
        assert ks.plan(table, 5, family="generic").index.isin(table.index).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_an_odd_table_of_no_known_family_is_refused_with_advice(seed):
    table = odd_table(seed).rename(columns=dict.fromkeys(TIME_NAMES, "cost")).filter(regex="^[^_]*$")
    with pytest.raises(ks.KernelscaleError, match="no latency column"):
        ks.load(table)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_odd_profile_of_vidur_is_read_or_refused(seed):
    table = odd_table(seed).rename(columns=dict.fromkeys(TIME_NAMES, "time_stats.all_reduce.median"))
    sizes = [name for name in table if name in SIZE_NAMES]
    table = table.rename(
        columns=dict(zip(sizes, ["size", "num_workers", "devices_per_node", "n"], strict=False))
    )
    with suppress(ks.KernelscaleError):
        assert len(ks.load(table)) == len(table)


def test_a_size_that_is_zero_in_few_rows_never_divides():
    shapes = pd.DataFrame(product([0, 32, 512, 2048], [0, 32, 64, 512, 2048]), columns=["chunk", "cached"])[
        1:
    ]
    noise = np.exp(0.1 * np.random.default_rng(0).normal(size=len(shapes)))
    table = shapes.assign(latency_ms=(0.01 + 1e-8 * shapes.chunk * (shapes.chunk + shapes.cached)) * noise)
    model = ks.fit(table, family="generic")
    assert model.estimate(chunk=2048, cached=1024).latency_ms == pytest.approx(0.073, rel=0.2)
    # The first kernel never saw a 0, and its time falls with the size.
    halves = pd.DataFrame({"impl": "a", "chunk": 512, "cached": 2 ** np.arange(10)})
    both = pd.concat([halves.assign(latency_ms=0.01 + 1 / halves.cached), table.assign(impl="b")])
    assert np.isfinite(ks.fit(both, family="generic").estimate(impl="a", chunk=512, cached=0).high_ms)
