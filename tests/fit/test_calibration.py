"""Held-out error, coverage and width. A wide enough interval covers anything, so both are pinned."""

import pandas as pd
import pytest

import kernelscale as ks

# In percent: the most that the mean error and the median width may be.
LIMITS = {
    "mla_decode": {"gaps": (2.0, 8), "sparse": (4.3, 24), "beyond": (3.2, 17), "unseen": (5.0, 26)},
    "mla_bmm": {"gaps": (5.3, 29), "sparse": (7.0, 40), "beyond": (4.5, 43), "unseen": (5.3, 33)},
    "mamba2": {"gaps": (2.8, 18), "sparse": (6.0, 35), "beyond": (3.5, 30), "unseen": (13.0, 100)},
}


@pytest.fixture(scope="module")
def card():
    return pd.concat({name: ks.score(name) for name in LIMITS})


def test_ninety_percent_intervals_cover_about_that(card):
    assert card.coverage.min() >= 65
    assert card.coverage.groupby("holdout").mean().between(80, 98).all()


@pytest.mark.parametrize(
    ("name", "holdout"), [(name, holdout) for name in LIMITS for holdout in LIMITS[name]]
)
def test_errors_stay_small_and_intervals_narrow(card, name, holdout):
    cell, (error, width) = card.loc[name, holdout], LIMITS[name][holdout]
    assert cell["answered"] == 100
    assert round(cell["mean"], 1) <= error
    assert cell["width"] <= width


def test_other_levels_cover_their_share():
    table = ks.load("mla_bmm")
    hidden = table.sample(frac=0.3, random_state=0)
    model = ks.fit(table.drop(hidden.index))
    for level, least, most in ((0.5, 0.4, 0.65), (0.99, 0.96, 1)):
        found = model.predict(hidden, level=level, warn=False)
        assert least <= hidden.latency.between(found.low_ms, found.high_ms).mean() <= most
