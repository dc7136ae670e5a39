from functools import partial

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.experiments.edges import edge_folds, without_steps
from kernelscale.holdouts import fit_and_predict, predict_fold
from kernelscale.kernels import recognise
from kernelscale.kernels.gemm import padded_rows


@pytest.mark.parametrize(
    ("gemm_dtype", "weight_bytes"),
    [
        ("bfloat16", 400_000),
        ("fp8", 200_000),
        ("fp8_block", 200_000),
        ("int4_wo", 100_000),
        ("nvfp4", 100_000),
    ],
)
def test_work_by_hand(work, gemm_dtype, weight_bytes):
    """Ten tokens through 200,000 weights. Tokens come and go in 16 bits, and padding is not work."""
    found = work("gemm", m=10, k=1000, n=200, gemm_dtype=gemm_dtype)
    assert found == (4_000_000, weight_bytes + 20_000 + 4_000)


def test_rows_are_padded_to_whole_tiles_at_every_size():
    rows = np.arange(1, 20_000)
    for tile in (64, 128, 256):
        padded = padded_rows(rows, tile)
        assert ((padded >= rows) & (padded < rows + tile)).all()
        assert (padded[rows > tile / 2] % tile == 0).all()


def planted(device="NVIDIA H200"):
    """A kernel with tiles of 128 by 128, each wave of which takes the same time on 132 multiprocessors."""
    sizes = [1, 16, 64, *range(128, 2049, 128)]
    shapes = pd.MultiIndex.from_product([sizes, [4096, 6144, 8192, 12288], [4096, 8192]], names=list("mnk"))
    shapes = shapes.to_frame(index=False)
    return shapes.assign(latency=wave_ms(shapes), device=device, gemm_dtype="bfloat16")


def wave_ms(shapes):
    waves = np.ceil(np.ceil(shapes.m / 128) * np.ceil(shapes.n / 128) / 132)
    return 0.004 + waves * 2 * 128**2 * shapes.k * 132 / 7e11


def test_one_token_past_a_full_wave_costs_another_wave_though_no_such_size_was_measured():
    shapes = pd.DataFrame({"m": [512, 513, 1024, 1025], "n": 4096, "k": 8192})
    estimates_ms = ks.fit(planted(), calibrate=False).predict(shapes).latency_ms
    np.testing.assert_allclose(estimates_ms, wave_ms(shapes), rtol=0.15)
    assert estimates_ms[1] > 1.6 * estimates_ms[0]


def test_on_an_unknown_gpu_the_law_has_no_waves_and_still_compares_with_a_known_one():
    unknown = planted("Acme X1")
    assert "last_wave" not in ks.fit(unknown, calibrate=False).summary().coefficients.term.tolist()
    for old, new in ((planted(), unknown), (unknown, planted())):
        assert ks.compare(old, new).coefficients.effect.between(0.9, 1.1).all()


@pytest.mark.usefixtures("collection")
def test_held_out_sizes_just_past_a_tile_are_estimated_far_better_than_without_steps():
    table = ks.load("h200_sxm/vllm/0.24.0/gemm").query(
        "gemm_dtype == 'fp8' and n >= 4096 and k in (4096, 8192)"
    )
    hidden = edge_folds(table)["edges"][0]
    ours, smooth = (
        predict_fold(table, hidden, method).error.abs().mean()
        for method in (partial(fit_and_predict, calibrate=False), without_steps)
    )
    assert ours < smooth / 2


@pytest.mark.parametrize(
    "text",
    [
        (
            "framework,version,device,op_name,kernel_source,gemm_dtype,m,n,k,latency\n"
            "VLLM,0.24.0,NVIDIA H200,gemm,torch.nn.functional.linear,bfloat16,1,32,64,0.002\n"
        ),
        "M;N;K;Latency (us)\n1;32;64;2\n",
    ],
)
def test_upstreams_and_hand_made_tables_are_recognised(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    table = ks.load(tmp_path / "t.csv")
    assert recognise(table).name == "gemm"
    assert table[["m", "n", "k", "latency"]].to_numpy().tolist() == [[1, 32, 64, 0.002]]


def test_refusals():
    with pytest.raises(ks.KernelscaleError, match="1 or more"):
        ks.load(pd.DataFrame({"m": [0], "n": 32, "k": 64, "latency": 0.002}))
    with pytest.raises(ks.KernelscaleError, match="gemm, also needs k"):
        ks.load(pd.DataFrame({"m": [1], "n": 32, "latency": 0.002}))
