import pandas as pd

import kernelscale as ks
from kernelscale.kernels import recognise

SHAPE = {"num_tokens": 10, "hidden_size": 4096, "hc_mult": 4}


def test_pre_by_hand(work):
    """At each of two sites, 4 streams give 24 mixing weights, and are then added up into one."""
    flops, traffic = work("mhc_module", **SHAPE, op_name="pre")
    assert flops == 2 * 10 * 2 * (4 * 4096) * (24 + 1)
    assert traffic == 2 * 10 * 4096 * (4 + 1) * 2


def test_post_by_hand(work):
    """Each of 4 new streams mixes the 4 old ones and the block's output."""
    flops, traffic = work("mhc_module", **SHAPE, op_name="post", num_sites=1)
    assert flops == 10 * 2 * (4 * 4096) * (4 + 1)
    assert traffic == 10 * 4096 * (4 + 1 + 4) * 2


def test_its_columns_mark_it():
    assert recognise(ks.load(pd.DataFrame([SHAPE | {"latency": 0.02}]))).name == "mhc_module"
