"""Layers that keep a state of fixed size in place of the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from kernelscale.dtypes import precision
from kernelscale.kernels.base import Number
from kernelscale.serving.model.layers.base import (
    Division,
    Layer,
    Matrix,
    Placement,
    mixing,
    sliced,
    sliced_or_copied,
)
from kernelscale.serving.model.precision import Dtypes
from kernelscale.serving.model.step import ELEMENTWISE, Call, Rows, Split, Step

# In each phase: what a DeltaNet's kernels do, a usual name, and what all versions' names for it match.
_DELTA_KERNELS = {
    "context": (
        ("convolution", "causal_conv1d_fn", "conv1d"),
        ("scan", "chunk_gated_delta_rule", "^(?!.*conv1d)"),
    ),
    "generation": (
        ("convolution update", "causal_conv1d_update", "conv1d"),
        ("state update", "fused_recurrent_gated_delta_rule", "recurrent"),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Mamba2(Layer):
    """A short convolution and a selective scan."""

    heads: int
    head_dim: int
    d_state: int
    n_groups: int
    d_conv: int
    chunk_size: int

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
        state = self.inner(split) * self.d_state * precision(dtypes.state).stored_bytes
        return state + 2 * self.channels(split) * (self.d_conv - 1)

    def kernels(self, step: Step, on: Placement) -> Iterator[Call]:
        yield from super().kernels(step, on)
        sizes = {
            "nheads": self.heads // on.split.tp, "head_dim": self.head_dim, "d_state": self.d_state,
            "n_groups": np.maximum(self.n_groups // on.split.tp, 1), "chunk_size": self.chunk_size,
            "d_conv": self.d_conv,
        }  # fmt: skip

        def call(name: str, kernel: str, calls: Number, batch: Number, length: Number) -> Call:
            shape = {"kernel_source": kernel, "batch_size": batch, "seq_len": length, **sizes}
            return mixing(f"Mamba2 {name}", "mamba2", calls, shape, "Mamba2")

        for launch in step.prefills():
            yield call("convolution", "causal_conv1d_fn", *launch)
            yield call("scan", "mamba_chunk_scan_combined", *launch)
        # The family counts a 16-bit state, read and written once.
        wider = precision(on.dtypes.state).stored_bytes - 2
        for calls, batch, _ in step.decodes():
            yield call("convolution update", "causal_conv1d_update", calls, batch, 1)
            yield call("state update", "selective_state_update", calls, batch, 1)
            if wider > 0:
                extra = {"kernels": 0, "bytes": 2 * wider * batch * self.inner(on.split) * self.d_state}
                yield mixing("Mamba2 32-bit state", ELEMENTWISE, calls, extra, "Mamba2")

    def elementwise(self, on: Placement) -> list[Number]:
        return [*super().elementwise(on), 3 * self.inner(on.split)]  # gate and norm


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Layer):
    """Linear attention: a short convolution, then a state for each value head that every token corrects.

    `inputs` are the Hugging Face names of the modules that make its queries, keys, values and output gate.
    """

    family: ClassVar[str] = "gdn"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    d_conv: int
    inputs: tuple[str, ...] = field(default=("q_proj", "k_proj", "v_proj"), compare=False)

    @property
    def kind(self) -> str:
        return f"linear attention ({self.family.upper()})"

    def values(self, split: Split) -> Number:
        """The width of a token's values on one GPU."""
        return self.value_heads // split.tp * self.value_dim

    def channels(self, split: Split) -> Number:
        """The width of its queries, keys and values, which the convolution covers."""
        return 2 * (self.key_heads // split.tp) * self.key_dim + self.values(split)

    def matrices(self, split: Split) -> list[Matrix]:
        values, rates = self.values(split), 2 * (self.value_heads // split.tp)
        return [
            Matrix("GDN input", self.inputs, self.channels(split) + values, self.hidden),
            Matrix("GDN decay and step", ("in_proj_b", "in_proj_a"), rates, self.hidden, "wide"),
            Matrix("GDN output", ("out_proj",), self.hidden, values),
        ]

    def divisions(self, split: Split) -> list[Division]:
        return [
            sliced(split, self.key_heads, "key heads of linear attention"),
            sliced(split, self.value_heads, "value heads of linear attention"),
        ]

    def state_dtype(self, dtypes: Dtypes) -> str:
        """The precision in which the state is kept."""
        return dtypes.state

    def state_bytes(self, split: Split, dtypes: Dtypes) -> Number:
        state = self.values(split) * self.key_dim * precision(self.state_dtype(dtypes)).stored_bytes
        return state + 2 * self.channels(split) * (self.d_conv - 1)

    def kernels(self, step: Step, on: Placement) -> Iterator[Call]:
        yield from super().kernels(step, on)
        sizes = {
            "num_k_heads": self.key_heads // on.split.tp, "head_k_dim": self.key_dim,
            "num_v_heads": self.value_heads // on.split.tp, "head_v_dim": self.value_dim,
            "d_conv": self.d_conv,
        }  # fmt: skip
        convolved = sizes
        if on.omissions.convolved_values:
            heads = -(-self.channels(on.split) // self.key_dim)
            convolved = sizes | {"num_k_heads": heads, "num_v_heads": heads}

        launches = [("context", launch) for launch in step.prefills()]
        launches += [("generation", launch._replace(length=1)) for launch in step.decodes()]
        for phase, (calls, batch, length) in launches:
            for name, kernel, pattern in _DELTA_KERNELS[phase]:
                # KDA's convolution is the same kernel, and some of its own rows timed the host.
                family, widths = ("gdn", convolved) if pattern == "conv1d" else (self.family, sizes)
                shape = {"phase": phase, "kernel_source": kernel, "batch_size": batch, "seq_len": length}
                rows = Rows("phase", phase), Rows("kernel_source", pattern)
                yield mixing(f"{self.family.upper()} {name}", family, calls, shape | widths)._replace(
                    rows=rows
                )

    def elementwise(self, on: Placement) -> list[Number]:
        return [*super().elementwise(on), 3 * self.values(on.split)]  # gate and norm


@dataclass(frozen=True, kw_only=True)
class KDA(DeltaNet):
    """Kimi delta attention, which decays each key channel at its own rate. The rates come from a low rank."""

    family = "kda"

    has_full_gate: bool = False

    def matrices(self, split: Split) -> list[Matrix]:
        values, rank = self.values(split), self.key_dim
        low_ranks = 1 if self.has_full_gate else 2  # the decay, and perhaps the output gate
        outputs = self.channels(split) + (values if self.has_full_gate else 0)
        narrow = low_ranks * rank + self.value_heads // split.tp
        return [
            Matrix("KDA input", self.inputs, outputs, self.hidden),
            Matrix("KDA gates down", ("f_a_proj", "b_proj"), narrow, self.hidden),
            Matrix("KDA gates up", ("f_b_proj",), values, rank, copies=low_ranks),
            Matrix("KDA output", ("o_proj",), self.hidden, values),
        ]

    def state_dtype(self, dtypes: Dtypes) -> str:
        return "float32"
