"""Attention that reads every kept token: with keys and values for each head, or with one latent for all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelscale.dtypes import precision
from kernelscale.kernels.base import Number
from kernelscale.serving.layers.base import Deployment, Division, Layer, Matrix, sliced, sliced_or_copied
from kernelscale.serving.precision import WIDE, Dtypes
from kernelscale.serving.step import Call, Split, Step


def attend(name: str, family: str, step: Step, shape: dict[str, Any]) -> Iterator[Call]:
    """A step's calls of a pair of families, whose `name` and `family` have {} in place of the phase."""
    for calls, batch, length in step.prefills():
        sizes = {"batch_size": batch, "isl": length}
        yield Call(name.format("prefill"), "attention", family.format("prefill"), calls, shape | sizes)
    for calls, batch, length in step.decodes():
        sizes = {"batch_size": batch, "step": length}
        yield Call(name.format("decode"), "attention", family.format("decode"), calls, shape | sizes)


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """Multi-head or grouped-query attention."""

    kind = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    has_qk_norm: bool = False

    def local_kv_heads(self, split: Split) -> Number:
        """KV heads on one GPU. With fewer heads than GPUs, each head is copied."""
        return np.maximum(self.kv_heads // split.tp, 1)

    def matrices(self, split: Split) -> list[Matrix]:
        queries = self.heads // split.tp * self.head_dim
        keys = self.local_kv_heads(split) * self.head_dim
        return [
            Matrix("QKV", ("q_proj", "k_proj", "v_proj"), queries + 2 * keys, self.hidden),
            Matrix("attention output", ("o_proj",), self.hidden, queries),
        ]

    def divisions(self, split: Split) -> list[Division]:
        return [
            sliced(split, self.heads, "attention heads"),
            sliced_or_copied(split, self.kv_heads, "KV heads"),
        ]

    def token_bytes(self, split: Split, dtypes: Dtypes) -> Number:
        return 2 * self.local_kv_heads(split) * self.head_dim * precision(dtypes.cache).stored_bytes

    def kernels(self, step: Step, on: Deployment) -> Iterator[Call]:
        yield from super().kernels(step, on)
        shape = {
            "kv_cache_dtype": on.dtypes.cache,
            "num_heads": self.heads // on.split.tp,
            "num_key_value_heads": self.local_kv_heads(on.split),
            "head_dim": self.head_dim,
        }
        yield from attend("{} attention", "{}_attention", step, shape)

    def elementwise(self, on: Deployment) -> list[Number]:
        rotated = 2 * (self.heads // on.split.tp + self.local_kv_heads(on.split)) * self.head_dim
        norm = [rotated] if self.has_qk_norm else []
        return [*super().elementwise(on), *norm, rotated]


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Layer):
    """Multi-head latent attention (MLA). The defaults are DeepSeek-V3's widths, which the tables time."""

    kind = "latent attention"

    heads: int
    query_rank: int = 1536
    kv_rank: int = 512
    nope_dim: int = 128
    rope_dim: int = 64
    value_dim: int = 128

    def matrices(self, split: Split) -> list[Matrix]:
        heads = self.heads // split.tp
        latents = self.query_rank + self.kv_rank + self.rope_dim
        return [
            Matrix("latent down", ("q_a_proj", "kv_a_proj_with_mqa"), latents, self.hidden),
            Matrix("query up", ("q_b_proj",), heads * (self.nope_dim + self.rope_dim), self.query_rank),
            Matrix("key-value up", ("kv_b_proj",), heads * (self.nope_dim + self.value_dim), self.kv_rank),
            Matrix("attention output", ("o_proj",), self.hidden, heads * self.value_dim),
        ]

    def divisions(self, split: Split) -> list[Division]:
        return [sliced(split, self.heads, "attention heads")]

    def token_bytes(self, split: Split, dtypes: Dtypes) -> Number:
        # Every head reads the same latent, so slicing the heads does not shrink it.
        return (self.kv_rank + self.rope_dim) * precision(dtypes.cache).stored_bytes

    def is_module(self, on: Deployment) -> bool:
        """Whether the stack timed the kernel only together with its projections."""
        return "mla_decode_module" in on.families and "mla_decode_kernel" not in on.families

    def kernels(self, step: Step, on: Deployment) -> Iterator[Call]:
        heads, matrices = self.heads // on.split.tp, self.matrices(on.split)
        shape = {"kv_cache_dtype": on.dtypes.cache, "num_heads": heads}
        if self.is_module(on):
            shape["gemm_type"] = self.dtype(matrices[-1], on.dtypes)
            yield from attend("MLA {} with projections", "mla_{}_module", step, shape)
            return
        for matrix in matrices:
            # Decoding absorbs this matrix into the two small products below.
            rows = step.prompt_tokens if matrix.name == "key-value up" else step.tokens
            yield self.gemm(matrix, rows, on.dtypes)
        yield from attend("MLA {}", "mla_{}_kernel", step, shape)
        for calls, batch, _ in step.decodes():
            for name, op_name in (("query absorption", "mla_gen_pre"), ("value expansion", "mla_gen_post")):
                shape = {"op_name": op_name, "bmm_dtype": WIDE, "num_tokens": batch, "num_heads": heads}
                yield Call(f"MLA {name}", "projections", "mla_bmm", calls, shape)

    def elementwise(self, on: Deployment) -> list[Number]:
        norms = [] if self.is_module(on) else [2 * (self.query_rank + self.kv_rank)]
        return [*super().elementwise(on), *norms]
