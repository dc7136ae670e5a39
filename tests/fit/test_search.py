import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from statsmodels.regression.linear_model import WLS

import kernelscale as ks
from kernelscale._fit import kernel_fit
from kernelscale._fit.law import count_of
from kernelscale._fit.search import search_law

AXES = {
    "m": 2.0 ** np.arange(15),
    "n": 2.0 ** np.arange(7, 14),
    "k": [256.0, 1024, 3072, 8192],
    "tp": [1.0, 2, 4, 8],
}
GRID = pd.MultiIndex.from_product(AXES.values(), names=AXES).to_frame(index=False)
LAWS = [
    [{"m": 1}],
    [{"m": 1, "n": 1}],
    [{"m": 1, "n": 1, "tp": -1}],
    [{"n": 1, "k": 1}, {"m": 1, "n": 1, "k": 1}],
    [{"m": 1, "n": 1}, {"m": 2, "k": 1}],
    [{"n": 1, "k": 1, "tp": -1}, {"m": 1, "k": 1}, {"m": 1, "n": 1, "k": 1, "tp": -1}],
]


def planted(products, seed, sizes=None):
    """Each product costs about as much as the launch at its median, so that each rules somewhere."""
    generator = np.random.default_rng(seed)
    sizes = sizes or {name: GRID[name].to_numpy() for name in GRID}
    counts = [count_of(powers, sizes) for powers in products]
    coefficients_ms = [0.004 * generator.uniform(0.5, 2) / np.median(count) for count in counts]
    exact_ms = 0.004 + np.dot(coefficients_ms, counts)
    return sizes, exact_ms * np.exp(generator.normal(0, 0.02, len(exact_ms))), coefficients_ms


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from(LAWS), st.integers(0, 1000))
def test_a_planted_law_is_recovered_with_no_term_to_spare(products, seed):
    sizes, latency_ms, coefficients_ms = planted(products, seed)
    law = search_law(sizes, latency_ms)
    assert len(law.powers) == 1 + len(products)
    found_ms = [law.coefficients_ms[law.powers.index(powers)] for powers in [{}, *products]]
    assert found_ms == pytest.approx([0.004, *coefficients_ms], rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_recovered_from_irregular_shapes_among_eight_sizes(seed):
    values = np.exp(np.random.default_rng(seed).uniform(0, 6, (8, 300))).round()
    products = [{"b": 1, "g": 1}, {"a": 1, "c": 1, "d": 1}]
    sizes, latency_ms, _ = planted(products, seed, dict(zip("abcdefgh", values, strict=True)))
    assert search_law(sizes, latency_ms).powers == ({}, *products)


def test_a_constant_time_gets_a_launch_alone():
    noise = np.exp(np.random.default_rng(0).normal(0, 0.02, len(GRID)))
    assert search_law({name: GRID[name].to_numpy() for name in GRID}, 0.004 * noise).powers == ({},)


def test_the_knee_of_a_roofline_is_not_taken_for_a_square():
    tokens = np.geomspace(1, 512, 40).round()
    noise = np.exp(np.random.default_rng(0).normal(0, 0.03, 40))
    assert search_law({"m": tokens}, np.hypot(0.004, 2e-5 * tokens) * noise).powers == ({}, {"m": 1})


def test_a_size_that_may_be_zero_never_divides():
    cached = np.arange(0.0, 40)
    law = search_law({"cached": cached}, 0.004 + 0.1 / (1 + cached))
    assert np.isfinite(law.latency_ms({"cached": 0.0}))


@pytest.fixture(scope="module")
def table():
    rows = GRID.query("k == 1024 and tp == 1")[["m", "n"]]
    _, latency_ms, _ = planted([{"m": 1, "n": 1}], 0, {name: rows[name].to_numpy() for name in rows})
    return ks.load(rows.assign(latency=latency_ms), family="generic")


def test_statsmodels_gives_the_standard_errors(table, monkeypatch):
    fits = []
    fit = WLS.fit
    monkeypatch.setattr(WLS, "fit", lambda *args, **options: fits.append(fit(*args, **options)) or fits[-1])
    terms = ks.fit(table, calibrate=False).summary().coefficients
    assert sorted(terms.standard_error / terms.value) == pytest.approx(sorted(fits[0].bse))


def test_every_hold_out_searches_again_without_its_hidden_rows(table, monkeypatch):
    seen = []
    monkeypatch.setattr(
        kernel_fit, "search_law", lambda s, ms, zero: seen.append(set(ms)) or search_law(s, ms, zero)
    )
    hidden_ms = set(ks.held_out(table, "beyond").true_ms)
    whole, *calibrating = seen
    assert whole == set(table.latency) - hidden_ms
    assert len(calibrating) > 10
    assert all(rows < whole for rows in calibrating)
