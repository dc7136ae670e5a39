"""Layers that keep a state of fixed size in place of the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernelscale.dtypes import precision
from kernelscale.kernels.base import Number
from kernelscale.serving.layers.base import Deployment, Division, Layer, Matrix, sliced, sliced_or_copied
from kernelscale.serving.precision import Dtypes
from kernelscale.serving.step import ELEMENTWISE, Call, Split, Step


@dataclass(frozen=True, kw_only=True)
class Mamba2(Layer):
    """A short convolution and a selective scan. `state_dtype` is None if the framework chooses."""

    kind = "Mamba2"

    heads: int
    head_dim: int
    d_state: int
    n_groups: int
    d_conv: int
    chunk_size: int
    state_dtype: str | None = None

    def inner(self, split: Split) -> Number:
        """The width of all heads on one GPU."""
        return self.heads // split.tp * self.head_dim

    def channels(self, split: Split) -> Number:
        """The width of the convolution on one GPU."""
        return self.inner(split) + 2 * np.maximum(self.n_groups // split.tp, 1) * self.d_state

    def matrices(self, split: Split) -> list[Matrix]:
        outputs = self.inner(split) + self.channels(split) + self.heads // split.tp
        return [
            Matrix("Mamba2 input", ("in_proj",), outputs, self.hidden),
            Matrix("Mamba2 output", ("out_proj",), self.hidden, self.inner(split)),
        ]

    def divisions(self, split: Split) -> list[Division]:
        return [
            sliced(split, self.heads, "Mamba2 heads"),
            sliced_or_copied(split, self.n_groups, "Mamba2 groups"),
        ]

    def state_bytes(self, split: Split, dtypes: Dtypes) -> Number:
        state = self.inner(split) * self.d_state * precision(self.state_dtype or dtypes.state).stored_bytes
        return state + 2 * self.channels(split) * (self.d_conv - 1)

    def kernels(self, step: Step, on: Deployment) -> Iterator[Call]:
        yield from super().kernels(step, on)
        sizes = {
            "nheads": self.heads // on.split.tp, "head_dim": self.head_dim, "d_state": self.d_state,
            "n_groups": np.maximum(self.n_groups // on.split.tp, 1), "chunk_size": self.chunk_size,
            "d_conv": self.d_conv,
        }  # fmt: skip

        def call(name: str, kernel: str, calls: Number, batch: Number, length: Number) -> Call:
            shape = {"kernel_source": kernel, "batch_size": batch, "seq_len": length, **sizes}
            return Call(f"Mamba2 {name}", "Mamba2", "mamba2", calls, shape)

        for launch in step.prefills():
            yield call("convolution", "causal_conv1d_fn", *launch)
            yield call("scan", "mamba_chunk_scan_combined", *launch)
        # The family counts a 16-bit state, read and written once.
        wider = precision(self.state_dtype or on.dtypes.state).stored_bytes - 2
        for calls, batch, _ in step.decodes():
            yield call("convolution update", "causal_conv1d_update", calls, batch, 1)
            yield call("state update", "selective_state_update", calls, batch, 1)
            if wider > 0:
                extra = {"kernels": 0, "bytes": 2 * wider * batch * self.inner(on.split) * self.d_state}
                yield Call("Mamba2 32-bit state", "Mamba2", ELEMENTWISE, calls, extra)

    def elementwise(self, on: Deployment) -> list[Number]:
        return [*super().elementwise(on), 3 * self.inner(on.split)]  # gate and norm
