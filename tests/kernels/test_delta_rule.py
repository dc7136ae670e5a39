import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import recognise

# Qwen3.5-35B-A3B: 2,048 key and 4,096 value channels, so 8,192 are convolved, and a state of 524,288 values.
QWEN = {"num_k_heads": 16, "head_k_dim": 128, "num_v_heads": 32, "head_v_dim": 128, "d_conv": 4}
STATE = 524_288
# Of one token and head: five products with its chunk of 64, and three with the state.
CHUNK_FLOPS = 32 * (5 * 2 * 64 * 128 + 3 * 2 * 128 * 128)
TOKEN_BYTES = 2 * (2048 + 2048 + 4096 + 4096 + 32)  # query, key, value, output and gate


@pytest.mark.parametrize(
    ("phase", "kernel", "length", "flops", "traffic"),
    [
        ("context", "causal_conv1d_fn", 512, 1024 * 8192 * 4 * 2, (1024 + 2 * 3) * 8192 * 2 * 2),
        (
            "context",
            "chunk_gated_delta_rule",
            512,
            1024 * CHUNK_FLOPS,
            1024 * TOKEN_BYTES + 2 * STATE * 4 * 2,
        ),
        ("context", "any_new_name", 8, 128 * CHUNK_FLOPS, 16 * TOKEN_BYTES + 2 * STATE * 4 * 2),  # padded
        ("generation", "causal_conv1d_update", 1, 2 * 8192 * 4 * 2, 2 * 8192 * 4 * 2 * 2),
        ("generation", "any_new_name", 1, 2 * STATE * 7, 2 * TOKEN_BYTES + 2 * STATE * 4 * 2),
        ("verify", "any_new_name", 4, 8 * STATE * 7, 8 * TOKEN_BYTES + 2 * STATE * 4 * (1 + 4)),
    ],
)
def test_work_of_two_sequences_by_hand(work, phase, kernel, length, flops, traffic):
    counted = work("gdn", **QWEN, phase=phase, kernel_source=kernel, batch_size=2, seq_len=length)
    assert counted == pytest.approx((flops, traffic))


def test_kda_reads_a_gate_for_each_key_channel(work):
    shape = QWEN | {"phase": "generation", "kernel_source": "recurrent", "batch_size": 1}
    assert work("kda", **shape)[1] - work("gdn", **shape)[1] == 2 * 32 * 127


@pytest.mark.parametrize(
    ("labels", "family"),
    [
        ({}, "gdn"),
        ({"op_name": "gdn", "kernel_source": "shared_kda_kernel"}, "gdn"),
        ({"op_name": "kda", "kernel_source": "causal_conv1d_update"}, "kda"),
        ({"kernel_source": "flashkda_fwd"}, "kda"),
    ],
)
def test_the_two_are_told_apart_by_their_labels(labels, family):
    assert recognise(pd.DataFrame([QWEN | labels | {"batch_size": 1, "seq_len": 1}])).name == family


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"phase": "training"}, "give the phase"),
        ({"seq_len": 2}, "one token per sequence"),
        ({"num_k_heads": 5}, "same number of value heads"),
    ],
)
def test_shapes_that_cannot_run_are_refused(work, change, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        work("gdn", **QWEN | {"phase": "generation", "batch_size": 1, "seq_len": 1} | change)


@pytest.mark.usefixtures("collection")
def test_new_kernel_names_fit_as_the_old_ones_do():
    table = ks.load("h200_sxm/sglang/0.5.16/kda").query("num_v_heads == 24")
    renamed = table.assign(
        kernel_source=table.kernel_source.map(lambda name: "conv" if "conv" in name else "x")
    )
    old, new = (ks.fit(rows, calibrate=False).details(rows).law_ms for rows in (table, renamed))
    assert new.tolist() == pytest.approx(old.tolist())


@pytest.mark.usefixtures("collection")
def test_a_convolution_of_the_keys_alone_is_possible_and_blind_to_value_heads():
    table = ks.load("h200_sxm/trtllm/1.3.0rc20/gdn")
    assert "impossible" not in set(ks.audit(table).check)
    rows = table.query("kernel_source == 'causal_conv1d_fn'").drop_duplicates(
        ["batch_size", "seq_len", *QWEN]
    )
    model = ks.fit(rows, calibrate=False)
    shape = QWEN | {"batch_size": 1, "seq_len": 8192}
    keys_alone = model.estimate(**shape).latency_ms
    whole = model.estimate(**shape | {"num_k_heads": 64, "num_v_heads": 64}).latency_ms
    assert 3 < whole / keys_alone < 4.4
    assert model.estimate(**shape | {"num_v_heads": 64}).latency_ms == pytest.approx(keys_alone, rel=0.05)
