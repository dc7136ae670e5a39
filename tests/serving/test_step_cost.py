"""A `StepCost`'s few tables against the full sum of a step's kernels."""

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.serving.closed_form.steps import time_calls
from kernelscale.serving.cost.step_cost import Batch, StepCost, Table
from kernelscale.serving.cost.tabulate import Wanted, tabulate
from kernelscale.serving.model.step import Split
from kernelscale.serving.server import Server
from kernelscale.serving.setup import open_setup


def line(*slopes, floor_ms=0.0):
    """A table of one kernel, whose time grows by these slopes along its axes."""
    corners = np.indices([2] * len(slopes))
    kernel_ms = floor_ms + np.tensordot(slopes, corners, 1)
    return Table((np.array([0, 1]),) * len(slopes), np.stack([kernel_ms, np.ones_like(kernel_ms)], -1))


def test_ranks_wait_for_the_busiest_and_experts_see_all_tokens():
    tables = line(0, 1, floor_ms=5), line(0, 0.1), line(0, 0, 0.01), line(2, 0), line(0.5)
    work = StepCost(4, 1, *tables)(Batch(prompts=1, new=100, cached=300, sequences=9, context=50))
    rank_tokens, all_tokens, sampled = 100 + 3 * 2, 100 + 9 * 2, 1 + 3 * 2
    assert work.kernel_ms == pytest.approx(5 + rank_tokens + 0.1 * all_tokens + 3 + 2 * 3 + 0.5 * sampled)
    assert work.kernels == pytest.approx(5)


def random_steps(count=90):
    """A third each only decode, only prefill, and do both."""
    random = np.random.default_rng(0)
    kinds = np.arange(count) % 3

    def sizes(least, most):
        return (2 ** random.uniform(least, most, count)).astype(int)

    has_prompts = kinds > 0
    return Batch(
        prompts=has_prompts * sizes(0, 2),
        new=has_prompts * sizes(6, 12),
        cached=has_prompts * random.integers(2, size=count) * sizes(9, 14),
        sequences=(kinds != 1) * sizes(0, 9),
        context=(kinds != 1) * sizes(7, 14),
    )


@pytest.mark.usefixtures("collection")
@pytest.mark.parametrize(
    ("model", "framework", "split", "draft_tokens"),
    [
        ("Qwen3-8B", "vllm", Split(2), 0),
        ("Qwen3-8B", "vllm", Split(), 3),
        ("Qwen3-30B-A3B", "vllm", Split(1, 4, 4), 0),
        ("Qwen3.5-27B", "vllm", Split(), 0),
        ("DeepSeek-V3", "sglang", Split(8), 0),
    ],
)
def test_the_tables_add_up_to_the_sum_of_the_kernels(model, framework, split, draft_tokens):
    setup, batches = open_setup(ks.read_model(model), Server("h200_sxm", framework)), random_steps()
    (cost,) = tabulate(setup, [Wanted(split, draft_tokens, batches)])
    steps = pd.DataFrame(batches._asdict()).assign(**split._asdict(), draft_tokens=draft_tokens)
    errors = abs(cost(batches).kernel_ms / sum(one.total_ms for one in time_calls(setup, steps)) - 1)
    assert np.median(errors) < 0.003
    assert errors.max() < 0.04

    first = Batch(*(values[:1] for values in batches))
    _, alone = tabulate(setup, [Wanted(Split(), 0, first), Wanted(split, draft_tokens, first)])
    assert alone(first).kernel_ms == pytest.approx(cost(first).kernel_ms)
