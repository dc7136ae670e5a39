import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.holdouts import HOLDOUTS, holdouts, metrics
from kernelscale.kernels import recognise

TABLES = ["moe", "mla_decode", "mla_bmm", "prefill_attention", "mamba2"]


def constant(train, shapes):
    return pd.DataFrame({"latency_ms": train.latency.mean()}, index=shapes.index)


@pytest.mark.parametrize("name", TABLES)
def test_no_hidden_shape_has_a_twin_in_training(name):
    table = ks.load(name)
    # Twins differ in dtype or backend. Another operation or phase is other work, whatever its numbers.
    operation = [column for column in ("op_name", "phase") if column in table]
    shape = table.groupby([*operation, *recognise(table).dimensions]).ngroup()
    for folds in holdouts(table).values():
        for hidden in folds:
            assert 0 < hidden.sum() < len(table)
            assert not set(shape[hidden]) & set(shape[~hidden])


def test_each_hold_out_hides_what_it_says():
    table = ks.load("moe")
    folds, sizes = holdouts(table), np.unique(table.num_tokens)
    assert np.unique(table.num_tokens[folds["gaps"][0]]).tolist() == sizes[1:-1:3].tolist()
    assert 0.88 < folds["sparse"][0].mean() < 0.92
    assert (folds["beyond"][0] == (table.num_tokens > 8192)).all()
    model = table.groupby(["hidden_size", "inter_size", "topk", "num_experts"]).ngroup()
    assert [set(model[hidden]) for hidden in folds["unseen"]] == [{number} for number in range(7)]
    assert (np.sum(folds["unseen"], axis=0) == 1).all()


def test_folds_depend_on_the_seed_and_not_on_the_order_of_rows():
    table = ks.load("mla_decode")
    folds, backwards, reseeded = holdouts(table), holdouts(table[::-1]), holdouts(table, seed=1)
    for name in HOLDOUTS:
        np.testing.assert_array_equal(folds[name], np.fliplr(backwards[name]))
    for name in ("gaps", "sparse"):
        assert (folds[name][0] != reseeded[name][0]).any()


@pytest.mark.parametrize("holdout", HOLDOUTS)
def test_a_method_never_sees_a_hidden_row_or_its_latency(holdout):
    def spy(train, shapes):
        assert "latency" not in shapes
        assert shapes.merge(train).empty
        return constant(train, shapes)

    table = ks.load("mla_bmm").rename(index=lambda row: f"row {row}")
    found = ks.held_out(table, holdout, method=spy)
    pd.testing.assert_series_equal(found.true_ms, table.latency[found.index], check_names=False)


def test_hidden_latencies_reach_neither_the_estimates_nor_their_intervals():
    table = ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8'")
    (hidden,) = holdouts(table)["gaps"]
    spoilt = table.assign(latency=table.latency.where(~hidden, 1000))
    honest, other = (ks.held_out(one, "gaps").drop(columns=["true_ms", "error"]) for one in (table, spoilt))
    pd.testing.assert_frame_equal(honest, other)


def test_a_label_that_training_lacks_counts_as_unanswered():
    table = ks.load("mla_bmm").query("bmm_dtype == 'float16' or num_heads == 128")
    found = ks.held_out(table, "unseen", method=constant)
    assert found.latency_ms.isna().equals(table.bmm_dtype[found.index] == "fp8")


def test_max_folds_hides_whole_architectures():
    table = ks.load("mla_bmm")
    heads = table.num_heads[ks.held_out(table, "unseen", method=constant, max_folds=3).index]
    assert heads.nunique() == 3
    assert len(heads) == table.num_heads.isin(heads).sum()


def test_metrics_by_hand():
    found = pd.DataFrame({"true_ms": 1.0, "latency_ms": [1.1, 0.8, 1.6, np.nan]})
    found = found.assign(
        error=found.latency_ms - 1, low_ms=found.latency_ms * 0.7, high_ms=found.latency_ms * 1.3
    )
    expected = {
        "rows": 4,
        "answered": 75,
        "mean": 30,
        "median": 20,
        "p90": 52,
        "coverage": 200 / 3,
        "width": 60,
    }
    assert metrics(found) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("holdout", "options", "message"),
    [
        ("gap", {}, "Did you mean 'gaps'"),
        ("unseen", {}, "every row"),
        ("gaps", {"max_folds": 0}, "max_folds=0"),
    ],
)
def test_refusals(holdout, options, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        ks.held_out(ks.load("mla_bmm").query("num_heads == 16"), holdout, **options)


def test_kernels_that_the_options_leave_out_are_not_scored():
    answers = ks.held_out("mla_bmm", "beyond", bmm_dtype="fp8", calibrate=False)
    assert set(ks.load("mla_bmm").bmm_dtype[answers.index]) == {"fp8"}


def test_an_option_of_fit_beside_another_method_is_reported():
    with pytest.warns(ks.KernelscaleWarning, match="calibrate has no effect"):
        ks.score("mla_bmm", "gaps", method=constant, calibrate=False)
