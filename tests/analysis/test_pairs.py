import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.analysis.pairs import paired

WIDE, NARROW = {"bmm_dtype": "bf16"}, {"bmm_dtype": "fp8"}
ROWS = pd.DataFrame(
    [("a", "float16", 1, 2.0), ("b", "fp8", 1, 3.0), ("c", "fp8", 1, 1.0), ("a", "float16", 2, 5.0)],
    columns=["kernel_source", "bmm_dtype", "num_tokens", "latency"],
).assign(num_heads=8)


def test_the_fastest_kernel_counts_and_lone_shapes_are_left_out():
    assert paired(ROWS, WIDE, NARROW).to_dict("records") == [
        {"num_tokens": 1, "num_heads": 8, "first_ms": 2.0, "second_ms": 1.0, "ratio": 0.5}
    ]


def test_kernels_can_be_compared():
    assert paired(ROWS, {"kernel_source": "c"}, {"kernel_source": "b"}).ratio.tolist() == [3.0]


def test_an_absent_value_gives_no_pairs_and_an_absent_column_is_refused():
    assert paired(ROWS, WIDE, {"bmm_dtype": "nvfp4"}).empty
    with pytest.raises(ks.KernelscaleError, match="Did you mean 'bmm_dtype'"):
        paired(ROWS, {"bmm_type": "bf16"}, NARROW)
