import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import Shape, find_family, recognise

SHAPE = {"message_size": 1000, "num_gpus": 4}
STACK = {"framework": "vLLM", "version": "0.24.0", "device": "NVIDIA H200", "op_name": "all_reduce"}


@pytest.mark.parametrize(
    ("family", "labels", "sent_bytes"),
    [
        ("nccl", {"op_name": "all_reduce", "nccl_dtype": "half"}, 3000),
        ("nccl", {"op_name": "all_reduce", "nccl_dtype": "int8"}, 1500),
        ("nccl", {"op_name": "all_gather", "nccl_dtype": "half"}, 1500),
        ("nccl", {"op_name": "reduce_scatter", "nccl_dtype": "half"}, 1500),
        ("nccl", {"op_name": "alltoall", "nccl_dtype": "half"}, 1500),
        ("custom_allreduce", {"op_name": "all_reduce", "allreduce_dtype": "bfloat16"}, 3000),
    ],
)
def test_link_traffic_by_hand(family, labels, sent_bytes):
    """A GPU keeps a quarter of its 1,000 elements and sends the rest; an all-reduce does that twice."""
    assert find_family(family).counts(Shape(**SHAPE, **labels))["link_traffic"] == sent_bytes


def test_work_by_hand(work):
    """Each GPU adds three others' values to its quarter. The message's size is in elements."""
    assert work("custom_allreduce", **SHAPE, allreduce_dtype="bfloat16") == (750, 2000)
    assert work("nccl", **SHAPE, op_name="all_reduce", nccl_dtype="int8") == (750, 1000)


@pytest.mark.parametrize(
    ("columns", "family"),
    [
        ({}, "nccl"),
        ({"op_name": "all_gather", "kernel_source": "NCCL", "nccl_dtype": "half"}, "nccl"),
        (STACK | {"kernel_source": "NCCL", "nccl_dtype": "half"}, "nccl"),
        ({"allreduce_dtype": "bf16"}, "custom_allreduce"),
        (STACK | {"allreduce_dtype": "bfloat16", "backend": "vllm_graph"}, "custom_allreduce"),
        (STACK | {"allreduce_dtype": "bfloat16", "implementation": "oneshot"}, "custom_allreduce"),
    ],
)
def test_upstreams_and_hand_made_tables_are_recognised(columns, family):
    assert recognise(ks.load(pd.DataFrame([SHAPE | columns | {"latency": 0.01}]))).name == family


def test_one_gpu_is_refused(work):
    with pytest.raises(ks.KernelscaleError, match="at least 2 GPUs"):
        work("nccl", message_size=1000, num_gpus=1)


@pytest.mark.usefixtures("collection")
def test_over_pcie_the_interval_reaches_a_count_of_gpus_that_was_not_measured():
    table = ks.load("l40s/nccl/2.27.3/nccl").query("op_name == 'all_reduce' and nccl_dtype == 'half'")
    others = table.query("num_gpus != 4")
    answers = ks.fit(table.query("num_gpus == 4")).predict(others, warn=False)
    assert others.latency.between(answers.low_ms, answers.high_ms).mean() > 0.8
