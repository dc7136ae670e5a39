import pytest

import kernelscale as ks
from kernelscale.kernels.mamba2 import PHASES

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


@pytest.mark.parametrize(
    ("new", "known", "length"),
    [
        ("causal_conv1d_fwd_cute", "causal_conv1d_fn", 256),
        ("chunk_state_update", "mamba_chunk_scan_combined", 256),
        ("conv_decode", "causal_conv1d_update", 1),
        ("flashinfer_ssu", "selective_state_update", 1),
    ],
)
def test_a_new_name_does_the_work_of_its_kind(work, new, known, length):
    shape = NANO | {"batch_size": 2, "seq_len": length}
    assert work("mamba2", **shape, kernel_source=new) == work("mamba2", **shape, kernel_source=known)


@pytest.mark.parametrize("names", [[f"{name}_v2" for name in PHASES], list("abcd")])
def test_a_table_with_new_names_fits_and_is_not_called_impossible(names):
    table = ks.load("mamba2")
    table["kernel_source"] = table.kernel_source.map(dict(zip(PHASES, names, strict=True)))
    is_hidden = table.seq_len.isin([32, 2048]) | (table.phase == "generation") & table.batch_size.isin(
        [32, 256]
    )
    hidden = table[is_hidden]

    model = ks.fit(table[~is_hidden], calibrate=False)

    errors = (model.predict(hidden.drop(columns="latency"), warn=False).latency_ms / hidden.latency - 1).abs()
    assert (errors.groupby(hidden.kernel_source).median() < 0.08).all()
    assert "impossible" not in set(ks.audit(table).check)


def test_a_table_that_names_no_kernel_is_refused():
    with pytest.raises(ks.KernelscaleError, match="must name the kernel"):
        ks.fit(ks.load("mamba2").drop(columns="kernel_source"))


def test_a_cost_that_no_row_pays_does_not_explode_where_it_would_apply():
    table = ks.load("mamba2").query("kernel_source == 'causal_conv1d_fn'")
    others = table[~table.seq_len.between(16, 512)].query("seq_len <= 1024")
    answers = ks.fit(table[table.seq_len.between(16, 512)], calibrate=False).predict(others, warn=False)
    assert (answers.latency_ms / others.latency).between(0.5, 2).all()
