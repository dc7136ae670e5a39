"""From the times of single steps to what clients measure: solve for the load at which the workers settle."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.closed_form.step_times import StepTimes, take
from kernelscale.serving.closed_form.workers import TINY, Colocated, Disaggregated, Load, State, Worker
from kernelscale.serving.constants import Constants

_OCTAVES = 48  # how far below a full worker's turnover a solution is sought
_HALVINGS = 18


class Outcome(NamedTuple):
    """Means over requests, for all workers together.

    Attributes:
        requests_per_s: Those that finish.
        max_rate: The most that could finish in a second. NaN for a batch, past which no step is timed.
        running: The requests that are decoding at once.
    """

    ttft_ms: Array
    tpot_ms: Array
    requests_per_s: Array
    max_rate: Array
    running: Array


def load_of(rows: pd.DataFrame) -> Load:
    """The traffic of complete candidates."""
    is_even = (rows.arrivals == "even") & rows.rate.notna()
    rows = rows.assign(requests=rows.requests.fillna(np.inf))
    numbers = {name: rows[name].to_numpy(float) for name in Load._fields if name != "is_even"}
    return Load(is_even=is_even.to_numpy(), **numbers)


def serve(times: StepTimes, traffic: Load, constants: Constants) -> Outcome:
    """What the clients of each candidate measure. From `max_rate` on, a steady TTFT is infinite.

    A constant may be an array too.
    """
    constants = Constants._make(np.broadcast_to(value, len(traffic.osl)) for value in constants)
    outcome = np.empty((len(Outcome._fields), len(traffic.osl)))
    is_disaggregated = traffic.prefill_workers > 0
    for kind, chosen in ((Colocated, ~is_disaggregated), (Disaggregated, is_disaggregated)):
        if chosen.any():
            outcome[:, chosen] = _serve(
                kind(take(times, chosen), take(traffic, chosen), take(constants, chosen))
            )
    return Outcome(*outcome)


def _serve(worker: Worker) -> Outcome:
    traffic = worker.traffic
    offered_per_ms = traffic.rate / 1000 / traffic.workers
    request_ms = worker.times.request_ms(worker.constants)
    full_per_ms = _full_per_ms(worker)
    most_per_ms = np.minimum(full_per_ms, worker.most_prefills_per_ms)
    served_per_ms = np.minimum(offered_per_ms, most_per_ms)

    def unqueued_ms(state: State) -> Number:
        """A request's life, apart from its wait."""
        return request_ms + worker.steps * (state.decode_ms + state.stall_ms)

    def load(turnover: Array) -> Number:
        """The traffic that would cause this turnover, over the traffic that there is."""
        if not worker.is_closed.any():
            per_ms = worker.state(turnover, with_waits=False).per_ms
            return per_ms / np.minimum(offered_per_ms, worker.most_prefills_per_ms)
        state = worker.state(turnover)
        in_flight = state.per_ms * (state.wait_ms + unqueued_ms(state))
        share = np.where(worker.is_closed, in_flight / worker.users, state.per_ms / offered_per_ms)
        return np.maximum(share, state.per_ms / worker.most_prefills_per_ms)

    state = worker.state(_solve(load, worker.most_turnover))
    # Little's law gives the wait of the users whom a full server keeps out.
    closed_ms = np.maximum(worker.users / state.per_ms - unqueued_ms(state), state.wait_ms)
    open_ms = state.wait_ms + worker.admission_ms(served_per_ms, full_per_ms)
    wait_ms, step_ms = _with_bursts(
        worker, state._replace(wait_ms=np.where(worker.is_closed, closed_ms, open_ms))
    )
    # No step is longer than a full worker's, however many prompts pile up behind a request.
    step_ms = np.fmin(step_ms, worker.times.max_running / full_per_ms / np.maximum(worker.steps, TINY))
    # In an overload the queue grows evenly, so the mean request waits half as long as the last.
    excess_ms = np.maximum(1 / most_per_ms - 1 / offered_per_ms, TINY)
    backlog_ms = (traffic.requests - 1) / traffic.workers / 2 * excess_ms
    ttft_ms = request_ms + wait_ms + np.where(offered_per_ms >= most_per_ms, backlog_ms, 0)

    closed_per_ms = np.minimum(traffic.batch, traffic.requests) / (ttft_ms + worker.steps * step_ms)
    per_ms = np.where(worker.is_closed, closed_per_ms, traffic.workers * served_per_ms)
    return Outcome(
        ttft_ms=ttft_ms,
        tpot_ms=np.where(traffic.osl > 1, step_ms / (1 + traffic.accepted_tokens), np.nan),
        requests_per_s=1000 * per_ms,
        max_rate=1000 * most_per_ms * traffic.workers,
        running=per_ms * worker.steps * step_ms,
    )


def _full_per_ms(worker: Worker) -> Array:
    """The requests that a full worker finishes, however those at a rate arrive."""
    steady = worker.traffic._replace(is_even=np.array(False), requests=np.array(np.inf))
    full = replace(worker, traffic=steady)
    return np.where(worker.is_closed, np.nan, full.state(full.most_turnover, with_waits=False).per_ms)


def _with_bursts(worker: Worker, state: State) -> tuple[Array, Array]:
    """The mean wait and step, where some requests arrive all at once, as a benchmark's first do."""
    together = 1 / worker.waves
    arriving = np.where(worker.is_closed, worker.users, state.sequences)
    admitted = np.minimum(arriving, worker.times.max_running)
    wait_ms, stall_ms = worker.burst(state, admitted)
    # Those who find no place wait for whole rounds of the others, and then meet a steady server.
    rounds = arriving / admitted
    wait_ms = wait_ms + (rounds - 1) / 2 * admitted / state.per_ms
    stall_ms = state.stall_ms + together / rounds * (stall_ms - state.stall_ms)
    return state.wait_ms + together * (wait_ms - state.wait_ms), state.decode_ms + stall_ms


def _solve(load: Callable[[Array], Array], most: Array) -> Array:
    """Where a rising `load` reaches 1, or else `most`. It bisects, and ends on a straight line."""
    high = np.log2(most)
    low = high - _OCTAVES
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_over = load(2**middle) > 1
        low = np.where(is_over, low, middle)
        high = np.where(is_over, middle, high)
    below, above = load(2**low), load(2**high)
    share = np.clip((1 - below) / np.maximum(above - below, TINY), 0, 1)
    return np.asarray(2 ** (low + share * (high - low)))
