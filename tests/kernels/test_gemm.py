import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import recognise
from kernelscale.kernels.gemm import TILE, padded_rows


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


def test_padding_steps_below_a_thousand_rows_and_ramps_above():
    assert padded_rows(np.array([1, 256, 257, 2048])).tolist() == [TILE, 256, 256 + TILE, 2048]
    rows = np.arange(1000, 20_000)
    padded = padded_rows(rows)
    assert (padded >= rows).all()
    assert 1 <= (padded[1:] / padded[:-1]).min() < (padded[1:] / padded[:-1]).max() < 1.03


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
