"""Intervals where no fold of the table can vouch for them."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale._fit import gp_fit
from kernelscale.experiments.unvaried import hide_column
from kernelscale.holdouts import metrics
from kernelscale.measurements import prepare

QWEN = {
    "moe_dtype": "fp8", "distribution": "power_law_1.01", "hidden_size": 4096, "inter_size": 1536, "topk": 8,
    "num_experts": 128, "num_tokens": 256,
}  # fmt: skip


def coverage(table, kept):
    fitted = table.query(kept)
    hidden = table.drop(index=fitted.index)
    hidden = hidden[hidden.kernel_source.isin(fitted.kernel_source)]
    answers = ks.cached_fit(fitted).predict(hidden, warn=False)
    return hidden.latency.between(answers.low_ms, answers.high_ms).mean()


@pytest.mark.parametrize(("name", "kept"), [("moe", "moe_ep_size == 1"), ("mla_decode", "batch_size == 1")])
def test_a_column_that_never_varied_is_covered(name, kept):
    assert coverage(ks.load(name), kept) >= 0.8


@pytest.mark.usefixtures("collection")
@pytest.mark.parametrize("family", ["decode_attention", "prefill_attention"])
def test_other_head_sizes_and_windows_are_covered(family):
    table = ks.load(f"h200_sxm/vllm/{family}").query(
        "kv_cache_dtype == 'bfloat16' and num_heads in (8, 16, 32)"
    )
    assert coverage(table, "head_dim == 128 and window_size == 0") >= 0.8


def test_coverage_is_neither_too_low_nor_complete_over_every_column_of_the_small_tables():
    tables = [prepare(name) for name in ("mla_decode", "mla_bmm", "mamba2")]
    trials = [hide_column(table, column) for table in tables for column in table.family.number_columns]
    assert 80 <= np.mean([metrics(trial)["coverage"] for trial in trials if len(trial)]) <= 98


def test_an_unmeasured_head_size_gets_a_wider_interval_than_the_measured_one():
    shapes = ks.load("prefill_attention").sample(300, random_state=0)
    measured, other = (
        ks.cached_fit("prefill_attention").predict(rows, warn=False).eval("high_ms / low_ms")
        for rows in (shapes, shapes.assign(head_dim=64))
    )
    assert (other > measured).all()


def test_a_rows_answer_does_not_depend_on_the_other_rows():
    """Mixed splits lie equally near two measured ones."""
    model = ks.cached_fit("moe")
    splits = [QWEN | {"moe_tp_size": tp, "moe_ep_size": ep} for tp, ep in product([1, 2, 4, 8], repeat=2)]
    singly = pd.DataFrame([vars(model.estimate(**shape)) for shape in splits]).filter(["low_ms", "high_ms"])
    for rows in ([5], [5, 2], list(range(16)), list(range(15, 2, -1))):
        together = model.predict(pd.DataFrame(splits).iloc[rows], warn=False)
        np.testing.assert_allclose(together[singly.columns], singly.iloc[rows], rtol=1e-9)


@pytest.mark.parametrize("column", ["inter_size", "hidden_size"])
def test_between_unmeasured_models_more_work_is_not_confidently_faster(column):
    shape = QWEN | {"num_tokens": 2048, "topk": 2, "num_experts": 8, "moe_tp_size": 1, "moe_ep_size": 1}
    widths = np.arange(256, 14_000, 256)
    answers = ks.cached_fit("moe").predict(pd.DataFrame(shape | {column: widths}), warn=False)
    assert set(answers.basis) == {"transferred"}
    assert (answers.high_ms >= answers.low_ms.cummax()).all()


def test_a_solver_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr(gp_fit, "MAX_STEPS", 1)
    with pytest.warns(ks.KernelscaleWarning, match="did not converge for: fa3"):
        ks.fit("mla_decode", kernel_source="fa3", calibrate=False)


@pytest.mark.usefixtures("collection")
def test_the_solver_converges_on_a_large_kernel_with_little_noise():
    model = ks.cached_fit("h200_sxm/vllm/0.24.0/gemm", gemm_dtype="fp8", calibrate=False)
    assert not any("converge" in note for note in model.notes)
