"""No command replaces a file that it read, however it came to read it."""

import json
import shutil
from pathlib import Path

import pytest

import kernelscale as ks
from kernelscale import cache
from kernelscale.files import resource
from kernelscale.tables import locate
from kernelscale.tables.collection import data_folder

SHAPE = "op_name=mla_gen_pre bmm_dtype=bf16 num_heads=16 num_tokens=300"
NAME = "h200_sxm/trtllm/mla_bmm"
CONFIG = {
    "model_type": "llama", "num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 8192,
    "num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 1000,
}  # fmt: skip


@pytest.fixture
def refused(cli, monkeypatch):
    monkeypatch.setattr(cache, "_recent", {})  # as in a new process

    def check(line, output):
        before = Path(output).read_bytes()
        status, _, err = cli(line, "-o", output)
        assert status == 2
        assert "also an input" in err
        assert Path(output).read_bytes() == before

    return check


@pytest.fixture
def copied_collection(collection, tmp_path, monkeypatch):  # noqa: ARG001
    source = data_folder()
    shutil.copytree(source / "h200_sxm", tmp_path / "copy/systems/data/h200_sxm")
    monkeypatch.setenv("KERNELSCALE_UPSTREAM", str(tmp_path / "copy"))
    assert locate(NAME).is_relative_to(tmp_path)


@pytest.mark.usefixtures("copied_collection")
@pytest.mark.parametrize(
    ("line", "link"),
    [
        (f"audit {NAME}", "out.csv"),
        (f"estimate {NAME} {SHAPE}", "out.csv"),
        (f"compare mla_bmm {NAME}", "out.csv"),
        (f"plan --measured {NAME}", "out.csv"),
        (f"fit {NAME}", "out.json"),
        (f"report {NAME}", "out.html"),
    ],
)
def test_the_file_behind_a_name(refused, line, link):
    Path(link).symlink_to(locate(NAME))
    refused(line, link)


@pytest.mark.usefixtures("copied_collection")
def test_a_table_that_a_model_rests_on(refused):
    Path("config.json").write_text(json.dumps(CONFIG))
    refused("model config.json --gpu h200_sxm --framework vllm --format csv", locate("h200_sxm/vllm/gemm"))


def test_a_bundled_table_whose_fit_is_in_memory(refused, tmp_path, monkeypatch):
    data = shutil.copytree(resource("data"), tmp_path / "data")
    monkeypatch.setattr("kernelscale.cli.resource", lambda _: data)
    ks.cached_fit("mla_bmm")
    refused(f"estimate mla_bmm {SHAPE}", data / "mla_bmm_perf.txt")


def test_a_config_s_side_file(refused):
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    refused("model config.json", "hf_quant_config.json")


def test_a_cached_fit(cli, refused, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSCALE_CACHE", str(tmp_path / "cache"))
    line = f"estimate mla_bmm {SHAPE} --only op_name=mla_gen_pre --only bmm_dtype=bf16"
    assert cli(line)[0] == 0
    cache._recent.clear()
    (entry,) = (tmp_path / "cache").iterdir()
    refused(line, entry)


def test_an_earlier_output_that_is_not_read_is_replaced_and_can_be_read_afterwards(cli):
    Path("out.csv").write_text("earlier")
    assert cli(f"estimate mla_bmm {SHAPE} -o out.csv")[0] == 0
    assert "latency_ms" in Path("out.csv").read_text()
