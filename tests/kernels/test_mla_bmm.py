import pytest


@pytest.mark.parametrize(("dtype", "weight_bytes"), [("float16", 2_097_152), ("fp8", 1_048_576)])
def test_work_by_hand(work, dtype, weight_bytes):
    """16 heads each multiply 10 x 128 by 128 x 512. Inputs take 40,960 bytes and outputs 163,840."""
    found = work("mla_bmm", num_tokens=10, num_heads=16, bmm_dtype=dtype)
    assert found == (20_971_520, weight_bytes + 40_960 + 163_840)
