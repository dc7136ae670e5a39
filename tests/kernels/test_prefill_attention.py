import numpy as np
import pytest

SHAPE = {"batch_size": 2, "isl": 100, "num_heads": 16, "num_key_value_heads": 2, "head_dim": 128}


@pytest.mark.parametrize(
    ("attention", "cache", "traffic"),
    [
        # 200 tokens read 819,200 bytes of queries and 204,800 of keys and values; then output, then cache.
        ("float16", "float16", 1_024_000 + 819_200 + 204_800),
        ("float16", "fp8", 1_024_000 + 819_200 + 102_400),
        ("fp8", "fp8", 1_024_000 + 409_600 + 102_400),
    ],
)
def test_work_by_hand(work, attention, cache, traffic):
    """Each of 32 heads has 5,050 causal pairs, and a pair costs two products of length 128."""
    found = work("prefill_attention", **SHAPE, attn_dtype=attention, kv_cache_dtype=cache)
    assert found == (82_739_200, traffic)


@pytest.mark.parametrize("window", [1, 30, 100, 500])
def test_a_window_counts_the_pairs_inside_its_mask(work, window):
    lag = np.subtract.outer(np.arange(100), np.arange(100))
    pairs = np.count_nonzero((lag >= 0) & (lag < window))
    assert work("prefill_attention", **SHAPE, window_size=window)[0] == 32 * pairs * 512
