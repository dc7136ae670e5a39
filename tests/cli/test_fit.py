import io
import json
import os
from pathlib import Path

import pandas as pd
import pytest

import kernelscale as ks


@pytest.fixture
def rows():
    return ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8' and num_heads >= 64")


def test_each_format_holds_the_summary(cli):
    summary = ks.cached_fit("mla_bmm").summary()
    assert cli("fit mla_bmm") == (0, f"{summary}\n", "")
    coefficients = pd.read_csv(io.StringIO(cli("fit mla_bmm --format csv")[1]))
    assert coefficients.value.tolist() == pytest.approx(summary.coefficients.value.tolist())
    document = json.loads(cli("fit mla_bmm --format json")[1], parse_constant=pytest.fail)
    assert [kernel["formula"] for kernel in document["kernels"]] == summary.kernels.formula.tolist()


def test_only_the_first_fit_says_that_it_is_fitting(cli, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSCALE_CACHE", str(tmp_path / "cache"))
    rows.assign(version="first fit").to_csv("mine.csv", index=False)
    first, second = cli("fit mine.csv"), cli("fit mine.csv")
    assert (first[2], second[2]) == (f"Fitting {len(rows)} mla_bmm shapes...\n", "")
    assert first[1] == second[1]


def test_mixed_versions_are_refused_until_one_is_picked(cli, rows):
    rows.assign(version="1.1").to_csv("old.csv", index=False)
    rows.assign(version="1.10").to_csv("new.csv", index=False)
    status, _, err = cli("fit old.csv new.csv")
    assert status == 2
    assert "--only 'version=1.1'" in err
    status, out, _ = cli("fit old.csv new.csv --only version=1.10 --law-only -o law.json")
    saved = ks.Estimator.load("law.json")
    assert (status, saved.stack["version"], saved.kernels[0].layers) == (0, "1.10", ())
    assert cli("fit law.json")[1] == out


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_a_table_may_come_through_a_pipe(cli, rows):
    reader, writer = os.pipe()
    os.write(writer, rows.head(12).to_csv(index=False).encode())
    os.close(writer)
    status, out, _ = cli(f"fit /dev/fd/{reader}")
    os.close(reader)
    assert status == 0
    assert "12 rows" in out


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("mla_bmm -o out.csv", "must end in .json"),
        ("kept.json -o kept.json", "also an input"),
        ("kept.json --law-only", "already fitted"),
        ("kept.json", "not a saved estimator"),
        ("mla_bmm --only bmm_dtype=nvfp4", "float16, fp8"),
        ("mla_bmm --only bmm_dtype", "Write key=value"),
        ("mla_bmm --family mlp", "no kernel family 'mlp'"),
        ("mla_bmm mamba2", "each family on its own"),
    ],
)
def test_a_refusal_is_one_message(cli, line, said):
    Path("kept.json").write_text("{}")
    status, out, err = cli(f"fit {line}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept.json": "{}"}
