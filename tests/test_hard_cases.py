"""Questions at the edge of a table, on which estimators commonly jump, flatten or go negative."""

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks

QWEN_MOE = {
    "hidden_size": 4096, "inter_size": 1536, "topk": 8, "num_experts": 128, "moe_tp_size": 8,
    "moe_ep_size": 1, "moe_dtype": "fp8", "distribution": "power_law_1.01",
}  # fmt: skip
QWEN_ATTENTION = {
    "num_heads": 16,
    "num_key_value_heads": 2,
    "attn_dtype": "float16",
    "kv_cache_dtype": "float16",
}


def test_a_sweep_past_the_measured_batches_is_smooth_and_labelled():
    shapes = pd.DataFrame(
        {"kernel_source": "fa3", "num_heads": 128, "isl": 4500, "batch_size": range(128, 257)}
    )
    found = ks.cached_fit("mla_decode").predict(shapes, warn=False)
    steps = np.diff(found.latency_ms)
    assert set(found.basis) == {"extrapolated"}
    assert steps.min() > 0
    assert steps.max() < 2 * steps.min()


def test_attention_keeps_growing_towards_quadratic():
    model = ks.cached_fit(ks.load("prefill_attention").query("isl <= 4096"))
    found = [model.estimate(**QWEN_ATTENTION, batch_size=1, isl=4096 * 2**step) for step in range(6)]
    exponents = np.diff(np.log2([one.latency_ms for one in found]))
    assert found[2].basis == "extrapolated"
    assert found[2].low_ms < 1.058 < found[2].high_ms
    assert (np.diff(exponents) > 0).all()
    assert 1.85 < exponents[-1] < 2.02


def test_moe_extrapolates_to_four_times_the_tokens():
    found = ks.cached_fit(ks.load("moe").query("num_tokens <= 16384")).estimate(**QWEN_MOE, num_tokens=65536)
    assert found.basis == "extrapolated"
    assert found.latency_ms == pytest.approx(11.74, rel=0.08)
    assert found.low_ms < 11.74 < found.high_ms


def test_below_the_data_there_is_a_plausible_floor_with_a_wide_interval():
    table = ks.load("mla_bmm")
    model, smallest = ks.cached_fit(table.query("num_tokens >= 256")), table.query("num_tokens == 1")
    below, inside = model.predict(smallest, warn=False), model.predict(smallest.assign(num_tokens=1000))
    assert set(below.basis) == {"extrapolated"}
    assert (below.latency_ms / smallest.latency).between(0.4, 2.5).all()
    assert smallest.latency.between(below.low_ms, below.high_ms).mean() >= 0.65
    assert np.log(below.high_ms / below.low_ms).median() > 2 * np.log(inside.high_ms / inside.low_ms).median()


def test_a_table_of_one_batch_size_is_scaled_by_the_work():
    table = ks.load("prefill_attention").query("attn_dtype == kv_cache_dtype == 'float16'")
    asked = table.query("batch_size == 32 and isl >= 1024")
    found = ks.cached_fit(table.query("batch_size == 1")).predict(asked, warn=False)
    assert set(found.basis) == {"extrapolated"}
    assert (found.latency_ms / asked.latency).between(0.5, 2).all()
    assert asked.latency.between(found.low_ms, found.high_ms).mean() >= 0.65


def test_between_two_measurements_the_answer_is_near_both():
    found = ks.estimate("moe", **QWEN_MOE, num_tokens=300)
    assert (found.basis, found.measured_ms) == ("interpolated", None)
    assert 0.170 < found.latency_ms < 0.190


@pytest.mark.parametrize("change", [{"moe_dtype": "fp8_block"}, {"moe_tp_size": 2, "moe_ep_size": 4}])
def test_a_split_that_the_table_lacks_is_transferred(change):
    found = ks.estimate("moe", **QWEN_MOE | change, num_tokens=256)
    assert found.basis == "transferred"
    assert 0.1 < found.latency_ms < 0.35  # the measured splits take 0.168 to 0.234


@pytest.mark.parametrize("seed", range(3))
def test_ten_rows_fit_with_honestly_wide_intervals(seed):
    table = ks.load("mla_decode").query("kernel_source == 'fa3'")
    few = table.sample(10, random_state=seed)
    rest = table.drop(few.index)
    found, dense = ks.fit(few).predict(rest, warn=False), ks.cached_fit("mla_decode").predict(rest)
    assert rest.latency.between(found.low_ms, found.high_ms).mean() >= 0.8
    assert np.log(found.high_ms / found.low_ms).median() > 3 * np.log(dense.high_ms / dense.low_ms).median()


def test_too_few_rows_are_refused_with_the_number_missing():
    with pytest.raises(ks.KernelscaleError, match=r"5 usable shapes.*at least 3 more"):
        ks.fit(ks.load("mla_bmm").head(5))
