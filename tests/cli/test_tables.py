import io
import json

import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.tables import BUNDLED, collection


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.delenv(collection.FOLDER_VARIABLE, raising=False)
    monkeypatch.setattr(collection, "find_spec", lambda _: None)


@pytest.fixture
def copy(tmp_path):
    for stack in ("z1/vllm/1.0", "z1/sglang/2.0", "z2/vllm/1.0"):
        (folder := tmp_path / "copy" / stack).mkdir(parents=True)
        (folder / "gemm_perf.txt").write_text("m,n,k,latency\n1,64,64,0.01\n2,64,64,0.02\n")
    return tmp_path / "copy"


def test_without_the_collection_it_lists_the_bundled_tables_and_the_way_to_more(cli):
    status, out, err = cli("tables --format csv")
    listed = pd.read_csv(io.StringIO(out)).set_index("name")
    assert (status, list(listed.index)) == (0, list(BUNDLED))
    assert listed.loc["mla_bmm"].tolist() == ["h200_sxm", "trtllm", "1.2.0rc5", "mla_bmm", 848]
    assert "[upstream]" in err
    assert collection.FOLDER_VARIABLE in err


def test_filters_combine_whatever_their_case(cli, copy):
    status, out, err = cli("tables --gpu Z1 --framework vLLM --family GEMM --format json --folder", copy)
    (row,) = json.loads(out)
    assert (status, err, row["name"], row["rows"]) == (0, "", "z1/vllm/1.0/gemm", 2)
    assert len(ks.load(row["name"], folder=copy)) == 2


def test_the_variable_names_a_folder_and_upstreams_file_name_a_family(cli, copy, monkeypatch):
    monkeypatch.setenv(collection.FOLDER_VARIABLE, str(copy))
    assert "z2/vllm/1.0/gemm" in cli("tables")[1]
    out = cli("tables --family context_attention --format json")[1]
    assert [row["name"] for row in json.loads(out)] == ["prefill_attention"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu h200_smx", "Did you mean 'h200_sxm'?"),
        ("--family gem", "Did you mean 'gemm'?"),
        ("--gpu z2 --framework sglang", "framework 'sglang' for z2. Choose from: vllm."),
    ],
)
def test_a_near_miss_is_refused_with_what_exists(cli, copy, options, message):
    status, out, err = cli(f"tables {options} --folder", copy)
    assert (status, out) == (2, "")
    assert message in err


def test_a_folder_without_tables_is_refused(cli):
    status, _, err = cli("tables --folder nowhere")
    assert status == 2
    assert "nowhere holds no tables" in err
