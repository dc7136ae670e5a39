import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.serving import size
from kernelscale.serving.sizing.space import DEPLOYMENT

pytestmark = pytest.mark.usefixtures("collection")
MODEL = "Qwen/Qwen3-8B"
STACK = {"gpu": "h200_sxm", "framework": "vllm", "dtype": "bf16"}
LOAD = {"rate": 30, "isl": 4096, "osl": 256}
TARGETS = {"ttft_ms": 600, "tpot_ms": 15}


@pytest.fixture(scope="module")
def sized():
    return size(MODEL, **STACK, **LOAD, **TARGETS, prices={"h200_sxm": 3})


@pytest.fixture(scope="module")
def swept():
    pools = {"workers": range(1, 15), "prefill_workers": range(9), "prefill_tp": [1, 2, 4, 8]}
    return ks.sweep_serving(MODEL, **STACK, **LOAD, tp=[1, 2, 4, 8], **pools)


def within(rows, end=""):
    return (rows[f"ttft{end}_ms"] <= TARGETS["ttft_ms"]) & (rows[f"tpot{end}_ms"] <= TARGETS["tpot_ms"])


def test_no_plain_sweep_finds_fewer_gpus(sized, swept):
    good = swept[swept.feasible & within(swept)]
    fewest = good.groupby(["tp", good.prefill_workers > 0]).gpus.min()
    assert sized.groupby(["tp", sized.prefill_workers > 0]).gpus.min().to_dict() == fewest.to_dict()
    assert sized.gpus[0] == fewest.min()
    assert sized.gpus.is_monotonic_increasing
    assert within(sized).all()


def test_the_doubt_is_the_count_at_the_slow_end_of_the_interval(sized, swept):
    alone = swept[(swept.prefill_workers == 0) & within(swept, "_high")].groupby("tp").gpus.min()
    listed = sized[sized.prefill_workers == 0].set_index("tp").gpus_high
    assert len(alone) > 2
    assert listed[alone.index].tolist() == alone.tolist()
    assert sized.is_tied.tolist() == (sized.gpus <= sized.gpus_high.min()).tolist()


def test_no_plain_sweep_beats_the_search_among_the_splits_of_experts():
    model, stack = "openai/gpt-oss-120b", {"gpu": "b200_sxm", "framework": "vllm"}
    load, targets = {"rate": 20, "isl": 8192, "osl": 1024}, {"ttft_ms": 700, "tpot_ms": 12}
    rows = size(model, **stack, **load, **targets).query("feasible")
    pools = {"workers": range(1, 25), "prefill_workers": range(9), "prefill_tp": [1, 2, 4], "prefill_ep": 1}
    swept = ks.sweep_serving(model, **stack, **load, **pools, tp=1, ep=4, dp=4, prefill_dp=1)
    good = swept.query("feasible and ttft_ms <= 700 and tpot_ms <= 12")
    fewest = good.groupby(good.prefill_workers > 0).gpus.min()
    listed = rows[rows.dp == 4]
    assert listed.groupby(listed.prefill_workers > 0).gpus.min().to_dict() == fewest.to_dict()


def test_processes_give_what_one_gives():
    asked = {"gpu": ["h100_sxm", "h200_sxm"], "framework": "vllm", "dtype": "bf16", **LOAD, **TARGETS}
    pd.testing.assert_frame_equal(size(MODEL, **asked, n_jobs=1), size(MODEL, **asked, n_jobs=2))


def test_an_output_of_one_token_is_sized_by_its_ttft():
    best = size(MODEL, **STACK, **LOAD | {"osl": 1}, **TARGETS).iloc[0]
    assert best.feasible
    assert np.isnan(best.tpot_ms)
    assert best.ttft_ms <= TARGETS["ttft_ms"]


def test_a_row_is_what_an_estimate_gives_and_goodput_is_its_limit(sized):
    for row in sized[:2].to_dict("records"):
        deployment = {
            name: row[name] for name in DEPLOYMENT if row["prefill_workers"] or "prefill" not in name
        }
        rates = [LOAD["rate"], 0.999 * row["goodput"], 1.01 * row["goodput"]]
        rows = ks.sweep_serving(MODEL, **STACK, **LOAD | {"rate": rates}, **deployment)
        assert (rows.ttft_ms[0], rows.tpot_high_ms[0]) == pytest.approx((row["ttft_ms"], row["tpot_high_ms"]))
        assert within(rows).tolist() == [True, True, False]


def test_the_cost_is_that_of_the_gpus_at_this_rate(sized):
    assert sized.dollars_per_million_tokens[0] == pytest.approx(3 * sized.gpus[0] / (30 * 256 * 3600) * 1e6)


def test_a_price_can_change_the_winner():
    asked = {"framework": "vllm", "dtype": "bf16", **LOAD, **TARGETS}
    rows = size(MODEL, **asked, prices={"h100_sxm": 1, "h200_sxm": 3})
    assert rows.gpu[0] == "h100_sxm"
    assert rows.gpus[0] >= rows.gpus[rows.gpu == "h200_sxm"].min()
    assert rows.dollars_per_hour.dropna().is_monotonic_increasing


def test_the_target_that_binds_is_named_with_the_best_that_can_be_had():
    rows = size(MODEL, **STACK, **LOAD, ttft_ms=600, tpot_ms=1)
    assert not rows.feasible.any()
    assert not rows.is_tied.any()
    assert rows.tpot_ms[0] == rows.tpot_ms.min()
    assert rows.reason[0] == f"Even when idle, its TPOT is {rows.tpot_ms[0]:.1f} ms, over the target of 1."


def test_what_does_not_start_stays_with_its_reason():
    rows = size(
        "meta-llama/Meta-Llama-3.1-70B",
        **STACK | {"dtype": ["bf16", "fp7"]},
        **LOAD,
        ttft_ms=5000,
        tpot_ms=50,
    )
    losers = rows[~rows.feasible]
    assert rows.feasible[0]
    assert losers.gpus.isna().all()
    assert losers.reason.str.contains("The weights take|fp7").tolist() == [True, True]


def test_if_nothing_fits_the_nearest_comes_first():
    rows = size("meta-llama/Meta-Llama-3.1-405B", **STACK, **LOAD, **TARGETS, memory_share=0.1)
    assert not rows.feasible.any()
    assert rows.tp.tolist() == [8, 4, 2, 1]


def test_more_gpus_are_not_advised_where_their_activations_take_the_room():
    server = {"gpu": "h100_sxm", "framework": "vllm", "ep": 32, "dp": 32, "batch": 32, "isl": 1024, "osl": 64}
    crowded = ks.sweep_serving("deepseek-ai/DeepSeek-R1", **server)
    assert crowded.reason[0].endswith("Use a smaller chunk_tokens, whose activations leave more.")
    assert ks.sweep_serving("deepseek-ai/DeepSeek-R1", **server, chunk_tokens=1024).feasible[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tp": 2}, "size takes no tp"),
        ({"rate": [1, 2]}, "rate takes one value"),
        ({"tpot_ms": 0}, "tpot_ms=0 cannot be"),
        ({"ttft_ms": np.nan}, "ttft_ms"),
        ({"prices": {"b200_sxm": 5}}, "h200_sxm has no price"),
        ({"prices": {"h200_sxm": -1}}, "The price of h200_sxm=-1"),
        ({"prices": pd.Series({"h200_sxm": 1})}, "Give a dict"),
        ({"gpu": ["h200_sxm", "h300"]}, "no GPU 'h300'"),
        ({"framework": ["vllm", "vlm"]}, "Did you mean 'vllm'"),
        ({"prefix_tokens": 5000}, "leaves nothing of isl"),
        ({"prices": {"h200_sxm": 3, "H200_SXM": 4}}, "name one GPU"),
        ({"rate": None}, "rate"),
        ({"isl": None}, "isl"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"prefix": 5}, "no option 'prefix'"),
    ],
)
def test_what_cannot_be_sized_is_refused(given, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        size(MODEL, **STACK | LOAD | TARGETS | given)
