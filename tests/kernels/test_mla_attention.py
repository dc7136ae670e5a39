import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import recognise

DECODE = {"batch_size": 4, "num_heads": 16, "isl": 1, "step": 999}
PREFILL = {"batch_size": 2, "num_heads": 16, "isl": 100, "step": 0}
KERNEL = {"kernel_source": "default", "mla_dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "tp_size": 1}
MODULE = KERNEL | {"model": "DeepSeek-V3", "architecture": "DeepseekV3ForCausalLM", "gemm_type": "fp8_block"}
WEIGHTS = 16 * 1_343_488 + 7168 * 2112  # 16 heads' own, and the down-projection


@pytest.mark.parametrize(("kv_cache_dtype", "cache_bytes"), [("bfloat16", 4_608_000), ("fp8", 2_304_000)])
def test_decode_kernel_by_hand(work, kv_cache_dtype, cache_bytes):
    """Each head scores 576 values of 4,000 tokens and adds up 512. All heads share one cache."""
    flops, traffic = work("mla_decode_kernel", **DECODE, kv_cache_dtype=kv_cache_dtype)
    assert flops == 2 * 16 * 4000 * (576 + 512) == 139_264_000
    assert traffic == cache_bytes + 4 * 16 * (576 + 512) * 2


def test_prefill_kernel_by_hand(work):
    """100 tokens make 5,050 causal pairs. Queries and keys are 192 wide, values and outputs 128."""
    flops, traffic = work("mla_prefill_kernel", **PREFILL)
    assert flops == 32 * 5050 * 2 * (192 + 128) == 103_424_000
    assert traffic == 32 * 100 * (192 + 192 + 128 + 128) * 2
    with_prefix = work("mla_prefill_kernel", **PREFILL | {"step": 50})[0]
    assert with_prefix - flops == 32 * 100 * 50 * 2 * (192 + 128)


@pytest.mark.parametrize(
    ("kernel", "width", "moved"),
    [("flash_attention", 576 + 512, 576 + 512), ("triton", 576 + 512, 576 + 512), ("trtllm_mla", 320, 640)],
)
def test_a_prefill_kernel_has_the_widths_that_it_was_timed_with(work, kernel, width, moved):
    """In the absorbed form, heads share the key and the value. A module always expands them."""
    flops, traffic = work("mla_prefill_kernel", **PREFILL, kernel_source=kernel)
    assert (flops, traffic) == (32 * 5050 * 2 * width, 32 * 100 * moved * 2)
    assert work("mla_prefill_module", **PREFILL, kernel_source=kernel) == work(
        "mla_prefill_module", **PREFILL
    )


@pytest.mark.usefixtures("collection")
def test_sglang_and_trtllm_reach_alike_rates_on_long_prompts():
    """SGLang's rows take over three times as long, because they do that much more arithmetic."""
    best_rates = []
    for stack in ("sglang/0.5.14", "trtllm/1.3.0rc20"):
        rows = ks.load(f"h200_sxm/{stack}/mla_prefill_kernel").query("kv_cache_dtype == 'bfloat16'")
        best_rates.append((ks.work(rows)["flops"] / rows.latency).max())
    assert best_rates[0] == pytest.approx(best_rates[1], rel=0.2)


@pytest.mark.parametrize(("gemm_type", "width"), [("bfloat16", 2), ("fp8_block", 1)])
@pytest.mark.parametrize(("phase", "shape", "tokens"), [("decode", DECODE, 4), ("prefill", PREFILL, 200)])
def test_a_module_is_its_kernel_and_its_projections(work, phase, shape, tokens, gemm_type, width):
    flops, traffic = work(f"mla_{phase}_kernel", **shape)
    found = work(f"mla_{phase}_module", **shape, gemm_type=gemm_type)
    assert found == (flops + 2 * tokens * WEIGHTS, traffic + WEIGHTS * width)


@pytest.mark.parametrize(
    ("row", "family"),
    [
        (DECODE | KERNEL | {"op_name": "mla_generation"}, "mla_decode_kernel"),
        (DECODE | KERNEL | {"op_name": "generation_mla"}, "mla_decode_kernel"),
        (PREFILL | KERNEL | {"op_name": "mla_context"}, "mla_prefill_kernel"),
        (PREFILL | KERNEL | {"op_name": "context_mla"}, "mla_prefill_kernel"),
        (DECODE | MODULE | {"op_name": "mla_generation_module"}, "mla_decode_module"),
        (PREFILL | MODULE | {"op_name": "mla_context_module"}, "mla_prefill_module"),
        (PREFILL | KERNEL | {"op_name": "mla_generation", "mla_dtype": "fp8_block"}, "mla_decode"),
        (PREFILL | MODULE | {"op_name": "mla_generation", "mla_dtype": "fp8_block"}, "mla_decode"),
        ({"batch_size": 4, "num_heads": 16, "step": 999}, "mla_decode_kernel"),
        ({"batch_size": 4, "num_heads": 16, "step": 999, "gemm_type": "fp8"}, "mla_decode_module"),
        (PREFILL | {"mla_dtype": "bf16"}, "mla_prefill_kernel"),
        ({"batch_size": 4, "num_heads": 16, "isl": 999}, "mla_decode"),
    ],
)
def test_five_families_with_the_same_columns_are_told_apart(row, family):
    assert recognise(ks.load(pd.DataFrame([row | {"latency": 0.1}]))).name == family


@pytest.mark.parametrize(
    "labels",
    [MODULE | {"op_name": "glm5_dsa_attn_module"}, {"op_name": "mla_context", "mla_dtype": "fp8_block"}],
)
def test_another_kernel_with_these_columns_is_refused(labels):
    with pytest.raises(ks.KernelscaleError, match="describe another kernel"):
        ks.load(pd.DataFrame([PREFILL | labels | {"latency": 0.1}]))
