import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import recognise

SHAPE = {"batch_size": 4, "step": 999, "num_heads": 16, "num_key_value_heads": 2, "head_dim": 128}
UPSTREAM = {
    "framework": "TRTLLM", "version": "1.3.0", "device": "NVIDIA H200", "op_name": "generation_attention",
    "kernel_source": "torch_flow", "isl": 1, "beam_width": 1, "attn_dtype": "bfloat16",
    "kv_cache_dtype": "fp8",
}  # fmt: skip
QUERIES_AND_OUTPUTS = 32_768  # 4 sequences x 16 heads x 128 x 2 bytes, in and out


@pytest.mark.parametrize(("kv_cache_dtype", "cache_bytes"), [("bfloat16", 4_096_000), ("fp8", 2_048_000)])
def test_work_by_hand(work, kv_cache_dtype, cache_bytes):
    """Four sequences see 1,000 tokens, each with a key and a value in 2 heads of 128."""
    found = work("decode_attention", **SHAPE, kv_cache_dtype=kv_cache_dtype)
    assert found == (32_768_000, cache_bytes + QUERIES_AND_OUTPUTS)


def test_kv_heads_change_the_bytes_and_not_the_arithmetic(work):
    found = work("decode_attention", **SHAPE | {"num_key_value_heads": 16})
    assert found == (32_768_000, 32_768_000 + QUERIES_AND_OUTPUTS)


@pytest.mark.parametrize(("window_size", "seen"), [(0, 1000), (100, 100), (8192, 1000)])
def test_a_window_caps_the_tokens_seen(work, window_size, seen):
    found = work("decode_attention", **SHAPE, window_size=window_size)
    assert found == pytest.approx((32_768 * seen, 4096 * seen + QUERIES_AND_OUTPUTS), rel=1e-3)


@pytest.mark.parametrize(
    ("columns", "family"),
    [
        ({}, "decode_attention"),
        (UPSTREAM, "decode_attention"),
        (UPSTREAM | {"window_size": 128}, "decode_attention"),
        (UPSTREAM | {"step": 0}, "decode_attention"),
        (UPSTREAM | {"op_name": "context_attention", "isl": 512, "step": 0}, "prefill_attention"),
        ({"isl": 512, "step": 0}, "prefill_attention"),
    ],
)
def test_decode_is_told_from_prefill(columns, family):
    assert recognise(ks.load(pd.DataFrame([SHAPE | columns | {"latency": 0.01}]))).name == family


@pytest.mark.parametrize(
    ("change", "message"), [({"num_key_value_heads": 32}, "num_key_value_heads"), ({"step": -1}, "step")]
)
def test_an_impossible_shape_is_refused(work, change, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        work("decode_attention", **SHAPE | change)
