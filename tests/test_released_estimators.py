"""Saved estimators keep their answers. fixtures/pin_estimators.py made the files.

If an answer moves, do not make its file again: leave the old formulas as they are, and add a revision.
"""

import gzip
import runpy
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import kernelscale as ks
from kernelscale.kernels import FAMILIES, Shape

MAKER = runpy.run_path(str(Path(__file__).parent / "fixtures/pin_estimators.py"))
FOLDER, PINS = MAKER["FOLDER"], MAKER["PINS"]
answers, coefficients = MAKER["answers"], MAKER["coefficients"]
WHOLE_FAMILIES = [name for name, pin in PINS.items() if name.startswith(pin.family)]
NUDGE = 1.01
# What a shape may leave out: a setting's default, or the table's only value.
USUAL = {
    "decode_attention": {"isl": 1, "window_size": 0, "beam_width": 1, "kernel_source": "torch_flow"},
    "prefill_attention": {"step": 0, "window_size": 0, "beam_width": 1},
    "mla_decode": {"step": 0},
    "mla_decode_kernel": {"isl": 1},
    "mla_decode_module": {"isl": 1},
    "mla_prefill_kernel": {"step": 0},
    "mla_prefill_module": {"step": 0},
    "mamba2": {"head_dim": 64, "d_conv": 4},
}


def assert_same(table, pinned):
    assert_frame_equal(table, pinned[list(table)], check_dtype=False, rtol=1e-7, atol=1e-12)


@pytest.fixture
def path(name, tmp_path):
    path = tmp_path / "released.json"
    path.write_bytes(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
    return path


@pytest.fixture
def pinned(name):
    return pd.read_csv(FOLDER / f"{name}.answers.csv")


@pytest.fixture
def shapes(pinned):
    return pinned.iloc[:, : pinned.columns.get_loc("latency_ms")]


def test_every_family_is_pinned():
    built_in = {name for name, family in FAMILIES.items() if family.is_built_in}
    assert {PINS[name].family for name in WHOLE_FAMILIES} == built_in


@pytest.mark.parametrize("name", PINS)
def test_a_saved_estimator_keeps_its_answers(name, path, shapes, pinned):
    estimator = ks.Estimator.load(path)
    assert_same(answers(estimator, shapes), pinned)
    assert_same(coefficients(estimator), pd.read_csv(FOLDER / f"{name}.coefficients.csv"))


@pytest.mark.parametrize("name", PINS)
def test_it_keeps_them_one_shape_at_a_time(path, shapes, pinned):
    estimator = ks.Estimator.load(path)
    estimates = pd.DataFrame(asdict(estimator.estimate(**shape)) for shape in shapes.to_dict("records"))
    released_fields = ["latency_ms", "low_ms", "high_ms", "measured_ms", "basis", "bound"]
    assert_same(estimates[released_fields].astype({"measured_ms": float}), pinned)


@pytest.mark.parametrize("name", PINS)
def test_it_keeps_them_when_it_is_saved_again(path, shapes, pinned, tmp_path):
    ks.Estimator.load(path).save(tmp_path / "again.json")
    assert_same(answers(ks.Estimator.load(tmp_path / "again.json"), shapes), pinned)


@pytest.mark.parametrize("name", USUAL)
def test_it_keeps_them_when_usual_values_are_left_out(name, path, shapes, pinned):
    usual = pd.Series(USUAL[name])
    is_usual = (shapes[usual.index] == usual).all(axis=1)
    assert is_usual.sum() > 20
    short_shapes = shapes[is_usual].drop(columns=usual.index)
    assert_same(answers(ks.Estimator.load(path), short_shapes), pinned[is_usual])


@pytest.mark.parametrize("sixteen_bits", ["float16", "bfloat16", "fp16", "bf16", "half"])
@pytest.mark.parametrize("name", ["gemm"])
def test_it_keeps_them_when_a_dtype_is_spelt_otherwise(path, shapes, pinned, sixteen_bits):
    dtypes = shapes.gemm_dtype.replace("bfloat16", sixteen_bits).str.upper()
    assert_same(answers(ks.Estimator.load(path), shapes.assign(gemm_dtype=dtypes)), pinned)


@pytest.mark.parametrize("name", ["prefill_attention"])
def test_it_keeps_them_among_more_curves_than_are_answered_at_once(path, shapes):
    estimator = ks.Estimator.load(path)
    many = shapes.loc[[0] * 50_000].reset_index(drop=True).assign(batch_size=range(1, 50_001))
    in_parts = pd.concat(estimator.details(many[start : start + 5000]) for start in range(0, len(many), 5000))
    assert_same(estimator.details(many)[["latency_ms"]], in_parts)


@pytest.mark.parametrize("name", WHOLE_FAMILIES)
def test_the_shapes_reach_every_basis(pinned):
    assert set(pinned.basis) == {"measured", "interpolated", "extrapolated", "transferred"}


def nudged_formulas(family, shape, terms):
    """The family's formulas, each time with one count, one coordinate or the load made 1% larger."""
    counts, coordinates, load = family.counts, family.coordinates, family.load

    def nudge_count(term):
        return lambda s: {name: n * NUDGE if name == term else n for name, n in counts(s).items()}

    def nudge_coordinate(axis):
        return lambda s: tuple(x * NUDGE if i == axis else x for i, x in enumerate(coordinates(s)))

    for term in terms:
        yield f"count {term}", "counts", nudge_count(term)
    for axis in range(len(coordinates(shape))):
        yield f"coordinate {axis}", "coordinates", nudge_coordinate(axis)
    yield "load", "load", lambda s: load(s) * NUDGE
    if padded_size := family.padded_size:
        yield "padded size", "padded_size", lambda s: padded_size(s) * NUDGE


def pinned_terms(name):
    return set(pd.read_csv(FOLDER / f"{name}.coefficients.csv").term)


def test_every_term_is_pinned():
    for family in {PINS[name].family for name in WHOLE_FAMILIES}:
        pinned = set().union(*(pinned_terms(name) for name in WHOLE_FAMILIES if PINS[name].family == family))
        assert pinned >= {term.name for term in FAMILIES[family].terms}


@pytest.mark.parametrize("name", WHOLE_FAMILIES)
def test_a_change_to_any_formula_moves_the_answers(name, path, shapes, pinned, monkeypatch):
    family = ks.Estimator.load(path).family
    shape = Shape(**shapes.to_dict("records")[0])
    unnoticed = []
    for change, attribute, formula in list(nudged_formulas(family, shape, pinned_terms(name))):
        with monkeypatch.context() as patch:
            patch.setitem(vars(family), attribute, formula)  # a family is frozen
            estimates = ks.Estimator.load(path).predict(shapes, warn=False)
        with suppress(AssertionError):
            assert_same(estimates[["latency_ms", "high_ms"]], pinned)
            unnoticed.append(change)
    assert not unnoticed
