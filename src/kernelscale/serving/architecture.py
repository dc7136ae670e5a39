"""A model's layers, a way to split them over GPUs, and the weight matrices that one GPU then holds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelscale.kernels.base import Number

# Latent attention (MLA) was measured at DeepSeek-V3's widths only.
QUERY_LATENT, KV_LATENT, ROPE_WIDTH, HEAD_WIDTH = 1536, 512, 64, 128


class Split(NamedTuple):
    """How one copy of a model lies on `tp × dp` GPUs. The fields may be arrays.

    Attention, Mamba2, dense MLPs and shared experts are sliced over `tp` GPUs, and each of `dp` such groups
    serves its own requests. Routed experts span all the GPUs: `ep` groups of whole experts, each sliced
    over the rest.
    """

    tp: Number = 1
    ep: Number = 1
    dp: Number = 1

    @property
    def gpus(self) -> Number:
        """The GPUs that one copy of the model takes."""
        return self.tp * self.dp


class Matrix(NamedTuple):
    """A weight matrix with `k` inputs and `n` outputs on one GPU, found in `layers` layers."""

    name: str
    group: str
    layers: int
    n: Number
    k: Number
    quantised: bool = True


@dataclass(frozen=True, kw_only=True)
class Model:
    """What a `config.json` says about the work in a model. `read_model` makes one.

    A transformer block counts as two layers here: one of attention, and one MLP or MoE. `expert_input` is
    the width that experts read, which is `hidden` unless the model narrows it first. `dtype` is the
    checkpoint's precision, and `is_mixed` says that it leaves some of the large matrices in another.
    """

    name: str
    hidden: int
    vocabulary: int
    max_tokens: int
    dtype: str
    is_mixed: bool = False
    is_tied: bool = False
    is_gated: bool = True
    attention_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    is_latent: bool = False
    has_qk_norm: bool = False
    mlp_layers: int = 0
    mlp_width: int = 0
    moe_layers: int = 0
    experts: int = 0
    topk: int = 0
    expert_width: int = 0
    expert_input: int = 0
    shared_width: int = 0
    mamba_layers: int = 0
    mamba_heads: int = 0
    mamba_head_dim: int = 0
    d_state: int = 0
    n_groups: int = 0
    d_conv: int = 0
    chunk_size: int = 0
    state_bytes: int = 2

    @property
    def layers(self) -> int:
        """Layers of all kinds."""
        return self.attention_layers + self.mlp_layers + self.moe_layers + self.mamba_layers

    @property
    def expert_weights(self) -> int:
        """The weights of one routed expert."""
        return (2 + self.is_gated) * self.expert_input * self.expert_width

    @property
    def parameters(self) -> int:
        """The weights of all matrices. Norms, biases and layers for speculative decoding are left out."""
        dense = sum(one.layers * one.n * one.k for one in self.matrices(1))
        embedding = (not self.is_tied) * self.vocabulary * self.hidden
        return int(dense + embedding + self.moe_layers * self.experts * self.expert_weights)

    @property
    def active_parameters(self) -> int:
        """`parameters`, less the experts that a token does not choose."""
        return self.parameters - self.moe_layers * (self.experts - self.topk) * self.expert_weights

    def local_kv_heads(self, tp: Number) -> Number:
        """KV heads on one GPU. With fewer heads than GPUs, each head is copied."""
        return np.maximum(self.kv_heads // tp, 1)

    def mamba_channels(self, tp: Number) -> Number:
        """The width of Mamba2's convolution on one GPU."""
        groups = np.maximum(self.n_groups // tp, 1)
        return self.mamba_heads // tp * self.mamba_head_dim + 2 * groups * self.d_state

    def matrices(self, tp: Number) -> list[Matrix]:
        """One GPU's matrices, apart from the routed experts and the embedding."""
        hidden, up, heads = self.hidden, 1 + self.is_gated, self.heads // tp
        if self.is_latent:
            attention = [
                ("latent down", QUERY_LATENT + KV_LATENT + ROPE_WIDTH, hidden),
                ("query up", heads * (HEAD_WIDTH + ROPE_WIDTH), QUERY_LATENT),
                ("key-value up", heads * 2 * HEAD_WIDTH, KV_LATENT),
            ]
        else:
            attention = [("QKV", (heads + 2 * self.local_kv_heads(tp)) * self.head_dim, hidden)]
        attention.append(("attention output", hidden, heads * self.head_dim))
        inner = self.mamba_heads // tp * self.mamba_head_dim
        mamba_in = inner + self.mamba_channels(tp) + self.mamba_heads // tp
        shared = self.moe_layers * (self.shared_width > 0)
        narrowed = self.moe_layers * (self.expert_input != hidden)
        found = [
            *(Matrix(name, "projections", self.attention_layers, n, k) for name, n, k in attention),
            Matrix("Mamba2 input", "projections", self.mamba_layers, mamba_in, hidden),
            Matrix("Mamba2 output", "projections", self.mamba_layers, hidden, inner),
            Matrix("MLP up", "MLP", self.mlp_layers, up * self.mlp_width // tp, hidden),
            Matrix("MLP down", "MLP", self.mlp_layers, hidden, self.mlp_width // tp),
            Matrix("router", "MoE", self.moe_layers, self.experts, hidden, quantised=False),
            Matrix("shared expert up", "MoE", shared, up * self.shared_width // tp, hidden),
            Matrix("shared expert down", "MoE", shared, hidden, self.shared_width // tp),
            Matrix("expert input", "MoE", narrowed, self.expert_input, hidden),
            Matrix("expert output", "MoE", narrowed, hidden, self.expert_input),
            Matrix("output head", "output head", 1, -(-self.vocabulary // tp), hidden, quantised=False),
        ]
        return [one for one in found if one.layers]

    def objection(self, split: Split) -> str:
        """Why this model cannot be split so, with the way out; empty if it can."""
        tp, ep, dp = split
        if not self.moe_layers and ep > 1:
            return f"ep={ep} cannot run: {self.name} has no experts. Use ep=1."
        if not self.moe_layers and dp > 1:
            return f"dp={dp} would make separate copies of {self.name}, which has no experts. Use dp=1."
        if split.gpus % ep:
            return f"ep={ep} does not divide the {split.gpus} GPUs of tp={tp} × dp={dp}. Use an ep that does."
        shared = [
            ("tp", tp, self.heads, "attention heads"),
            ("tp", tp, self.mamba_heads, "Mamba2 heads"),
            ("tp", tp, self.mlp_width, "columns of the MLP"),
            ("tp", tp, self.shared_width, "columns of the shared expert"),
            ("ep", ep, self.experts, "experts"),
            ("tp × dp / ep", split.gpus // ep, self.expert_width, "columns of an expert"),
        ]
        copied = [(self.kv_heads, "KV heads"), (self.n_groups, "Mamba2 groups")]
        shared += [("tp", tp, total, what) for total, what in copied if total and tp % total]
        for name, parts, total, what in shared:
            if total % parts:
                return f"{name}={parts} does not divide the {total} {what} of {self.name}. Use one that does."
        return ""
