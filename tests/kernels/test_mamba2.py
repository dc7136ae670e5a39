import pytest

# Nemotron-3 Nano: an inner width of 4,096, so 6,144 convolved channels and a state of 524,288 values.
NANO = {"nheads": 64, "head_dim": 64, "d_state": 128, "n_groups": 8, "chunk_size": 128, "d_conv": 4}
# Of one token: 262,144 to score its chunk, 1,048,576 to mix it, and 2,097,152 to write and read the state.
SCAN_FLOPS = 3_407_872
SCAN_BYTES = 2 * (6144 + 4096 + 64)


@pytest.mark.parametrize(
    ("kernel", "length", "flops", "traffic"),
    [
        ("causal_conv1d_fn", 256, 512 * 6144 * 4 * 2, 512 * 6144 * 2 * 2),
        ("mamba_chunk_scan_combined", 256, 512 * SCAN_FLOPS, 512 * SCAN_BYTES),
        ("mamba_chunk_scan_combined", 8, 256 * SCAN_FLOPS, 16 * SCAN_BYTES),  # padded to one chunk each
        ("causal_conv1d_update", 1, 2 * 6144 * 4 * 2, 2 * 6144 * 4 * 2 * 2),
        ("selective_state_update", 1, 2 * 524_288 * 5, 2 * 524_288 * 2 * 2),
    ],
)
def test_work_of_two_sequences_by_hand(work, kernel, length, flops, traffic):
    found = work("mamba2", **NANO, kernel_source=kernel, batch_size=2, seq_len=length)
    assert found == pytest.approx((flops, traffic))
