"""The closed form against the replay, and against cases that can be worked by hand."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.experiments.replay import replay
from kernelscale.serving.closed_form.scheduler import serve
from kernelscale.serving.closed_form.step_times import Curve, StepTimes
from kernelscale.serving.closed_form.workers import Load
from kernelscale.serving.constants import Constants, built_in, with_given

BUDGET = 8192
DEFAULTS = {
    "isl": 1000, "osl": 200, "batch": np.nan, "rate": np.nan, "arrivals": "poisson", "length_spread": 0.0,
    "requests": np.inf, "accepted_tokens": 0, "workers": 1, "prefill_workers": 0, "max_running": 256,
    "is_separate": False, "dp": 1, "hold_steps": 0, "graphed": 1024,
}  # fmt: skip


def step_ms(sequences, tokens, dp=1):
    """Reading the weights takes 8 ms and hides a short prompt. Ranks run their prompts side by side."""
    busiest = tokens if dp == 1 else 1000 * np.ceil(tokens / 1000 / dp)
    return np.maximum(8 + 0.002 * busiest, 3 + 0.03 * busiest) + 0.05 * sequences


def closed_form(*cases, **constants):
    rows = pd.DataFrame([DEFAULTS | case for case in cases])
    ones, isl, dp = np.ones(len(rows)), rows.isl.to_numpy(float), rows.dp.max()
    chunks = np.ceil(isl / BUDGET)
    tokens, full = (isl / chunks)[:, None], BUDGET * chunks / isl
    sequences = np.tile([1.0, 1024], (len(rows), 1))
    prompts = np.column_stack([ones, np.clip(180 * chunks / isl, dp, full), full])
    times = StepTimes(
        decode=Curve(sequences, step_ms(sequences, 0)),
        mixed=Curve(sequences, step_ms(sequences, tokens, dp)),
        prefill=Curve(prompts, step_ms(0, prompts * tokens, dp)),
        chunks=chunks,
        prompt_tokens=isl,
        sequence_share=np.where(rows.is_separate | (rows.prefill_workers > 0), 0, 1 / BUDGET),
        kernels=100 * ones,
        decode_kernels=100 * ones,
        graphed_sequences=rows.graphed.to_numpy(),
        is_open=rows.batch.isna().to_numpy(),
        reach=np.zeros((len(rows), 2)),
        is_eager=ones > 0,
        stream_tokens=ones,
        transfer_ms=0 * ones,
        **{name: rows[name].to_numpy() for name in ("max_running", "is_separate", "dp", "hold_steps")},
    )
    numbers = {name: rows[name].to_numpy(float) for name in Load._fields if name != "is_even"}
    traffic = Load(is_even=(rows.arrivals == "even").to_numpy(), **numbers)
    return pd.DataFrame(serve(times, traffic, Constants(**constants))._asdict())


def one(constants=(), **case):
    return closed_form(case, **dict(constants)).iloc[0]


def replayed(case):
    """Without `requests`, the middle of a long run stands for the steady state."""
    is_steady = "requests" not in case
    count = 20 * case["batch"] + 100 if "batch" in case else 500
    run = replay(
        lambda *step: step_ms(*step, case.get("dp", 1)), **{"requests": count, "max_running": 256} | case
    )
    rows = run.requests[count // 4 : -count // 10] if is_steady else run.requests
    return rows[["ttft_ms", "tpot_ms"]].mean()


def misses(cases):
    return (closed_form(*cases)[["ttft_ms", "tpot_ms"]] / pd.DataFrame(map(replayed, cases)) - 1).abs()


LENGTHS = [{"isl": isl, "osl": osl} for isl, osl in [(128, 64), (1000, 100), (7400, 200), (20000, 100)]]


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize(("length_spread", "waves"), [(0, 10), (0.11, 10), (0.11, 1), (0.5, None)])
def test_users_who_ask_again_wait_as_in_the_replay(is_separate, length_spread, waves):
    cases = [
        lengths
        | {"batch": batch, "length_spread": length_spread, "is_separate": is_separate}
        | ({"requests": waves * batch} if waves else {})
        for lengths, batch in product(LENGTHS, [4, 16, 64, 320])
    ]
    off = misses(cases)
    assert (off.median() < [0.07, 0.02]).all()
    assert (off.max() < [0.35, 0.2]).all()


@pytest.mark.parametrize("is_separate", [False, True])
@pytest.mark.parametrize("arrivals", ["poisson", "even"])
def test_requests_at_a_rate_wait_as_in_the_replay(is_separate, arrivals):
    server = {"length_spread": 0.3, "is_separate": is_separate, "arrivals": arrivals}
    cases = [
        lengths | server | {"rate": load * one(**lengths, **server, rate=1).max_rate}
        for lengths, load in product(LENGTHS, [0.2, 0.5, 0.7])
    ]
    off = misses(cases)
    assert (off.median() < [0.11, 0.04]).all()  # much of this is the noise of 500 random arrivals
    assert off.ttft_ms.max() < 0.2
    # Where separate steps with short prompts follow each other without a break, the replay stalls longer.
    assert (off.tpot_ms > 0.25).sum() == (is_separate and arrivals == "even")


@pytest.mark.parametrize("arrivals", ["poisson", "even"])
def test_requests_wait_for_a_place_as_in_the_replay(arrivals):
    server = {"isl": 500, "osl": 60, "max_running": 16, "length_spread": 0.3, "arrivals": arrivals}
    most = one(**server, rate=1).max_rate
    cases = [server | {"rate": load * most, "requests": 6000} for load in (0.5, 0.7, 0.8, 0.9)]
    assert misses(cases).ttft_ms.max() < 0.3


def test_ranks_that_hold_their_prompts_wait_as_in_the_replay():
    ranks = {"isl": 1000, "osl": 400, "length_spread": 0.5, "dp": 8}
    cases = [
        ranks | {"batch": batch, "hold_steps": steps} for batch, steps in product([32, 128], [0, 10, 50])
    ]
    assert (misses(cases).max() < [0.2, 0.05]).all()
    tpot_ms = closed_form(*cases).tpot_ms
    assert tpot_ms[5] < 0.75 * tpot_ms[3]


@pytest.mark.parametrize("arrivals", ["poisson", "even"])
def test_a_prefill_worker_queues_as_in_the_replay(arrivals):
    prompts = [{"isl": isl, "osl": 1, "arrivals": arrivals} for isl in (1000, 7400)]
    cases = [case | {"rate": load * 33_000 / case["isl"]} for case, load in product(prompts, [0.2, 0.5, 0.8])]
    estimates = closed_form(*(case | {"prefill_workers": 1} for case in cases))
    ratios = estimates.ttft_ms / pd.DataFrame(map(replayed, cases)).ttft_ms
    assert ratios.between(0.8, 1.25).all()


def test_a_lone_request_waits_for_nobody():
    host = {"step_overhead_ms": 1, "request_overhead_ms": 5, "token_overhead_ms": 0.002}
    for load in ({"batch": 1}, {"batch": 1, "requests": 10}, {"rate": 1e-5}):
        alone = one(host, **load)
        assert (alone.ttft_ms, alone.tpot_ms) == pytest.approx((5 + 2 + 33 + 1, 8.05 + 1), rel=1e-3)


def test_a_step_with_prompts_lasts_as_long_as_its_launches():
    assert one({"launch_ms": 0.5}, batch=1).ttft_ms == pytest.approx(50)
    assert one({"launch_ms": 0.2}, batch=1).ttft_ms == pytest.approx(33)


def test_a_decode_step_without_a_graph_lasts_as_long_as_its_launches():
    def tpot_ms(**load):
        return one({"decode_launch_ms": 0.3}, graphed=32, isl=1, osl=10_000, **load).tpot_ms

    assert [tpot_ms(batch=batch) for batch in (32, 33, 200)] == pytest.approx([9.6, 30, 30], rel=0.01)
    by_rate = [tpot_ms(rate=rate) for rate in np.linspace(0.05, 0.6, 12)]
    assert (np.diff(by_rate) > -0.01).all()
    assert by_rate[0] < 9 < 29 < by_rate[-1]


def test_a_burst_moves_waiting_to_the_first_token_and_adds_no_work():
    even, burst = one(batch=64, is_separate=True), one(requests=64, batch=64, is_separate=True)
    assert burst.ttft_ms > 10 * even.ttft_ms
    assert burst.tpot_ms < even.tpot_ms
    assert burst.requests_per_s == pytest.approx(even.requests_per_s, rel=0.05)


def test_users_past_the_limit_only_queue():
    twice, thrice = one(batch=512), one(batch=768)
    assert thrice.tpot_ms == pytest.approx(twice.tpot_ms, rel=0.01)
    assert thrice.ttft_ms - twice.ttft_ms == pytest.approx(1000 * 256 / twice.requests_per_s, rel=0.01)


def test_an_overload_has_the_tpot_of_a_full_server_and_a_growing_queue():
    full = one(batch=512)
    steady, short, long = (one(rate=2 * full.requests_per_s, requests=count) for count in (np.inf, 1e4, 2e4))
    assert steady.ttft_ms == np.inf
    assert steady.running <= 256.001
    assert steady.max_rate == short.max_rate == one(rate=1, arrivals="even").max_rate
    assert np.isnan(full.max_rate)
    assert (steady.tpot_ms, steady.requests_per_s) == pytest.approx(
        (full.tpot_ms, full.requests_per_s), rel=0.05
    )
    assert long.ttft_ms == pytest.approx(2 * short.ttft_ms, rel=0.01)


def test_workers_share_the_load():
    single, triple = one(rate=5), one(rate=15, workers=3)
    assert (triple.ttft_ms, triple.tpot_ms) == pytest.approx((single.ttft_ms, single.tpot_ms))
    assert triple.max_rate == pytest.approx(3 * single.max_rate)


def test_decoders_behind_prefill_workers_never_stall_and_get_only_what_those_pass_on():
    fed, starved = one(rate=4, isl=7400, prefill_workers=2), one(rate=40, isl=7400, prefill_workers=1)
    assert fed.tpot_ms == pytest.approx(step_ms(1 + fed.running, 0), rel=1e-3)
    assert starved.max_rate == pytest.approx(1000 / step_ms(0, BUDGET) * BUDGET / 7400)
    assert starved.tpot_ms == pytest.approx(step_ms(1 + starved.running, 0), rel=1e-3)


def test_more_load_is_never_quicker_and_a_row_never_depends_on_the_others():
    random = np.random.default_rng(0)
    for _ in range(12):
        case = {
            "isl": int(2 ** random.uniform(5, 15)), "osl": int(2 ** random.uniform(3, 11)),
            "is_separate": random.random() < 0.5, "prefill_workers": random.choice([0, 0, 1, 3]),
            "arrivals": random.choice(["poisson", "even"]), "length_spread": random.choice([0, 0.5]),
        }  # fmt: skip
        rates = np.linspace(0.01, 0.99, 30) * one(**case, rate=1).max_rate
        rows = closed_form(*(case | {"rate": rate} for rate in rates))
        assert np.isfinite(rows).all(axis=None), case
        assert (rows[["ttft_ms", "tpot_ms"]].pct_change().min() > -0.01).all(), case
        assert rows.tpot_ms.max() < 1.01 * one(**case, rate=2 * rates[-1]).tpot_ms, case
        assert rows.iloc[7].tolist() == pytest.approx(one(**case, rate=rates[7]).tolist(), rel=1e-9)


@pytest.mark.parametrize(
    "given", [{"burst_share": 0}, {"step_overhead_ms": -1}, {"burst": 1}, {"lag_steps": "inf"}]
)
def test_bad_constants_are_refused(given):
    with pytest.raises(ks.KernelscaleError, match=next(iter(given))):
        with_given(built_in("vllm")[0], given)


@pytest.mark.parametrize("name", Constants._fields)
def test_a_constant_changes_only_itself(name):
    usual = built_in("sglang")[0]
    assert with_given(usual, {name: 0.5}) == usual._replace(**{name: 0.5})
