import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import kernelscale as ks
from kernelscale.kernels import FAMILIES, Shape, recognise

MODEL = {"num_tokens": 10, "hidden_size": 4096, "topk": 2, "num_experts": 256}
A2A = MODEL | {"ep_size": 4, "node_num": 1, "sms": 0}
DEEPEP = {"num_token": 10, "hidden_size": 4096, "num_topk": 2, "num_experts": 256, "node_num": 1}
SMS = {"dispatch_sms": 20, "combine_sms": 20}


def sent(family, **shape):
    return FAMILIES[family].counts(Shape(**shape))["link_traffic"]


@pytest.mark.parametrize(
    ("backend", "phase", "dtype", "token_bytes"),
    [
        ("deepep_ll", "dispatch", "fp8", 2 * 3 / 4 * 4096),  # two copies, each remote three times in four
        ("deepep_ll", "combine", "fp8", 2 * 3 / 4 * 8192),
        ("deepep_ll", "combine", "fp4", 2 * 3 / 4 * 2048),
        ("deepep_ht", "dispatch", "default", 3 * 7 / 16 * 8192),  # each other GPU is missed 9 times in 16
        ("a_new_alltoall", "dispatch", "bfloat16", 3 * 7 / 16 * 8192),
    ],
)
def test_bytes_sent_by_hand(backend, phase, dtype, token_bytes):
    assert sent("moe_a2a", **A2A, comm_backend=backend, phase=phase, comm_dtype=dtype) == 10 * token_bytes


@pytest.mark.parametrize(
    ("operation", "dtype", "token_bytes"),
    [
        ("prepare", "nvfp4", 16),
        ("dispatch", "nvfp4", 2048 + 256),
        ("dispatch", "fp8", 4096),
        ("combine", "nvfp4", 8192),
        ("combine_low_precision", "nvfp4", 2048 + 256),
    ],
)
def test_bytes_sent_in_a_rack_by_hand(operation, dtype, token_bytes):
    shape = MODEL | {"moe_ep_size": 64, "op_name": f"alltoall_{operation}", "moe_dtype": dtype}
    assert sent("trtllm_alltoall", **shape) == 10 * 2 * 63 / 64 * token_bytes


def test_a_round_trip_by_hand(work):
    assert sent("deepep_ll", **DEEPEP) == 10 * 2 * 7 / 8 * (4096 + 8192)
    assert sent("deepep_normal", **DEEPEP, **SMS) == 10 * 7 * 15 / 64 * (4096 + 8192)
    assert work("deepep_ll", **DEEPEP) == (10 * 2 * 6144, 10 * 3 * 12_288)


@pytest.mark.parametrize(("family", "copies"), [("deepep_ll", 1), ("deepep_normal", 3 / 4)])
def test_only_copies_to_another_node_cross_the_network(family, copies):
    one, two = (FAMILIES[family].counts(Shape(**DEEPEP | SMS | {"node_num": nodes})) for nodes in (1, 2))
    assert one["network_traffic"] == 0
    assert two["network_traffic"] == 9 * 10 * 12_288 * copies


@pytest.mark.parametrize(
    ("columns", "family"),
    [
        (A2A, "moe_a2a"),
        (MODEL | {"moe_ep_size": 4, "op_name": "alltoall_dispatch"}, "trtllm_alltoall"),
        (DEEPEP, "deepep_ll"),
        (DEEPEP | SMS, "deepep_normal"),
        (A2A | {"inter_size": 512, "moe_tp_size": 1, "moe_ep_size": 4}, "moe"),
    ],
)
def test_recognition(columns, family):
    assert recognise(pd.DataFrame([columns])).name == family


@pytest.mark.parametrize("lacking", ["inter_size", "moe_tp_size"])
def test_a_table_of_experts_that_lacks_a_column_is_told_so(lacking):
    table = pd.DataFrame([MODEL | {"inter_size": 512, "moe_tp_size": 1, "moe_ep_size": 4}])
    with pytest.raises(ks.KernelscaleError, match=f"moe, also needs {lacking}"):
        recognise(table.drop(columns=lacking))


@pytest.mark.parametrize(("change", "message"), [({"ep_size": 1}, "2 GPUs"), ({"topk": 300}, "more experts")])
def test_shapes_that_cannot_run_are_refused(work, change, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        work("moe_a2a", **A2A | change)


@pytest.mark.parametrize(
    "times",
    [
        {"transmit_us": 40.5, "notify_us": 9.5, "latency": 50.0},  # as upstream writes it
        {"transmit_us": 30.5, "notify_us": 9.5, "latency": 50.0},
        {"transmit_us": 40.5, "notify_us": 9.5, "latency": 0.05},
        {"transmit_us": 40.5, "notify_us": 9.5, "latency_us": 50.0},
        {"transmit_us": 40.5, "notify_us": 9.5, "latency_ms": 0.05},
        {"transmit_us": 40.5, "notify_us": 9.5},
        {"transmit_us": 0.0, "notify_us": 0.0, "latency": 0.05},
        {"latency": 0.05},
        {"latency_us": 50.0},
    ],
)
def test_latency_comes_out_in_milliseconds_however_often_it_is_read(times, tmp_path):
    table = pd.DataFrame([A2A | times])
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.csv", tmp_path / "a.parquet"):
        loaded = ks.load(source)
        assert loaded.latency.tolist() == [0.05]
        assert_frame_equal(ks.load(loaded), loaded)


def test_a_round_trip_takes_the_sum_of_its_parts():
    parts = {
        "dispatch_transmit_us": 1,
        "dispatch_notify_us": 2,
        "combine_transmit_us": 4,
        "combine_notify_us": 8,
    }
    assert ks.load(pd.DataFrame([DEEPEP | SMS | parts])).latency.item() == 0.015
    assert (
        ks.load(pd.DataFrame([DEEPEP | {"dispatch_avg_t_us": 9, "combine_avg_t_us": 11}])).latency.item()
        == 0.02
    )


def test_another_family_with_such_columns_is_not_rescaled():
    table = pd.DataFrame([{"m": 1, "n": 1, "k": 1, "transmit_us": 40.0, "notify_us": 10.0, "latency": 50.0}])
    assert ks.load(table).latency.item() == 50


@pytest.mark.usefixtures("collection")
def test_the_collection_is_in_milliseconds_by_name_and_by_path():
    name = "h200_sxm/vllm/0.24.0/moe_a2a"
    stored_us = pd.read_parquet(ks.tables.locate(name)).latency
    for source in (name, ks.tables.locate(name)):
        assert ks.load(source).latency.tolist() == (stored_us / 1000).tolist()
