"""What a request meets at a worker under continuous batching, in closed form.

One number describes a worker: its `turnover`, the requests that start, and so finish, in each step that
decodes. The size of the batch, the share of steps with prompts and every wait follow from it.
`kernelscale.experiments.replay` plays the same rules request by request, and the tests hold the two
together. Every array has one element for each candidate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.closed_form.step_times import Curve, StepTimes
from kernelscale.serving.constants import Constants

TINY = 1e-12
_MANY = 1e6  # stands in for infinitely many requests


class Load(NamedTuple):
    """The requests that reach all workers together. Either `batch` or `rate` is NaN.

    Attributes:
        is_even: Whether arrivals at a `rate` are evenly spaced, or else Poisson.
        requests: Infinite in a steady state.
    """

    osl: Array
    batch: Array
    rate: Array
    is_even: Array
    length_spread: Array
    requests: Array
    accepted_tokens: Array
    workers: Array
    prefill_workers: Array


class State(NamedTuple):
    """A worker at one turnover, as a request meets it.

    Attributes:
        per_ms: The requests that it finishes.
        sequences: Those that decode in each of the request's steps.
        decode_ms: The time of such a step.
        stall_ms: What other requests' prompts add to it, on average.
        wait_ms: From reaching the scheduler to the first token.
    """

    per_ms: Array
    sequences: Array
    decode_ms: Array
    stall_ms: Array = np.array(np.nan)
    wait_ms: Array = np.array(np.nan)


@dataclass(frozen=True)
class Worker:
    """One worker that decodes, with its share of the traffic."""

    times: StepTimes
    traffic: Load
    constants: Constants

    @cached_property
    def is_closed(self) -> Array:
        """Whether a fixed number of users each ask again at once."""
        return np.isnan(self.traffic.rate)

    @cached_property
    def users(self) -> Array:
        """Infinite where requests come at a rate."""
        batch = np.minimum(self.traffic.batch, self.traffic.requests)
        return np.where(self.is_closed, np.maximum(batch / self.traffic.workers, 1), np.inf)

    @cached_property
    def waves(self) -> Array:
        """The requests that each user sends."""
        return np.where(self.is_closed, np.maximum(self.traffic.requests / self.traffic.batch, 1), np.inf)

    @cached_property
    def steps(self) -> Number:
        """Those that a request takes after its first token."""
        return (self.traffic.osl - 1) / (1 + self.traffic.accepted_tokens)

    @property
    def most_turnover(self) -> Number:
        """Where the running requests reach their limit."""
        return self.times.max_running / (self.steps + 1)

    @property
    def most_prefills_per_ms(self) -> Number:
        """The most prompts that other workers can pass to this one."""
        return np.inf

    def state(self, turnover: Array, *, with_waits: bool = True) -> State:
        """The worker at this turnover. Solving for a rate needs no waits, which are most of the work."""
        raise NotImplementedError

    def burst(self, state: State, admitted: Array) -> tuple[Array, Number]:
        """The `wait_ms` and `stall_ms` of so many requests that arrive at once."""
        raise NotImplementedError

    def admission_ms(self, per_ms: Array, full_per_ms: Array) -> Number:
        """The wait for a place among the running, for requests at a rate. A full worker has `full_per_ms`.

        This is Sakasegawa's formula for a queue with many servers. Even arrivals vary only by their lengths.
        """
        spread, places = self.traffic.length_spread, self.times.max_running
        filled_share = np.minimum(self.most_turnover * (self.steps + self.times.chunks) / places, 1)
        variance = np.where(self.traffic.is_even, spread**2 / 3 + TINY, 1 + spread**2 / 3)
        power = np.sqrt(2 * (places / np.minimum(variance, 1) + 1)) - 1
        return variance * self._queue(filled_share * per_ms / full_per_ms, power) / full_per_ms

    def _others(self, turnover: Array, prefill_steps: Number = 1) -> Array:
        """The part of the mean load that a request meets, since it never waits for itself."""
        in_flight = turnover * (self.steps + prefill_steps)
        steady = np.where(self.traffic.is_even, np.maximum(1 - 0.5 / in_flight, 0), 1)
        # A short run at a rate starts and ends empty.
        requests = np.maximum(self.traffic.requests / self.traffic.workers, 1)
        filled = np.minimum(1 / (1 + in_flight / (3 * requests)), (requests - 1) / in_flight)
        return np.where(self.is_closed, 1 - 1 / self.users, steady * filled)

    def _decoding(self, others: Array) -> tuple[Array, Array]:
        """The sequences and the time of a step, for a request that decodes beside so many others."""
        sequences = np.minimum(1 + others, self.times.max_running)
        return sequences, self.times.decode_ms(sequences, self.constants)

    def _missed_steps(self, others: Array, arriving: Number) -> Array:
        """The steps that pass before a request's first: the one under way, and those planned meanwhile.

        A user asks again just after a step has begun. An idle worker starts at once.
        """
        busy_share = np.where(self.is_closed, np.clip(self.users - arriving, 0, 1), -np.expm1(-others))
        return busy_share * (np.where(self.is_closed, 1, 0.5) + self.constants.lag_steps)

    def _prompts_ms(self, chunks: Array, room: Array, sequences: Number) -> tuple[Array, Array]:
        """The time of one step and that of all the steps, for so many chunks."""
        step_ms = self.times.prompt_ms(np.minimum(chunks, room), sequences, self.constants)
        return step_ms, step_ms * np.maximum(chunks / room, 1)

    def _queue_ms(self, per_ms: Array, room: Array, full_ms: Array, is_random: Array) -> Number:
        """The wait behind prompts that did not fit in a step. One that holds several rarely overflows."""
        prompts = room / self.times.chunks
        variance = np.where(is_random, 1, 0) + np.where(self.is_closed, 0, self.traffic.length_spread**2 / 3)
        return variance * self._queue(per_ms * full_ms / prompts, 1 + np.sqrt(prompts)) * full_ms / prompts

    def _queue(self, utilization: Array, power: Array) -> Number:
        """Those ahead of a random arrival, after Kingman. Few requests can form no long queue."""
        utilization = np.minimum(utilization, 1)
        most = np.minimum(np.minimum(self.users, self.traffic.requests), _MANY)
        return utilization**power / (1 - utilization + most**-0.5) / 2


class Colocated(Worker):
    """A worker that runs its own prompts: in the steps that decode, or in separate ones that go first."""

    @cached_property
    def is_mixed(self) -> Array:
        return ~self.times.is_separate

    @cached_property
    def prefill_steps(self) -> Number:
        """The decode steps that are as long as one prompt."""
        times = self.times
        return times.chunks * times.prompt_ms(1, 0, self.constants) / times.decode_ms(1, self.constants)

    @cached_property
    def bunching(self) -> Array:
        """How many times more densely than on average the requests of a benchmark arrive.

        Users who start together stay together, until the lengths of their outputs let them drift apart.
        """
        drift_steps = 2 * self.traffic.length_spread * self.steps * np.sqrt(np.minimum(self.waves, _MANY) / 2)
        return np.where(np.isfinite(self.waves), np.maximum((self.steps + 1) / (1 + drift_steps), 1), 1)

    @property
    def most_turnover(self) -> Number:
        """Mixed steps can also run out of tokens."""
        times = self.times
        by_requests = times.max_running / (self.steps + times.chunks)
        by_tokens = 1 / (times.chunks / times.room(0) + self.steps * times.sequence_share)
        return np.where(self.is_mixed, np.minimum(by_requests, by_tokens), super().most_turnover)

    def state(self, turnover: Array, *, with_waits: bool = True) -> State:
        times, is_even = self.times, self.traffic.is_even
        others = self._others(turnover, self.prefill_steps)
        decoding = others * turnover * self.steps
        sequences, decode_ms = self._decoding(decoding)
        beside = np.where(self.is_mixed, decoding, 0)
        room = times.room(turnover * self.steps)

        # The chunks of other prompts: for each step on average, among a bunch, and in a step that has any.
        chunks = others * turnover * times.chunks + TINY
        nearby = chunks * self.bunching
        admitted = np.minimum(self.users, times.max_running)
        most = np.where(self.is_mixed, np.minimum(room, admitted), admitted * times.chunks)
        gathered, held_steps = self._held(nearby, decoding)
        group = np.where(is_even, nearby, nearby / -np.expm1(-nearby))
        group = np.minimum(np.maximum(group, gathered), most)
        shared_ms = np.where(self.is_mixed, decode_ms, 0)
        group_ms = np.maximum(self._prompts_ms(group, room, beside)[1] - shared_ms, 0)
        chunk_ms = group_ms / group
        step_ms = decode_ms + chunks * chunk_ms
        per_ms = turnover / step_ms
        if not with_waits:
            return State(per_ms, sequences, decode_ms)

        # A request's own prompt runs among those that came with it, and on average in their middle.
        own = np.minimum(np.where(is_even, group, np.maximum(1 + nearby, gathered)), most)
        own_step_ms, own_ms = self._prompts_ms(own, room, beside)
        prefill_ms = np.maximum((own_ms + own_step_ms) / 2, own_step_ms * times.chunks / np.minimum(own, 1))
        ahead_ms = self._groups_ahead(nearby / group, own, (shared_ms + group_ms / 2) / step_ms) * group_ms
        full_ms = times.prompt_ms(room, beside, self.constants)
        queue_ms = self._queue_ms(others * per_ms, room, full_ms, ~self.is_closed & ~is_even)
        missed_ms = (self._missed_steps(decoding, own / times.chunks) + held_steps) * decode_ms
        # A separate step with prompts takes the place of a missed one, and does not come on top.
        sharing = np.where(self.is_mixed | self.is_closed, 1, 1 + np.minimum(nearby / group, 1))
        wait_ms = (missed_ms + ahead_ms) / sharing + queue_ms + prefill_ms

        # Those of its bunch that ran before its first token do not hold up the later ones.
        companions = np.maximum(own - np.minimum(np.maximum(1 + chunks, gathered), most), 0)
        stalls_ms = np.maximum(chunks * self.steps - companions, 0) * chunk_ms
        stalls_ms += np.maximum(own_ms - prefill_ms, 0) * companions / own
        # Those that arrived while it waited do, and so do those that arrive while these run.
        arrived = others * per_ms * wait_ms
        behind = np.maximum(arrived - (own - 1) / times.chunks, 0)
        stalls_ms += np.where(self.is_closed, 0, behind * times.chunks * chunk_ms * step_ms / decode_ms)
        most_ms = np.where(self.is_mixed, np.maximum(full_ms, step_ms) - decode_ms, np.inf)
        stall_ms = np.minimum(stalls_ms / np.maximum(self.steps, TINY), most_ms)
        return State(per_ms, sequences, decode_ms, stall_ms, wait_ms)

    def burst(self, state: State, admitted: Array) -> tuple[Array, Array]:
        """On average, half of the prompts are ahead of a request's first token, and half come after it."""
        times = self.times
        room = np.minimum(times.room(0), admitted)
        started = np.minimum((admitted - room) / 2, room / times.chunks * self.steps)
        step_ms, all_ms = self._prompts_ms(admitted * times.chunks, room, np.where(self.is_mixed, started, 0))
        wait_ms = (all_ms + np.minimum(times.chunks * step_ms, all_ms)) / 2
        mixed_steps = np.minimum((all_ms - wait_ms) / step_ms, self.steps)
        mixed_ms = mixed_steps * np.maximum(step_ms - state.decode_ms, 0)
        return wait_ms, np.where(self.is_mixed, mixed_ms, all_ms - wait_ms) / np.maximum(self.steps, 1)

    def _held(self, nearby: Array, decoding: Array) -> tuple[Array, Array]:
        """The prompts that gather in a step because they are held back, and the steps that each is held.

        Several ranks wait until each has a prompt, but no longer than `hold_steps`. A single rank looks for
        new prompts at that interval. Nothing is held back while a rank has no request to decode.
        """
        times = self.times
        per_step = nearby / times.chunks
        most_steps = times.hold_steps * np.clip(decoding / times.dp - 1, 0, 1)
        steps = np.where(times.dp > 1, np.minimum(most_steps, (times.dp - 1) / per_step), most_steps)
        gathered = 1 + per_step * steps
        # The prompt that starts a timeout waits for all of it, and the others for half.
        is_timed_out = (times.dp > 1) & (steps == most_steps)
        mean_steps = steps / 2 * np.where(is_timed_out, 1 + 1 / gathered, 1)
        return gathered, np.maximum(mean_steps - 0.5, 0)

    def _groups_ahead(self, prompt_share: Array, own: Array, under_way: Array) -> Number:
        """The groups of other prompts in the steps that a request misses.

        A random arrival is likelier to meet a long step, and waits `under_way` of its group's time for it.
        """
        lag = self.constants.lag_steps
        prompt_share = np.minimum(prompt_share, 1)
        # The first group of a bunch has nobody ahead of it.
        followers = (1 - own / self.times.chunks / self.users) ** 2
        closed = np.where(self.is_mixed, 1 + lag, 1) * prompt_share * followers
        # Evenly spaced prompts meet only where they are a step or two apart.
        even = np.clip(1.5 + lag - 1 / prompt_share, 0, 0.5 + lag)
        poisson = prompt_share * (under_way + lag)
        return np.select([self.is_closed, self.traffic.is_even], [closed, even], poisson)


class Disaggregated(Worker):
    """A worker that only decodes, behind prefill workers that take whatever has queued in their next step."""

    @cached_property
    def feeders(self) -> Array:
        """The prefill workers for each one that decodes."""
        return self.traffic.prefill_workers / self.traffic.workers

    @cached_property
    def chunks_by_rate(self) -> Curve:
        """The chunks in each step of a prefill worker that never rests, by the prompts that it finishes."""
        chunks = self.times.prefill.x
        step_ms = np.column_stack([self.times.prompt_ms(some, 0, self.constants) for some in chunks.T])
        per_ms = chunks / step_ms / self.times.chunks[:, None]
        return Curve(np.maximum.accumulate(per_ms, axis=1), chunks)

    @property
    def most_prefills_per_ms(self) -> Array:
        return self.feeders * self.chunks_by_rate.x[:, -1]

    def state(self, turnover: Array, *, with_waits: bool = True) -> State:
        times, curve = self.times, self.chunks_by_rate
        decoding = self._others(turnover) * turnover * self.steps
        sequences, decode_ms = self._decoding(decoding)
        per_ms = turnover / decode_ms
        if not with_waits:
            return State(per_ms, sequences, decode_ms)

        others_per_ms = (1 - 1 / (self.users * self.traffic.workers)) * per_ms / self.feeders
        room = times.room(0)
        # Evenly spaced prompts find a prefill worker idle, unless they come faster than one a step.
        busy_share = np.minimum(others_per_ms / curve.x[:, 0], 1)
        busy_share = np.where(self.traffic.is_even, np.maximum(10 * busy_share - 9, 0), busy_share)
        step_ms = times.prompt_ms(np.minimum(curve(others_per_ms) + busy_share**2, room), 0, self.constants)
        missed_steps = busy_share / 2 + self.constants.lag_steps * busy_share**3
        full_ms = room / times.chunks / curve.x[:, -1]
        queue_ms = self._queue_ms(others_per_ms, room, full_ms, ~self.traffic.is_even)
        prefill_ms = (missed_steps + times.chunks) * step_ms + queue_ms
        wait_ms = prefill_ms + self._missed_steps(decoding, 1) * decode_ms
        return State(per_ms, sequences, decode_ms, np.zeros_like(per_ms), wait_ms)

    def burst(self, state: State, admitted: Array) -> tuple[Array, Number]:
        """On average, half of a prefill worker's prompts are ahead of a request's."""
        prompts = np.maximum(admitted / self.feeders, 1)
        room = np.minimum(self.times.room(0), prompts)
        step_ms, all_ms = self._prompts_ms(prompts * self.times.chunks, room, 0)
        return (all_ms + np.minimum(self.times.chunks * step_ms, all_ms)) / 2, 0
