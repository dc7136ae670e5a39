"""The kernel time of steps that check drafts, hit a prefix or span nodes."""

import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.devices import DEVICES, find_device
from kernelscale.experiments.one_layer import time_layer
from kernelscale.serving import timing
from kernelscale.serving.layers import Deployment
from kernelscale.serving.layers.base import nccl
from kernelscale.serving.network import transfer_ms
from kernelscale.serving.precision import Dtypes
from kernelscale.serving.setup import open_setup
from kernelscale.serving.shapes import draft_layers, step_calls
from kernelscale.serving.stack import open_stack
from kernelscale.serving.step import Part, Split, Step
from kernelscale.serving.timing import time_call

needs_collection = pytest.mark.usefixtures("collection")


def by_name(layers, part, split=(1, 1, 1), **deployment):
    on = Deployment(Split(*split), Dtypes(), **deployment)
    return {call.name: call for call in step_calls(layers, Step((part,)), on)}


def test_a_check_needs_logits_for_every_token_and_a_prompt_for_its_last(dense):
    layers = ks.read_model(dense).layer_groups
    assert by_name(layers, Part(8, 4, 1000))["output head"].shape["m"] == 32
    assert by_name(layers, Part(8, 300, 1000))["output head"].shape["m"] == 8


@pytest.mark.parametrize(("new", "family"), [(1, "deepep_ll"), (4, "deepep_ll"), (300, "deepep_normal")])
def test_a_check_is_exchanged_as_a_decode(sparse, new, family):
    calls = by_name(ks.read_model(sparse).layer_groups, Part(8, new, 1000), (1, 8, 8), exchange="deepep_ll")
    assert calls["all-to-all, there and back"].family == family


def test_a_draft_is_one_block_and_the_head(latent, hybrid):
    calls = by_name(draft_layers(ks.read_model(latent)), Part(8, 1, 1000), (8, 1, 1))
    assert [calls[name].calls for name in ("draft input", "MLA decode", "routed experts")] == [1, 1, 1]
    assert (calls["output head"].calls, calls["all-reduce"].calls) == (1, 3)
    kinds = [layer.kind for _, layer in draft_layers(ks.read_model(hybrid))]
    assert kinds == ["DraftInput", "attention", "MLP", "Head"]


@needs_collection
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("gpt-oss-120b", "attention"),
        ("gpt-oss-120b", "windowed attention"),
        ("DeepSeek-V3", "latent attention"),
        ("GLM-5-FP8", "sparse attention (DSA)"),
        ("Qwen3.5-397B-A17B", "linear attention (GDN)"),
    ],
)
def test_a_short_query_reads_the_cache_once_and_pays_for_its_arithmetic(model, kind):
    on = {"gpu": "h200_sxm", "framework": "sglang", "tp": 8}
    rows = time_layer(model, kind, **on, sequences=8, new=[1, 2, 4, 32, 33, 512], cached=16_000)
    one, two, four, check, prompt, hit = rows.query("group == 'attention'").groupby("new").total_ms.sum()
    assert one < two < four < check < prompt < hit
    assert two < 2 * one
    assert prompt < 1.1 * check


def test_every_gpu_can_send_a_cache_and_a_rack_does_it_fastest():
    times = {device.name: transfer_ms(device, 1e9) for device in DEVICES}
    assert [times[gpu] for gpu in ("h100_sxm", "b200_sxm")] == pytest.approx([20.01, 10.01])
    assert min(times.values()) == times["gb200"]


@needs_collection
def test_a_gather_pays_for_the_link_that_it_crosses():
    gpus = np.array([4, 8, 16, 64, 128])
    call = nccl("gather", "all_gather", True, 2**26, gpus)
    nodes, rack = (time_call(open_stack(gpu, "sglang"), call, 5) for gpu in ("b200_sxm", "gb200"))
    assert nodes.basis.tolist() == ["measured"] * 2 + ["analytic"] * 3
    assert nodes.latency_ms[2] - nodes.latency_ms[1] == pytest.approx(0.01 + 2**27 / 2 / 8 / 100e6)
    assert rack.latency_ms[1] == pytest.approx(nodes.latency_ms[1], rel=0.2)
    assert rack.latency_ms[4] > 1.5 * rack.latency_ms[3]
    assert "across nodes" in rack.call.stand_in


def collectives(model, stack, part, split, **options):
    setup = open_setup(model, *stack.split("/"), **options)
    calls = step_calls(setup.model.groups(setup.dtypes), Step((part,)), setup.deployment(Split(*split)))
    return {call.name: time_call(setup.stack, call, 1) for call in calls if call.group == "collectives"}


@needs_collection
@pytest.mark.parametrize(
    ("stack", "split", "name", "table", "latency_us"),
    [
        ("h200_sxm/sglang", (1, 32, 32), "all-to-all, there and back", "h200_sxm/sglang/0.5.6.post2", 406),
        ("gb300/trtllm", (1, 32, 32), "all-to-all combine", "gb200/trtllm/1.3.0rc10", 42),
    ],
)
def test_rows_of_several_nodes_are_used(latent, stack, split, name, table, latency_us):
    timed = collectives(latent, stack, Part(128 * 32, 1, 1000), split, all_to_all=True)[name]
    assert timed.source.table.startswith(table)
    assert 1000 * timed.latency_ms == pytest.approx([latency_us], rel=0.1)


@needs_collection
def test_the_all_reduce_of_a_rack_is_that_of_its_framework(latent):
    times_us = [
        1000 * collectives(latent, f"gb200/{name}", Part(4, 1, 1000), (16, 1, 1))["all-reduce"].latency_ms[0]
        for name in ("trtllm", "sglang")
    ]
    assert times_us == pytest.approx([6, 52], rel=0.2)


@needs_collection
def test_the_analytic_exchange_is_near_the_rows_that_there_are(latent):
    setup = open_setup(latent, "h200_sxm", "sglang", all_to_all=True)
    on = setup.deployment(Split(1, 32, 32))
    calls = step_calls(setup.model.groups(setup.dtypes), Step((Part(128 * 32, 1, 1000),)), on)
    call = next(call for call in calls if call.family == "deepep_ll")
    one_node = time_call(setup.stack, call._replace(gpus=8), 1).latency_ms
    whole = call._replace(shape=call.shape | {"node_num": 4})
    assert one_node + timing._crossing_ms(find_device("h200_sxm"), whole, 4) == pytest.approx(
        [0.406], rel=0.2
    )


@needs_collection
def test_repeated_shapes_are_predicted_once(dense, monkeypatch):
    setup, batches = open_setup(dense, "h100_sxm", "vllm"), np.array([64, 1, 64, 8, 1])
    rows = pd.DataFrame({"tp": [1] * 5, "ep": 1, "dp": 1})
    alone = [sum(one.total_ms[0] for one in setup.time(rows[:1], Step((Part(n, 1, 99),)))) for n in batches]
    asked, fastest = [], timing.fastest
    monkeypatch.setattr(
        timing, "fastest", lambda fit, shapes: asked.append(len(shapes)) or fastest(fit, shapes)
    )
    assert sum(one.total_ms for one in setup.time(rows, Step((Part(batches, 1, 99),)))) == pytest.approx(
        alone
    )
    assert set(asked) == {3}
