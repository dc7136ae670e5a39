"""The kernel calls that one GPU makes in one step of a model. All numbers may be arrays."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import KV_LATENT, QUERY_LATENT, Model, Split
from kernelscale.serving.dtypes import WIDE, Dtypes

GROUPS = ("projections", "attention", "Mamba2", "MLP", "MoE", "collectives", "output head", "element-wise")
ELEMENTWISE = "elementwise"  # no table times these; their shape is `kernels` and `bytes`
ROUTING = "power_law_1.01"  # the milder of the two uneven routings that the tables have


class Load(NamedTuple):
    """What one step holds, over all GPUs.

    It takes one of `chunks` equal parts of each of `prompts` prompts of `isl` tokens, and makes one token
    for each of `decodes` sequences with `context` tokens cached.
    """

    prompts: Number = 0
    isl: Number = 1
    chunks: Number = 1
    decodes: Number = 0
    context: Number = 1

    @property
    def tokens(self) -> Number:
        """The rows that pass through each matrix."""
        return self.prompts * -(-self.isl // self.chunks) + self.decodes

    def busiest(self, dp: Number) -> "Load":
        """The share of the busiest of `dp` groups, for which the others wait."""
        return self._replace(prompts=-(-self.prompts // dp), decodes=-(-self.decodes // dp))


class Call(NamedTuple):
    """A kernel that runs `calls` times in a step, with a shape in its family's columns."""

    name: str
    group: str
    family: str
    calls: Number
    shape: dict[str, Any]


def step_calls(model: Model, split: Split, dtypes: Dtypes, load: Load, modules: bool = False) -> list[Call]:
    """Every call of a step. With `modules`, latent attention and its projections are one call."""
    own = load.busiest(split.dp)
    attention = _latent_attention(model, split, dtypes, own, modules) if model.is_latent else None
    calls = [
        *_products(model, split, dtypes, own, modules),
        *(attention or _attention(model, split, dtypes, own)),
        *_mamba(model, split, own),
        *_experts(model, split, dtypes, load),
        *_collectives(model, split, load),
        _elementwise(model, split, own, modules),
    ]
    return sorted((call for call in calls if np.any(call.calls)), key=lambda call: GROUPS.index(call.group))


def _products(model: Model, split: Split, dtypes: Dtypes, own: Load, modules: bool) -> Iterator[Call]:
    for one in model.matrices(split.tp):
        if modules and model.is_latent and one.group == "projections":
            continue
        rows: Number = {
            "output head": own.prompts + own.decodes,  # only a sequence's last token needs logits
            "key-value up": own.tokens - own.decodes,  # decoding absorbs this matrix into two small products
        }.get(one.name, own.tokens)
        shape = {"gemm_dtype": dtypes.dense if one.quantised else WIDE, "m": rows, "n": one.n, "k": one.k}
        yield Call(one.name, one.group, "gemm", one.layers * (rows > 0), shape)


def _phases(layers: int, own: Load) -> tuple[Number, Number]:
    """Calls for prompts and for decoding. A chunk costs its share of a call on the whole prompt."""
    return layers * (own.prompts > 0) / own.chunks, layers * (own.decodes > 0)


def _attention(model: Model, split: Split, dtypes: Dtypes, own: Load) -> Iterator[Call]:
    prefills, decodes = _phases(model.attention_layers, own)
    heads = {
        "kv_cache_dtype": dtypes.cache,
        "num_heads": model.heads // split.tp,
        "num_key_value_heads": model.local_kv_heads(split.tp),
        "head_dim": model.head_dim,
    }
    prefill, decode = (
        {"batch_size": own.prompts, "isl": own.isl},
        {"batch_size": own.decodes, "step": own.context},
    )
    yield Call("prefill attention", "attention", "prefill_attention", prefills, heads | prefill)
    yield Call("decode attention", "attention", "decode_attention", decodes, heads | decode)


def _latent_attention(model: Model, split: Split, dtypes: Dtypes, own: Load, modules: bool) -> Iterator[Call]:
    prefills, decodes = _phases(model.attention_layers, own)
    heads = {"kv_cache_dtype": dtypes.cache, "num_heads": model.heads // split.tp}
    if modules:
        heads["gemm_type"] = dtypes.dense
    kind, words = ("module", " with projections") if modules else ("kernel", "")
    prefill, decode = (
        {"batch_size": own.prompts, "isl": own.isl},
        {"batch_size": own.decodes, "step": own.context},
    )
    yield Call(f"MLA prefill{words}", "attention", f"mla_prefill_{kind}", prefills, heads | prefill)
    yield Call(f"MLA decode{words}", "attention", f"mla_decode_{kind}", decodes, heads | decode)
    for name, op_name in (("MLA query absorption", "mla_gen_pre"), ("MLA value expansion", "mla_gen_post")):
        shape = {
            "op_name": op_name,
            "bmm_dtype": WIDE,
            "num_tokens": own.decodes,
            "num_heads": heads["num_heads"],
        }
        yield Call(name, "projections", "mla_bmm", decodes * (not modules), shape)


def _mamba(model: Model, split: Split, own: Load) -> Iterator[Call]:
    prefills, decodes = _phases(model.mamba_layers, own)
    layer = {
        "nheads": model.mamba_heads // split.tp, "head_dim": model.mamba_head_dim, "d_state": model.d_state,
        "n_groups": np.maximum(model.n_groups // split.tp, 1), "chunk_size": model.chunk_size,
        "d_conv": model.d_conv,
    }  # fmt: skip
    for name, kernel, calls, batch, length in (
        ("Mamba2 convolution", "causal_conv1d_fn", prefills, own.prompts, own.isl),
        ("Mamba2 scan", "mamba_chunk_scan_combined", prefills, own.prompts, own.isl),
        ("Mamba2 convolution update", "causal_conv1d_update", decodes, own.decodes, 1),
        ("Mamba2 state update", "selective_state_update", decodes, own.decodes, 1),
    ):
        shape = {"kernel_source": kernel, "batch_size": batch, "seq_len": length, **layer}
        yield Call(name, "Mamba2", "mamba2", calls, shape)
    # The family counts a 16-bit state, read and written once.
    extra = 2 * (model.state_bytes - 2) * own.decodes * layer["nheads"] * model.mamba_head_dim * model.d_state
    yield Call(
        "Mamba2 32-bit state", "Mamba2", ELEMENTWISE, decodes * (extra > 0), {"kernels": 0, "bytes": extra}
    )


def _experts(model: Model, split: Split, dtypes: Dtypes, load: Load) -> Iterator[Call]:
    shape = {
        "moe_dtype": dtypes.experts, "distribution": ROUTING, "num_tokens": load.tokens,
        "hidden_size": model.expert_input, "inter_size": model.expert_width, "topk": model.topk,
        "num_experts": model.experts, "moe_tp_size": split.gpus // split.ep, "moe_ep_size": split.ep,
    }  # fmt: skip
    yield Call("routed experts", "MoE", "moe", model.moe_layers, shape)


def _collectives(model: Model, split: Split, load: Load) -> Iterator[Call]:
    """Every sliced layer, and the embedding, ends in a sum. With DP, experts gather and scatter instead."""
    own, gathered = load.busiest(split.dp), model.moe_layers * (split.dp > 1)
    sums = (model.layers + 1 - gathered) * (split.tp > 1)
    shape = {"allreduce_dtype": WIDE, "message_size": own.tokens * model.hidden, "num_gpus": split.tp}
    yield Call("all-reduce", "collectives", "custom_allreduce", sums, {"op_name": "all_reduce", **shape})
    logits = (own.prompts + own.decodes) * model.vocabulary
    for name, op_name, calls, size, gpus in (
        ("gather for experts", "all_gather", gathered, load.tokens * model.expert_input, split.gpus),
        ("scatter from experts", "reduce_scatter", gathered, load.tokens * model.expert_input, split.gpus),
        ("gather logits", "all_gather", 1 * (split.tp > 1), logits, split.tp),
    ):
        shape = {"op_name": op_name, "nccl_dtype": "half", "message_size": size, "num_gpus": gpus}
        yield Call(name, "collectives", "nccl", calls, shape)


def _elementwise(model: Model, split: Split, own: Load, modules: bool) -> Call:
    """Each entry is a kernel: how many layers run it, and the 16-bit values that it moves per token."""
    rotated = (model.heads // split.tp + model.local_kv_heads(split.tp)) * model.head_dim
    passes, inner = 2 + model.is_gated, model.mamba_heads // split.tp * model.mamba_head_dim
    kernels = [
        (model.layers + 1, 4 * model.hidden),  # residual sum and norm
        (model.attention_layers * model.has_qk_norm, 2 * rotated),
        (model.attention_layers * (not model.is_latent), 2 * rotated),  # rotary embedding
        (model.attention_layers * (model.is_latent and not modules), 2 * (QUERY_LATENT + KV_LATENT)),  # norms
        (model.mlp_layers, passes * model.mlp_width // split.tp),  # activation
        (model.moe_layers * (model.shared_width > 0), passes * model.shared_width // split.tp),
        (model.moe_layers, 2 * model.experts),  # choosing the top experts
        (model.mamba_layers, 3 * inner),  # gate and norm
    ]
    shape = {
        "kernels": sum(layers for layers, _ in kernels),
        "bytes": 2.0 * own.tokens * sum(layers * values for layers, values in kernels),
    }
    return Call("norms and activations", "element-wise", ELEMENTWISE, 1, shape)
