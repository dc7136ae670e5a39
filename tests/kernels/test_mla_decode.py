import pytest

# Of one head: query up-projection 1,536 x 192, two absorbed products 128 x 512, and output 128 x 7,168.
WEIGHTS = 294_912 + 131_072 + 917_504


@pytest.mark.parametrize("kv_cache_dtype", ["fp8", "float16"])
def test_work_by_hand(work, kv_cache_dtype):
    """Four sequences attend to 1,000 tokens each. The cache holds 16 bits, whatever its label says."""
    flops, traffic = work("mla_decode", batch_size=4, isl=999, num_heads=16, kv_cache_dtype=kv_cache_dtype)
    assert flops == 2 * 4 * 16 * WEIGHTS + 2 * 4000 * 16 * (576 + 512) == 311_230_464
    assert traffic == 16 * WEIGHTS + 4000 * 576 * 2 == 26_103_808


def test_an_empty_cache_still_attends_to_the_new_token(work):
    assert work("mla_decode", batch_size=1, isl=0, num_heads=1) == (2 * WEIGHTS + 2176, WEIGHTS + 1152)
