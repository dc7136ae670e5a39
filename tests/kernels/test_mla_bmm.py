import pytest

import kernelscale as ks


@pytest.mark.parametrize(("dtype", "weight_bytes"), [("float16", 2_097_152), ("fp8", 1_048_576)])
def test_work_by_hand(work, dtype, weight_bytes):
    """16 heads each multiply 10 x 128 by 128 x 512. Inputs take 40,960 bytes and outputs 163,840."""
    found = work("mla_bmm", num_tokens=10, num_heads=16, bmm_dtype=dtype)
    assert found == (20_971_520, weight_bytes + 40_960 + 163_840)


@pytest.mark.usefixtures("collection")
def test_the_law_foresees_the_step_where_the_tensors_outgrow_the_l2_cache():
    table = ks.load("l40s/sglang/0.5.14/mla_bmm").query("bmm_dtype == 'bfloat16' and num_heads >= 16")
    tensor_mib = table.num_tokens * table.num_heads * 1280 / 2**20
    large = table[tensor_mib > 200]
    answers = ks.fit(table[tensor_mib < 50], calibrate=False).predict(large, warn=False)
    assert (answers.latency_ms / large.latency).median() == pytest.approx(1, abs=0.35)
