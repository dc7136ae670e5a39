"""The sums that two chapters do by hand, held to what the package counts."""

from pathlib import Path

import pytest

import kernelscale as ks
from kernelscale.serving.cost.network import transfer_ms
from kernelscale.serving.memory import GIB, weights_gib
from kernelscale.serving.model.step import Split
from kernelscale.serving.server import Server
from kernelscale.serving.setup import open_setup

pytestmark = pytest.mark.usefixtures("collection")


def prose(chapter):
    text = (Path(__file__).parents[2] / f"notebooks/{chapter}.py").read_text(encoding="utf-8")
    return text.replace("\n# ", " ")


def test_the_sums_for_qwen3_32b_on_two_gpus():
    model, split = ks.read_model("Qwen/Qwen3-32B"), Split(tp=2)
    setup = open_setup(ks.read_model(model), Server("h200_sxm", "vllm", dtype="fp8"))
    device, request_gib = setup.stack.device, lambda tokens: setup.memory.request_gib(split, tokens)
    attention, mlp = (sum(one.n * one.k for one in layer.matrices(Split())) for layer in model.all_layers[:2])
    blocks = model.kinds["attention"]
    weights = blocks * (attention + mlp)
    flops = 2 * weights * 4096
    read_bytes = weights / 2 + (model.parameters - weights) / 2, 32 * GIB * request_gib(4096 + 256)
    sums = [
        f"{blocks} blocks, {model.hidden:,} wide. A block has {attention / 1e6:.0f} million",
        f"{model.all_layers[1].width:,} = {mlp / 1e6:.0f} million in its MLP.",
        f"in its MLP. That makes {weights / 1e9:.1f} billion",
        f"add {2 * (model.parameters - weights) / 1e9:.1f} GB",
        f"{weights_gib(model, split, setup.dtypes):.0f} GiB on each",
        f"= {2 * request_gib(1) * GIB / 1024:.0f} KiB",
        f"4,608 tokens ends at {request_gib(4608):.2f} GiB",
        f"= {flops / 1e12:.0f} TFLOP, or {device.peak_ms(flops / 2, 'FLOP', 'fp8'):.0f} ms",
        f"{read_bytes[0] / 1e9:.0f} GB of weights and {read_bytes[1] / 1e9:.0f} GB of cache",
        f"takes {device.peak_ms(sum(read_bytes), 'byte'):.0f} ms at {device.memory_tb_per_s} TB/s",
    ]
    assert [one for one in sums if one not in prose("one_layer")] == []
    sent_bytes = GIB * request_gib(4096)
    assert f"{sent_bytes / 1e9:.2f} GB on each" in prose("serving_features")
    assert f"sends in {transfer_ms(device, sent_bytes):.0f} ms" in prose("serving_features")
