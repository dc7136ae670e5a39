import numpy as np
import pytest

from kernelscale.kernels import Shape
from kernelscale.kernels.moe import routing

MIXTRAL = {
    "hidden_size": 4096, "inter_size": 14336, "topk": 2, "num_experts": 8, "moe_tp_size": 1, "moe_ep_size": 1,
    "num_tokens": 1024, "moe_dtype": "float16", "distribution": "balanced",
}  # fmt: skip
EXPERT = 176_160_768  # weights: three matrices of 4,096 by 14,336
IN_AND_OUT = 16_384  # bytes for a token: 4,096 values of 2 bytes, twice


@pytest.mark.parametrize(
    ("change", "flops", "traffic"),
    [
        ({}, 2 * 2048 * EXPERT, 8 * 2 * EXPERT + 1024 * IN_AND_OUT),
        ({"num_tokens": 1}, 2 * 2 * EXPERT, 2 * 2 * EXPERT + IN_AND_OUT),
        ({"moe_dtype": "fp8"}, 2 * 2048 * EXPERT, 8 * EXPERT + 1024 * IN_AND_OUT),
        ({"moe_tp_size": 4}, 2 * 2048 * EXPERT / 4, 8 * 2 * EXPERT / 4 + 1024 * IN_AND_OUT),
        ({"moe_ep_size": 4}, 2 * 512 * EXPERT, 2 * 2 * EXPERT + 1024 * IN_AND_OUT),
        (
            {"kernel_source": "nongated"},
            2 * 2048 * EXPERT * 2 / 3,
            8 * 2 * EXPERT * 2 / 3 + 1024 * IN_AND_OUT,
        ),
    ],
)
def test_work_by_hand(work, change, flops, traffic):
    assert work("moe", **MIXTRAL | change) == pytest.approx((flops, traffic))


def simulate(tokens, topk, experts, ranks, skew, draws=150):
    """The busiest rank's mean assignments and experts touched, drawn as the collector draws them."""
    generator, total, found = np.random.default_rng(0), tokens * topk, []
    low, high = np.array((1, 0.8 * tokens) if total > experts else (0.01, 2)) ** (1 - skew)
    for _ in range(draws):
        weights = generator.uniform(high, low, experts) ** (1 / (1 - skew))
        counts = np.round(weights * total / weights.sum())
        while shortfall := int(total - counts.sum()):
            order = np.argsort(-np.sign(shortfall) * counts, kind="stable")
            order = order if shortfall > 0 else order[counts[order] > 0]
            counts[order[: abs(shortfall)]] += np.sign(shortfall)
        busiest = max(counts.reshape(ranks, -1), key=np.sum)
        found.append((busiest.sum(), np.count_nonzero(busiest)))
    return np.mean(found, axis=0)


@pytest.mark.parametrize("skew", [1.01, 1.2])
@pytest.mark.parametrize(("experts", "ranks"), [(128, 1), (128, 8), (256, 2), (256, 32)])
@pytest.mark.parametrize("tokens", [64, 512, 4096])
def test_routing_is_close_to_a_simulation(tokens, experts, ranks, skew):
    shape = Shape(
        num_tokens=tokens, topk=8, num_experts=experts, moe_ep_size=ranks, distribution=f"power_law_{skew}"
    )
    assignments, touched = simulate(tokens, 8, experts, ranks, skew)
    assert routing(shape).assignments == pytest.approx(assignments, rel=0.15)
    assert routing(shape).experts_touched == pytest.approx(touched, rel=0.2)


@pytest.mark.parametrize("distribution", ["balanced", "power_law_0", "power_law_1", "power_law_1.2_eplb"])
@pytest.mark.parametrize("ranks", [1, 8, 256])
def test_a_rank_gets_between_its_fair_share_and_everything(distribution, ranks):
    tokens = 2.0 ** np.arange(20)
    load = routing(
        Shape(num_tokens=tokens, topk=8, num_experts=256, moe_ep_size=ranks, distribution=distribution)
    )
    assert ((8 * tokens / ranks <= load.assignments) & (load.assignments <= 8 * tokens)).all()
    assert ((load.experts_touched >= 1) & (load.experts_touched <= np.minimum(256 / ranks, 8 * tokens))).all()
