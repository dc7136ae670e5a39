"""What must hold for every family, on seeded random shapes in and far outside the measurements."""

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import Shape, recognise
from kernelscale.measurements import shape_columns

TABLES = ["moe", "mla_decode", "mla_bmm", "prefill_attention", "mamba2"]
SMALL_TABLES = ["mla_decode", "mla_bmm", "mamba2"]
# For each family, a column that can be scaled to make an architecture that the table lacks.
WIDTH = {"moe": "hidden_size", "mamba2": "head_dim"}


def draw(name, rows, *, new_models=0.3):
    """Rows of a table, some with another architecture."""
    table, generator = ks.load(name), np.random.default_rng(0)
    shapes = shape_columns(table.sample(rows, replace=True, random_state=generator), recognise(table))
    factor = np.where(generator.random(rows) < new_models, generator.choice([3, 5, 20], rows), 1)
    shapes[WIDTH.get(name, "num_heads")] *= factor
    return shapes.reset_index(drop=True)


def at_sizes(name, shapes, sizes):
    """The same shapes at other places along their curves."""
    family, shapes = ks.cached_fit(name).family, shapes.copy()
    swept = np.array([family.swept_columns(Shape(**row))[0] for row in shapes.to_dict("records")])
    for column in set(swept):
        shapes[column] = np.where(swept == column, sizes, shapes[column])
    return shapes


def anywhere(name, rows):
    sizes = 2 ** np.random.default_rng(1).uniform(0, 24, rows)
    return at_sizes(name, draw(name, rows), sizes.astype(int))


def latency_ms(name, shapes):
    return ks.cached_fit(name).predict(shapes, warn=False).latency_ms.to_numpy()


@pytest.mark.parametrize("name", TABLES)
def test_estimates_are_positive_finite_and_inside_their_intervals(name):
    shapes = pd.concat([anywhere(name, 2000), at_sizes(name, draw(name, 100), 2**40)])
    found = ks.cached_fit(name).predict(shapes, warn=False)
    assert np.isfinite(found[["low_ms", "latency_ms", "high_ms"]]).all(axis=None)
    assert ((found.low_ms > 0) & (found.low_ms < found.latency_ms) & (found.latency_ms < found.high_ms)).all()


@pytest.mark.parametrize("name", TABLES)
def test_above_a_thousand_tokens_one_more_never_moves_the_estimate_by_five_percent(name):
    generator = np.random.default_rng(2)
    # Grid points, tile edges and the ends of the data all lie on multiples of 128.
    edges = 128 * (2 ** generator.uniform(3, 10, 1500)).astype(int) - generator.integers(2, size=1500)
    powers = 2 ** generator.integers(10, 21, 1000) - generator.integers(2, size=1000)
    sizes = np.concatenate([edges, powers, generator.integers(1000, 10_000, 500)])
    shapes = draw(name, len(sizes))
    before, after = at_sizes(name, shapes, sizes), at_sizes(name, shapes, sizes + 1)
    assert before[np.abs(latency_ms(name, after) / latency_ms(name, before) - 1) >= 0.05].empty


def test_leaving_a_measured_architecture_causes_no_jump():
    shapes = draw("moe", 500, new_models=0)
    beside = shapes.assign(hidden_size=shapes.hidden_size + 1)
    np.testing.assert_allclose(latency_ms("moe", beside), latency_ms("moe", shapes), rtol=0.01)


@pytest.mark.parametrize("name", TABLES)
def test_beyond_the_data_latency_grows_with_the_work(name):
    sizes = np.unique((2 ** np.arange(0, 30.1, 0.5)).astype(int))
    curves = draw(name, 80)
    shapes = at_sizes(name, curves.loc[curves.index.repeat(len(sizes))], np.tile(sizes, len(curves)))
    found = ks.cached_fit(name).details(shapes)
    grid, beyond = (found[c].to_numpy().reshape(len(curves), -1) for c in ("latency_ms", "beyond"))
    is_past_the_end = np.diff(beyond) > 0
    assert is_past_the_end.any(axis=1).all()
    assert curves[(is_past_the_end & (np.diff(grid) <= 0)).any(axis=1)].empty
    assert (grid[:, -1] / grid[:, -3] > 1.9).all()  # in the end, at least in proportion


@pytest.mark.parametrize("name", TABLES)
def test_intervals_widen_with_the_distance_beyond_the_data(name):
    shapes, model = draw(name, 100, new_models=0), ks.cached_fit(name)
    edge, near, far = (
        model.predict(asked, warn=False).eval("high_ms / low_ms")
        for asked in (at_sizes(name, shapes, size) for size in (8192, 2**21, 2**28))
    )
    assert (far > near).all()
    assert near.median() > edge.median()


@pytest.mark.parametrize("name", TABLES)
def test_estimate_and_predict_agree(name):
    model, shapes = ks.cached_fit(name), pd.concat([anywhere(name, 60), draw(name, 20)], ignore_index=True)
    singly = pd.DataFrame([vars(model.estimate(**shape)) for shape in shapes.to_dict("records")])
    pd.testing.assert_frame_equal(singly, model.predict(shapes, warn=False), check_dtype=False, rtol=1e-6)


@pytest.mark.parametrize("name", TABLES)
def test_saving_and_loading_changes_nothing(name, tmp_path):
    model, shapes = ks.cached_fit(name), anywhere(name, 300)
    model.save(tmp_path / "model.json")
    loaded = ks.Estimator.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(
        loaded.predict(shapes, warn=False), model.predict(shapes, warn=False), rtol=1e-9
    )
    assert repr(loaded.summary()) == repr(model.summary())


@pytest.mark.parametrize("name", SMALL_TABLES)
def test_the_order_of_rows_does_not_matter(name):
    shapes, shuffled = anywhere(name, 300), ks.fit(ks.load(name).sample(frac=1, random_state=0))
    found = shuffled.predict(shapes[::-1], warn=False)[::-1]
    pd.testing.assert_frame_equal(found, ks.cached_fit(name).predict(shapes, warn=False), rtol=1e-6)
    assert shuffled.checksum == ks.cached_fit(name).checksum


@pytest.mark.parametrize("factor", [3, 30, 1 / 3])
@pytest.mark.parametrize("name", SMALL_TABLES)
def test_one_outlier_does_not_bend_its_neighbours(name, factor):
    table = ks.load(name)
    size = ks.work(table)["size"]
    row = table[size == 256].sample(1, random_state=0).index[0]
    spoilt = table.assign(latency=table.latency.where(table.index != row, table.latency * factor))
    others = table.drop(index=row)
    # What the true row told is lost either way, so an estimate is bent if it is far from both honest fits.
    with_it, without = (ks.fit(rows, calibrate=False).predict(others).latency_ms for rows in (spoilt, others))
    moved = np.minimum(abs(with_it / without - 1), abs(with_it / latency_ms(name, others) - 1))
    assert others[moved > 0.05].empty


@pytest.mark.parametrize("name", SMALL_TABLES)
def test_an_unknown_and_much_slower_device_still_fits(name):
    table = ks.load(name).assign(device="Acme X1", latency=lambda rows: 20 * rows.latency)
    model = ks.fit(table, calibrate=False)
    found, summary = model.details(table), model.summary()
    assert model.device is None
    assert summary.coefficients.peak.isna().all()
    assert (found.law_ms / table.latency - 1).abs().median() <= 0.08
    assert (found.latency_ms / table.latency - 1).abs().median() <= 0.03
