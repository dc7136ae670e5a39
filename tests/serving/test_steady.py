import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.serving import calibration
from kernelscale.serving.steady import Constants, choose_constants, steady_state

# Decoding takes 10 ms a step, and each prompt adds 100 ms.
STEPS = {
    "batch": 11, "running": 11, "max_batch": 99, "gpus": 2, "osl": 100, "chunks": 1,
    "burst_prompts": 2, "decode_step_ms": 10.0, "arrival_step_ms": 110.0, "burst_step_ms": 200.0,
}  # fmt: skip


def serve(framework="vllm", constants=(), **changes):
    found = steady_state(pd.DataFrame([STEPS | changes]), framework, Constants(*constants))
    return pd.DataFrame(found).iloc[0]


def test_other_requests_prompts_fall_between_the_tokens():
    found = serve()
    assert (found.tpot_ms, found.ttft_ms) == (10 + 10 * 100 / 100, 20 + 110)
    assert found.tokens_per_s_per_gpu == pytest.approx(1000 * 11 * 100 / (130 + 99 * 20) / 2)
    assert serve("sglang", arrival_step_ms=100.0).tpot_ms == found.tpot_ms


def test_a_lone_request_waits_for_nobody():
    found = serve(batch=1, running=1, constants=(0, 0, 0.5))
    assert (found.ttft_ms, found.tpot_ms) == (110, 10)


def test_a_burst_moves_waiting_to_the_first_token_and_adds_no_work():
    even, burst = serve(), serve(constants=(0, 0, 1))
    assert (burst.tpot_ms, burst.ttft_ms) == (15, 15 + 110 + 500)
    assert burst.tokens_per_s_per_gpu == pytest.approx(even.tokens_per_s_per_gpu)


def test_requests_that_do_not_fit_queue():
    full, twice = serve(max_batch=11), serve(max_batch=11, batch=22)
    assert twice.ttft_ms == full.ttft_ms + (130 + 99 * 20)
    assert (twice.tpot_ms, twice.tokens_per_s_per_gpu) == (full.tpot_ms, full.tokens_per_s_per_gpu)
    assert serve(max_batch=0).isna().all()


@pytest.mark.parametrize("given", [{"burst_share": 2}, {"step_overhead_ms": -1}, {"burst": 1}])
def test_bad_constants_are_refused(given):
    with pytest.raises(ks.KernelscaleError, match=next(iter(given))):
        choose_constants("vllm", given)


@pytest.fixture
def runs():
    sizes = [{"batch": b, "running": b, "decode_step_ms": 5.0 + b / 4} for b in (1, 4, 16, 64)]
    rows = pd.DataFrame([STEPS | size | {"model": model} for model in "abc" for size in sizes])
    truth = steady_state(rows, "vllm", Constants(2, 40, 0.25))
    return rows.assign(framework="vllm", sample="main", **{f"measured_{name}": truth[name] for name in truth})


def test_calibration_recovers_known_constants(runs):
    assert calibration.fit_constants(runs, "vllm") == pytest.approx((2, 40, 0.25), rel=1e-3)


@pytest.mark.parametrize("hidden", ["own model", "other samples"])
def test_a_prediction_never_depends_on_hidden_measurements(runs, hidden):
    changed = runs.model == "a"
    if hidden == "other samples":
        runs.loc[changed, "sample"] = "fresh"
    before = calibration.predict_runs(runs)
    runs.loc[changed, "measured_tpot_ms"] *= 3
    same = np.isclose(calibration.predict_runs(runs), before, rtol=1e-9).all(axis=1)
    assert same.tolist() == (changed | (hidden == "other samples")).tolist()
