"""Held-out error, coverage and width. A wide enough interval covers anything, so both are pinned."""

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.experiments.scorecard import OURS, PEER, error_ratios, geometric_mean, published

# In percent: the most that the mean error and the median width may be.
LIMITS = {
    "moe": {"gaps": (3.7, 18), "sparse": (7.0, 29), "beyond": (6.0, 33), "unseen": (11.0, 50)},
    "prefill_attention": {"gaps": (3.0, 15), "sparse": (2.0, 22), "beyond": (8.0, 44), "unseen": (2.0, 10)},
    "mla_decode": {"gaps": (2.0, 8), "sparse": (4.3, 24), "beyond": (3.2, 17), "unseen": (5.0, 26)},
    "mla_bmm": {"gaps": (5.3, 29), "sparse": (7.0, 40), "beyond": (4.5, 43), "unseen": (5.3, 33)},
    "mamba2": {"gaps": (2.8, 18), "sparse": (6.0, 35), "beyond": (3.5, 30), "unseen": (13.0, 100)},
}


def predict_from_cache(train, shapes):
    """The package's own method, whose fits the next run of the tests can use again."""
    model = ks.cached_fit(train)
    return model.predict(shapes.filter(model.family.columns), warn=False)


@pytest.fixture(scope="module")
def card():
    return pd.concat({name: ks.score(name, method=predict_from_cache) for name in LIMITS})


def test_ninety_percent_intervals_cover_about_that(card):
    assert card.coverage.min() >= 78
    assert card.coverage.groupby("holdout").mean().between(80, 98).all()


@pytest.mark.parametrize(
    ("name", "holdout"), [(name, holdout) for name in LIMITS for holdout in LIMITS[name]]
)
def test_errors_stay_small_and_intervals_narrow(card, name, holdout):
    cell, (error, width) = card.loc[name, holdout], LIMITS[name][holdout]
    assert cell["answered"] == 100
    assert round(cell["mean"], 1) <= error
    assert cell["width"] <= width


def test_todays_code_beats_the_peers_recorded_errors(card):
    ours = card.rename_axis(["table", "holdout"]).reset_index().assign(method=OURS)
    ratios = error_ratios(pd.concat([ours, published("scorecard").query(f"method == '{PEER}'")]))
    assert len(ratios) == 18
    assert ratios.max() < 1
    assert geometric_mean(ratios) < 0.3


def test_the_published_scorecard_is_what_the_code_gives(card):
    """If this fails after a change to the fit, run `make bench`."""
    recorded = published("scorecard").query(f"method == '{OURS}'").set_index(["table", "holdout"])
    columns = ["mean", "coverage", "width"]
    np.testing.assert_allclose(card[columns], recorded.loc[card.index, columns], rtol=0.05)


def test_other_levels_cover_their_share():
    table = ks.load("mla_bmm")
    hidden = table.sample(frac=0.3, random_state=0)
    model = ks.fit(table.drop(hidden.index))
    for level, least, most in ((0.5, 0.4, 0.65), (0.99, 0.96, 1)):
        found = model.predict(hidden, level=level, warn=False)
        assert least <= hidden.latency.between(found.low_ms, found.high_ms).mean() <= most
