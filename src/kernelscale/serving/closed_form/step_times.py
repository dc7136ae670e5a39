"""The times of the steps that a scheduler can make, as a few curves for each candidate."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.constants import Constants

_STREAMING_SHARE = 0.5  # a guess: of the host's work for a request, what goes to sending and not scheduling
Rows = TypeVar("Rows", bound=tuple[Any, ...])


class Curve(NamedTuple):
    """Straight lines between points, with a row of `x` and `y` for each candidate. It is flat outside."""

    x: Array
    y: Array

    def __call__(self, at: Number) -> Array:
        """Each candidate's value.

        >>> Curve(np.array([[1.0, 2, 4]]), np.array([[10.0, 12, 20]]))(3).tolist()
        [16.0]
        """
        x, y = self
        # A search calls this thousands of times on few rows, where NumPy's diff and clip cost the most.
        passed = (np.asarray(at).reshape(-1, 1) - x[:, :-1]) / np.maximum(x[:, 1:] - x[:, :-1], 1e-9)
        passed = np.minimum(np.maximum(passed, 0), 1)
        return np.asarray(y[:, 0] + np.vecdot(passed, y[:, 1:] - y[:, :-1]))


class StepTimes(NamedTuple):
    """One worker's steps and limits. A prompt is cut into equal chunks that fit in a step.

    Attributes:
        decode: The kernel time of a step that only decodes, by its sequences.
        mixed: The same with one chunk beside them.
        prefill: The kernel time of a step that only has chunks, by their number, up to a full step.
        chunks: How many a prompt has.
        prompt_tokens: The whole prompt's, with any cached prefix.
        sequence_share: The part of a step's tokens that one decoding sequence takes from the prompts.
        max_running: The most requests that the framework and the memory admit.
        kernels: Those that one GPU runs in a step with prompts. One that only decodes has `decode_kernels`.
        is_eager: Whether a step with prompts is launched kernel by kernel, with no graph.
        graphed_sequences: The most that decode in a graph. A larger step is launched kernel by kernel too.
        is_open: Whether requests come at a rate, so that the batch grows with the time of a step.
        reach: How much slower TPOT and TTFT would be on faulty rows that others replace, in logarithms.
        is_separate: Whether prompts get steps of their own, and go first.
        dp: The ranks that share the sequences, each with a host process of its own.
        stream_tokens: Those that the server sends to a client at a time.
        hold_steps: The most steps that a prompt waits for one on every other rank.
        transfer_ms: Sending one prompt's cache from a prefill worker.
    """

    decode: Curve
    mixed: Curve
    prefill: Curve
    chunks: Array
    prompt_tokens: Array
    sequence_share: Array
    max_running: Array
    kernels: Array
    decode_kernels: Array
    is_eager: Array
    graphed_sequences: Array
    is_open: Array
    reach: Array
    is_separate: Array
    dp: Array
    stream_tokens: Array
    hold_steps: Array
    transfer_ms: Array

    def room(self, sequences: Number) -> Number:
        """The chunks that fit in a step beside so many decoding sequences."""
        return self.prefill.x[:, -1] * np.maximum(1 - sequences * self.sequence_share, 1e-6)

    def decode_ms(self, sequences: Number, constants: Constants) -> Array:
        """A step that only decodes, with the host's part."""
        slowness = 1 + constants.decode_slowdown
        gpu_ms = slowness * self.decode(sequences) + constants.kernel_gap_ms * self.decode_kernels
        is_eager = sequences > self.graphed_sequences
        if np.any(is_eager):
            launches_ms = np.where(is_eager, constants.decode_launch_ms * self.decode_kernels, 0)
            # At a rate, a jump would give two steady states. The ramp picks the one with the smaller batch.
            last_ms = gpu_ms + slowness * (self.decode(self.graphed_sequences) - self.decode(sequences))
            ramp_ms = np.where(self.is_open, last_ms * sequences / self.graphed_sequences, np.inf)
            gpu_ms = np.maximum(gpu_ms, np.minimum(launches_ms, ramp_ms))
        return self._with_host(gpu_ms, sequences, constants)

    def prompt_ms(self, chunks: Number, sequences: Number, constants: Constants) -> Array:
        """A step with so many chunks, and so many sequences that decode beside them."""
        # A chunk pays for reading the weights, so the sequences add less than a step of their own.
        added_ms = np.minimum(sequences, 1) * np.maximum(self.mixed(sequences) - self.prefill.y[:, 0], 0)
        chunks_ms = np.minimum(chunks, 1) * self.prefill(chunks)
        kernel_ms = (1 + constants.prefill_slowdown) * chunks_ms + (1 + constants.decode_slowdown) * added_ms
        gpu_ms = np.maximum(kernel_ms, self.launches_ms(constants)) + constants.kernel_gap_ms * self.kernels
        return self._with_host(gpu_ms, sequences, constants)

    def launches_ms(self, constants: Constants) -> Array:
        """The least that a step with prompts takes, since without a graph the GPU waits for the host."""
        return np.where(self.is_eager, constants.launch_ms * self.kernels, 0)

    def request_ms(self, constants: Constants) -> Array:
        """The time before a first token that is spent in no step and no queue."""
        tokenising_ms = constants.token_overhead_ms * self.prompt_tokens
        return constants.request_overhead_ms + tokenising_ms + self.transfer_ms

    def _with_host(self, gpu_ms: Array, sequences: Number, constants: Constants) -> Array:
        """A host that plans ahead works while the GPU runs, so the longer of the two counts most."""
        work = 1 - _STREAMING_SHARE + _STREAMING_SHARE / self.stream_tokens
        host_ms = constants.sequence_overhead_ms * work * sequences / self.dp
        hidden_ms = np.minimum(constants.lag_steps, 1) * (gpu_ms + host_ms - np.hypot(gpu_ms, host_ms))
        return np.asarray(constants.step_overhead_ms + gpu_ms + host_ms - hidden_ms)


def take(arrays: Rows, chosen: Array) -> Rows:
    """Some candidates of a named tuple of arrays, such as `StepTimes`."""
    return type(arrays)(*(take(one, chosen) if isinstance(one, tuple) else one[chosen] for one in arrays))


def join(parts: Sequence[StepTimes]) -> StepTimes:
    """The candidates of all parts, one after another."""

    def joined(values: Sequence[Any]) -> Any:
        if not isinstance(values[0], Curve):
            return np.concatenate(values)
        points = max(curve.x.shape[1] for curve in values)
        padded = [np.pad(curve, [(0, 0), (0, 0), (0, points - curve.x.shape[1])], "edge") for curve in values]
        return Curve(*np.concatenate(padded, axis=1))

    return StepTimes(*map(joined, zip(*parts, strict=True)))
