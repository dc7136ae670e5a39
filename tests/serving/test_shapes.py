import pytest

import kernelscale as ks
from kernelscale.serving import bundled_estimates, kernel_shapes

WORK = {"batch": 64, "isl": 4000, "osl": 192}


def decode(config, **options):
    return kernel_shapes(config, **WORK | options).query("phase == 'decode'").set_index("operation")


def test_heads_are_sliced_and_scarce_kv_heads_are_copied(sparse):
    shapes = decode(sparse, tp=8, ep=2)["shape"]
    attention, experts = shapes["decode attention"], shapes["routed experts"]
    assert [attention[c] for c in ("num_heads", "num_key_value_heads", "step")] == [8, 1, 4096]
    assert (shapes["QKV"]["n"], shapes["attention output"]["k"]) == (10 * 128, 8 * 128)
    assert [experts[c] for c in ("inter_size", "moe_tp_size", "moe_ep_size")] == [1536, 4, 2]


def test_attention_dp_divides_the_batch_but_experts_see_all_of_it(latent):
    rows = decode(latent, dp=8, ep=8)
    assert rows["shape"]["MLA decode"]["batch_size"] == 8
    assert rows["shape"]["routed experts"]["num_tokens"] == 64
    assert "all-reduce" not in rows.index
    assert rows.calls[["MLP up", "shared expert up", "gather for experts"]].tolist() == [3, 58, 58]


def test_one_gpu_does_not_communicate(dense):
    assert not {"nccl", "custom_allreduce"} & set(decode(dense).family)
    assert decode(dense, tp=2).calls["all-reduce"] == 2 * 32 + 1


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_the_products_of_all_gpus_do_two_flops_a_weight(dense, tp):
    rows = decode(dense, tp=tp).query("family == 'gemm'")
    flops = tp * sum(
        2 * calls * s["m"] * s["n"] * s["k"] for calls, s in zip(rows.calls, rows["shape"], strict=True)
    )
    assert flops == 2 * 64 * (ks.read_model(dense).parameters - 128256 * 4096)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("dense", {"tp": 3}, "tp=3 does not divide the 32 attention heads"),
        ("dense", {"tp": 2, "ep": 2}, "no experts"),
        ("dense", {"dp": 2}, "separate copies"),
        ("sparse", {"tp": 2, "ep": 4}, "ep=4 does not divide the 2 GPUs"),
        ("sparse", {"dp": 3, "ep": 3}, "the 128 experts"),
        ("sparse", {"dp": 5}, "1536 columns"),
        ("dense", {"batch": 0}, "batch=0"),
        ("dense", {"isl": 1.5}, "isl=1.5"),
        ("dense", {"osl": float("nan")}, "osl=nan"),
        ("dense", {"tp": [1, 2]}, "use sweep_serving"),
    ],
)
def test_an_impossible_split_or_workload_is_refused(request, config, options, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        decode(request.getfixturevalue(config), **options)


def test_bundled_answers_are_those_of_the_tables_and_name_their_stacks(hybrid):
    rows = bundled_estimates(hybrid, **WORK).set_index(["phase", "operation"])
    core = rows.loc[[("decode", "Mamba2 convolution update"), ("decode", "Mamba2 state update")]]
    assert core.latency_ms.sum() == pytest.approx(0.096, rel=0.05)
    assert set(core.basis) == {"measured"}
    assert rows["stack"].nunique() == 2
    assert rows.query("family == 'gemm'").latency_ms.isna().all()
