import json

import pytest

import kernelscale as ks

# Billions of parameters, in all and per token, as the models are known.
PUBLISHED = {
    "meta-llama/Llama-3.1-8B": (8.03, None),
    "meta-llama/Meta-Llama-3.1-70B": (70.6, None),
    "Qwen3-0.6B": (0.6, None),
    "Qwen/Qwen3-32B": (32.8, None),
    "mistralai/Mixtral-8x7B-v0.1": (46.7, 12.9),
    "Qwen/Qwen3-235B-A22B": (235, 22),
    "MiniMaxAI/MiniMax-M2.5": (229, None),
    "deepseek-ai/DeepSeek-V3": (671, 37),
    "moonshotai/Kimi-K2-Instruct": (1030, 32),
    "nvidia/Nemotron-H-56B-Base-8K": (56, None),
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (31.6, 3.6),
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8": (120, None),
    "nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16": (550, None),
}
needs_collection = pytest.mark.usefixtures("collection")


@needs_collection
@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_match_the_published_ones(name):
    model, (total, active) = ks.read_model(name), PUBLISHED[name]
    assert model.parameters / 1e9 == pytest.approx(total, rel=0.01)
    if active:
        assert model.active_parameters / 1e9 == pytest.approx(active, rel=0.03)


@needs_collection
def test_names_of_other_architectures_and_near_misses_are_refused():
    with pytest.raises(ks.KernelscaleError, match="model_type='gpt_oss' is not supported"):
        ks.read_model("openai/gpt-oss-120b")
    with pytest.raises(ks.KernelscaleError, match="nearest names are Qwen/Qwen3-32B"):
        ks.read_model("Qwen/Qwen3-32")


def test_counts_need_no_collection(sparse, latent):
    assert [round(ks.read_model(config).parameters / 1e9) for config in (sparse, latent)] == [235, 671]


def test_a_folder_a_file_and_a_dict_give_one_model(dense, tmp_path):
    (tmp_path / "mine").mkdir()
    (path := tmp_path / "mine" / "config.json").write_text(json.dumps(dense))
    assert ks.read_model(path) == ks.read_model(str(path.parent))
    assert (ks.read_model(path).name, ks.read_model(path).parameters) == (
        "mine",
        ks.read_model(dense).parameters,
    )


def test_a_quantisation_file_beside_the_config_sets_the_dtype(dense, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(dense))
    scheme = {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", "model.layers.0.self_attn.q_proj"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    model = ks.read_model(tmp_path)
    assert (model.dtype, model.is_mixed) == ("nvfp4", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma4"}, "model_type='gemma4' is not supported"),
        ({"sliding_window": 4096}, "sliding_window=4096"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_hidden_layers": "32"}, "num_hidden_layers='32'"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"model_type": "deepseek_v3"}, "hidden_size=4096 is not supported"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M?"}, "layer of type '\\?'"),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 4}, "more than its 2"),
    ],
)
def test_what_cannot_be_described_is_refused_by_name(dense, change, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        ks.read_model(dense | change)


@pytest.mark.parametrize(
    ("content", "message"), [(b"{", "not JSON"), (b"[]", "no JSON object"), (b"\xff", "not JSON")]
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ks.KernelscaleError, match=message):
        ks.read_model(tmp_path)
