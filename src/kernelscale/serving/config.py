"""Read a Hugging Face `config.json`. What cannot be described exactly is refused."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from kernelscale.errors import KernelscaleError, choices
from kernelscale.files import PathLike, read_bytes
from kernelscale.serving.architecture import Model
from kernelscale.serving.checkpoint import read_precision
from kernelscale.tables.collection import data_folder, has_collection

ModelSource = Model | Mapping[str, Any] | PathLike
DENSE, LATENT = ("llama", "mistral", "qwen2", "qwen3"), ("deepseek_v3", "kimi_k2")
MODEL_TYPES = (*DENSE, "mixtral", "qwen3_moe", "minimax_m2", *LATENT, "nemotron_h")
_LATENT_WIDTHS = {
    "hidden_size": 7168, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
}  # fmt: skip
_HYBRID_LAYERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_MAX_BYTES = 16_000_000
_MAX_VALUE = 2**24  # keeps every product of sizes within 64 bits


class _Config(dict[str, Any]):
    def whole(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """The value under the first of `keys` that has one."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if key is None:
            if default is None:
                raise KernelscaleError(f"it lacks {keys[0]}. Use the model's complete config.json.")
            return default
        if type(self[key]) is not int or not least <= self[key] <= _MAX_VALUE:
            raise KernelscaleError(f"{key}={self[key]!r:.60} is no whole number from {least} to 2^24.")
        return int(self[key])


def read_model(source: ModelSource) -> Model:
    """Read a `config.json`, its folder, its content, or a name in the collection such as "Qwen/Qwen3-32B".

    >>> llama = read_model({
    ...     "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    ...     "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
    ... })
    >>> round(llama.parameters / 1e9, 2), llama.head_dim, llama.dtype
    (8.03, 128, 'bfloat16')
    """
    if isinstance(source, Model):
        return source
    side = None
    if isinstance(source, Mapping):
        config, name, where = _Config(source), "the model", "this config"
    else:
        path, where = find_config(source), repr(os.fspath(source))
        config = _Config(_read_json(path))
        stem = re.sub(r"_?config$", "", path.stem)
        name = stem.rpartition("--")[2] or path.resolve().parent.name
        beside = path.with_name(path.name.replace("config.json", "hf_quant_config.json"))
        if beside != path and beside.is_file() and not config.get("quantization_config"):
            side = _read_json(beside)
    try:
        return _with_precision(_describe(config, name), config, side)
    except KernelscaleError as error:
        raise KernelscaleError(f"Cannot use {where}: {error}") from None


def _with_precision(model: Model, config: Mapping[str, Any], side: Mapping[str, Any] | None) -> Model:
    precision = read_precision(config, side)
    is_mixed = len(model.weights_by_dtype(precision)) > 1
    return replace(model, dtype=precision.dense, precision=precision, is_mixed=is_mixed)


def find_config(source: PathLike) -> Path:
    """The file behind a path, a folder or a name. A name may leave out its owner."""
    if not isinstance(source, str | os.PathLike):
        raise KernelscaleError(f"Cannot read a model from {source!r:.60}. Give a path, a name or a dict.")
    given = os.fspath(source)
    if os.path.exists(path := os.path.expanduser(given)):  # noqa: PTH110, PTH111 (these never raise)
        return Path(path, "config.json") if Path(path).is_dir() else Path(path)
    files = sorted(data_folder().parents[1].glob("model_configs/*_config.json")) if has_collection() else []
    shipped = {f.name.removesuffix("_config.json").replace("--", "/"): f for f in files}
    shipped = {name: file for name, file in shipped.items() if not name.endswith("_hf_quant")}
    for name, file in shipped.items():
        if _plain(given) in (_plain(name), _plain(name).partition("/")[2]):
            return file
    near = get_close_matches(given, shipped, n=4, cutoff=0.4)
    hint = f" Its nearest names are {', '.join(near)}." if near else ""
    known = f"the collection has no such model.{hint}" if shipped else "names need the collection."
    raise KernelscaleError(f"There is no file {given!r}, and {known} Give the path of a config.json.")


def _plain(name: str) -> str:
    return name.lower().replace("--", "/").replace("meta-llama-", "llama-")  # the models were renamed


def _read_json(path: Path) -> dict[str, Any]:
    stored = read_bytes(path, _MAX_BYTES, "a config.json")
    try:
        content = json.loads(stored)
    except (ValueError, RecursionError) as error:
        raise KernelscaleError(f"{path} is not JSON ({error}). Name the model's config.json.") from None
    if not isinstance(content, dict):
        raise KernelscaleError(f"{path} holds no JSON object. Name the model's config.json.")
    return content


def _describe(c: _Config, name: str) -> Model:
    kind = c.get("model_type")
    if kind not in MODEL_TYPES:
        raise KernelscaleError(f"model_type={kind!r:.60} is not supported. {choices(kind, MODEL_TYPES)}")
    if c.get("sliding_window") and c.get("use_sliding_window", True):
        raise KernelscaleError(
            f"sliding_window={c['sliding_window']!r:.60} is not supported. "
            "For sequences shorter than the window, set it to null."
        )
    hidden, heads = c.whole("hidden_size"), c.whole("num_attention_heads")
    fields: dict[str, Any] = _count_layers(c, kind)
    fields |= {
        "kv_heads": c.whole("num_key_value_heads", default=heads),
        "head_dim": c.whole("head_dim", "attention_head_dim", default=max(hidden // heads, 1)),
    }
    if kind in LATENT:
        for key, width in _LATENT_WIDTHS.items():
            if c.get(key) != width:
                raise KernelscaleError(
                    f"{key}={c.get(key)!r:.60} is not supported: latent attention was measured with {width}."
                )
        fields |= {"is_latent": True, "kv_heads": 1, "head_dim": 128}
    if heads % fields["kv_heads"]:
        raise KernelscaleError(f"its {fields['kv_heads']} KV heads do not divide its {heads} heads.")
    if fields["mlp_layers"]:
        fields["mlp_width"] = c.whole("intermediate_size")
    return Model(
        name=name,
        dtype="bfloat16",
        model_type=kind,
        hidden=hidden,
        heads=heads,
        vocabulary=c.whole("vocab_size"),
        max_tokens=c.whole("max_position_embeddings", default=_MAX_VALUE),
        is_tied=bool(c.get("tie_word_embeddings")),
        is_gated=kind != "nemotron_h",
        has_qk_norm=kind.startswith("qwen3") or bool(c.get("use_qk_norm")),
        **fields,
        **(_experts(c) if fields["moe_layers"] else {}),
        **(_mamba(c) if fields.get("mamba_layers") else {}),
    )


def _count_layers(c: _Config, kind: str) -> dict[str, Any]:
    if kind == "nemotron_h":
        pattern = c.get("hybrid_override_pattern") or c.get("layers_block_type")
        if not pattern or not isinstance(pattern, str | list):
            raise KernelscaleError("it lacks hybrid_override_pattern. Use the model's complete config.json.")
        names = [_HYBRID_LAYERS.get(str(one), str(one)) for one in pattern]
        if unknown := set(names) - set(_HYBRID_LAYERS.values()):
            raise KernelscaleError(f"a layer of type {min(unknown)!r:.60} is not supported.")
        return {f"{name}_layers": names.count(name) for name in _HYBRID_LAYERS.values()}
    blocks = c.whole("num_hidden_layers")
    if kind in LATENT:
        first, every = (
            c.whole("first_k_dense_replace", default=0, least=0),
            c.whole("moe_layer_freq", default=1),
        )
        moe = sum(block % every == 0 for block in range(first, blocks))
    else:
        every, dense = c.whole("decoder_sparse_step", default=1), c.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise KernelscaleError(f"mlp_only_layers={dense!r:.60} is no list of layer numbers.")
        moe = 0 if kind in DENSE else sum(block not in dense for block in range(every - 1, blocks, every))
    return {"attention_layers": blocks, "mlp_layers": blocks - moe, "moe_layers": moe}


def _experts(c: _Config) -> dict[str, Any]:
    experts = c.whole("num_experts", "num_local_experts", "n_routed_experts")
    topk, width = c.whole("num_experts_per_tok"), c.whole("moe_intermediate_size", "intermediate_size")
    if topk > experts:
        raise KernelscaleError(f"num_experts_per_tok={topk} is more than its {experts} experts.")
    shared = c.whole("n_shared_experts", default=0, least=0) * width
    keys = ("moe_shared_expert_intermediate_size", "shared_intermediate_size")
    return {
        "experts": experts,
        "topk": topk,
        "expert_width": width,
        "expert_input": c.whole("moe_latent_size", "hidden_size"),
        "shared_width": c.whole(*keys, default=shared, least=0),
    }


def _mamba(c: _Config) -> dict[str, Any]:
    keys = {
        "mamba_heads": "mamba_num_heads", "mamba_head_dim": "mamba_head_dim", "d_state": "ssm_state_size",
        "n_groups": "n_groups", "d_conv": "conv_kernel", "chunk_size": "chunk_size",
    }  # fmt: skip
    state_bytes = 4 if c.get("mamba_ssm_cache_dtype") == "float32" else 2
    return {field: c.whole(key) for field, key in keys.items()} | {"state_bytes": state_bytes}
