"""What the explorer offers: for each kernel, the size on its axis and the menus that choose a curve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# By hidden_size, inter_size, topk and num_experts.
_MOE_MODELS: dict[tuple[int, ...], str] = {
    (2048, 768, 8, 128): "Qwen3-30B",
    (2880, 2880, 4, 128): "gpt-oss-120b",
    (4096, 1536, 8, 128): "Qwen3-235B",
    (4096, 14336, 2, 8): "Mixtral-8x7B",
    (6144, 2560, 8, 160): "Qwen3-480B",
    (6144, 16384, 2, 8): "Mixtral-8x22B",
    (7168, 2048, 8, 256): "DeepSeek-V3",
    (7168, 2048, 8, 384): "Kimi-K2",
}
_MAMBA2_MODELS: dict[tuple[int, ...], str] = {
    (64, 64, 128, 8, 128): "Nemotron 3 Nano",
    (128, 64, 128, 8, 128): "Nemotron 3 Super",
}
_QWEN3_32B_SPLITS = {(64 // tp, 8 // tp): tp for tp in (1, 2, 4, 8)}
_WORDS = {
    "float16": "16-bit", "bfloat16": "16-bit", "fp8": "FP8", "fp8_block": "FP8, block-scaled",
    "nvfp4": "NVFP4", "int4_wo": "INT4 weights", "w4afp8": "INT4, FP8 inputs",
    "w4a16_mxfp4": "MXFP4 weights", "w4a8_mxfp4_mxfp8": "MXFP4, FP8 inputs",
    "power_law_1.01": "Mild skew (1.01)", "power_law_1.2": "Strong skew (1.2)",
    "fa3": "FlashAttention 3", "flashinfer": "FlashInfer", "trtllm_mla": "TensorRT-LLM MLA",
    "mla_gen_pre": "Before attention", "mla_gen_post": "After attention",
    "causal_conv1d_fn": "Convolution", "mamba_chunk_scan_combined": "Scan",
    "causal_conv1d_update": "Convolution", "selective_state_update": "State update",
}  # fmt: skip


def _word(value: object) -> str:
    return _WORDS.get(str(value), str(value))


class Menu(NamedTuple):
    """One menu. It lists the values that `columns` take together in the table, and the `unmeasured` ones."""

    key: str
    title: str
    columns: tuple[str, ...]
    default: tuple[Any, ...]
    describe: Callable[..., str] = _word
    unmeasured: tuple[tuple[Any, ...], ...] = ()


@dataclass(frozen=True)
class View:
    """The rows of a family's `table` that match `only`, as curves `along` one column; it opens at `size`.

    The collection's tables are large. Only their `fitted` rows are fitted, and only those of them that match
    the query `shown` become curves.
    """

    title: str
    table: str
    along: str
    size: int
    menus: tuple[Menu, ...]
    only: Mapping[str, str] = field(default_factory=dict)
    fitted: Mapping[str, Any] = field(default_factory=dict)
    shown: str = "latency > 0"


def _moe_model(*shape: int) -> str:
    return _MOE_MODELS.get(shape) or "{3} experts of {0} × {1}, top {2}".format(*shape)


def _mamba2_model(*shape: int) -> str:
    return _MAMBA2_MODELS.get(shape) or "{0} heads, state {2}, chunk {4}".format(*shape)


def _split(tp: int, ep: int) -> str:
    return " × ".join(f"{kind}{gpus}" for kind, gpus in (("TP", tp), ("EP", ep)) if gpus > 1) or "One GPU"


def _latent_heads(heads: int) -> str:
    return f"{heads} (DeepSeek-V3 at TP{128 // heads})"


def _attention_heads(heads: int, kv_heads: int) -> str:
    tp = _QWEN3_32B_SPLITS.get((heads, kv_heads))
    described = f"{heads} query, {kv_heads} KV"
    return f"{described} (Qwen3-32B at TP{tp})" if tp else described


def _attention_precision(attention: str, cache: str) -> str:
    return _word(attention) if attention == cache else f"{_word(attention)}, {_word(cache)} cache"


def _weights(outputs: int, inputs: int) -> str:
    return f"{outputs:,} × {inputs:,}"


_MIXED_SPLITS = ((2, 2), (2, 4), (2, 8), (4, 2), (4, 4), (8, 2))
_MAMBA2_MODEL = Menu(
    "model", "Model", ("nheads", "head_dim", "d_state", "n_groups", "chunk_size"), (128, 64, 128, 8, 128),
    _mamba2_model,
)  # fmt: skip
_ATTENTION_MENUS = (
    Menu("heads", "Heads per GPU", ("num_heads", "num_key_value_heads"), (16, 2), _attention_heads),
    Menu("dtype", "Precision", ("attn_dtype", "kv_cache_dtype"), ("float16", "float16"),
         _attention_precision),
)  # fmt: skip
_ATTENTION_ROWS = {
    "head_dim": 128, "window_size": 0, "num_heads": [8, 16, 32, 64], "num_key_value_heads": [1, 2, 4, 8],
}  # fmt: skip
_MOE_ROWS = {
    "hidden_size": [2048, 2880, 4096, 7168], "inter_size": [768, 1536, 2048, 2880],
    "moe_tp_size": [1, 2, 4, 8], "moe_ep_size": [1, 2, 4, 8], "distribution": "power_law_1.01",
}  # fmt: skip

VIEWS = {
    "moe": View("Mixture of experts", "moe", "num_tokens", 256, (
        Menu("model", "Model", ("hidden_size", "inter_size", "topk", "num_experts"), (4096, 1536, 8, 128),
             _moe_model),
        Menu("dtype", "Precision", ("moe_dtype",), ("float16",)),
        Menu("split", "Split", ("moe_tp_size", "moe_ep_size"), (1, 8), _split, _MIXED_SPLITS),
        Menu("routing", "Routing", ("distribution",), ("power_law_1.01",)),
    ), fitted=_MOE_ROWS,
       shown="(num_experts == 128 or hidden_size == 7168) and (moe_tp_size == 1 or moe_ep_size == 1)"),
    "mla_decode": View("MLA decode", "mla_decode", "isl", 4096, (
        Menu("heads", "Heads per GPU", ("num_heads",), (128,), _latent_heads, ((8,),)),
        Menu("batch", "Batch size", ("batch_size",), (32,)),
        Menu("backend", "Backend", ("kernel_source",), ("fa3",)),
    )),
    "mla_bmm": View("MLA batched GEMM", "mla_bmm", "num_tokens", 256, (
        Menu("heads", "Heads per GPU", ("num_heads",), (128,), _latent_heads),
        Menu("dtype", "Precision", ("bmm_dtype",), ("float16",)),
        Menu("product", "GEMM", ("op_name",), ("mla_gen_pre",)),
    ), shown="num_heads in (8, 16, 32, 64, 128)"),
    "prefill_attention": View("Prefill attention", "prefill_attention", "isl", 4096, (
        *_ATTENTION_MENUS,
        Menu("batch", "Batch size", ("batch_size",), (1,)),
    ), fitted=_ATTENTION_ROWS, shown="num_heads == 8 * num_key_value_heads and batch_size <= 16"),
    "decode_attention": View("Decode attention", "decode_attention", "step", 4095, (
        *_ATTENTION_MENUS,
        Menu("batch", "Batch size", ("batch_size",), (32,)),
    ), fitted=_ATTENTION_ROWS,
       shown="num_heads == 8 * num_key_value_heads and batch_size in (1, 8, 32, 64, 128, 256)"),
    "gemm": View("GEMM", "gemm", "m", 256, (
        Menu("weights", "Weights (n × k)", ("n", "k"), (8192, 8192), _weights),
        Menu("dtype", "Precision", ("gemm_dtype",), ("float16",)),
    ), fitted={"n": [1024, 4096, 8192, 16384], "k": [1024, 4096, 8192, 16384]}, shown="k in (4096, 8192)"),
    "mamba2_prefill": View("Mamba2 prefill", "mamba2", "seq_len", 4096, (
        _MAMBA2_MODEL,
        Menu("part", "Part", ("kernel_source",), ("mamba_chunk_scan_combined",)),
        Menu("batch", "Batch size", ("batch_size",), (1,)),
    ), {"phase": "context"}),
    "mamba2_decode": View("Mamba2 decode", "mamba2", "batch_size", 64, (
        _MAMBA2_MODEL,
        Menu("part", "Part", ("kernel_source",), ("selective_state_update",)),
    ), {"phase": "generation"}),
}  # fmt: skip
