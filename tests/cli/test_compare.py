import io
import json

import pandas as pd
import pytest

import kernelscale as ks


@pytest.fixture
def tables(tmp_path):
    old = ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and num_heads >= 32")
    slower = old.latency * (1 + 0.2 * (old.bmm_dtype == "fp8")) + 1e-6
    old.to_csv(tmp_path / "old.csv", index=False)
    old.assign(latency=slower).to_csv(tmp_path / "new.csv", index=False)
    return old


@pytest.mark.usefixtures("tables")
def test_the_threshold_sets_the_exit_status_by_the_worst_kernel(cli):
    status, out, _ = cli("compare old.csv new.csv")
    assert status == 0
    assert "By regime" in out
    status, _, err = cli("compare old.csv new.csv --fail-above 1.15")
    assert (status, err) == (1, "Above 1.15: fp8 takes 1.200 times as long.\n")
    assert cli("compare old.csv new.csv --fail-above 1.15 --only bmm_dtype=bf16")[0] == 0
    assert cli("compare old.csv new.csv --fail-above nan")[0] == 2


@pytest.mark.usefixtures("tables")
def test_no_shared_shape_is_an_answer_but_never_passes_a_threshold(cli):
    line = "compare old.csv new.csv --only-old num_heads=32 --only-new num_heads=64"
    status, out, _ = cli(line)
    assert status == 0
    assert "num_heads (32 against 64)" in " ".join(out.split())
    assert json.loads(cli(line, "--format", "json")[1])["overall"] == []
    assert cli(line, "--fail-above", 2)[0] == 2


def test_outputs_take_their_format_from_the_suffix_and_spare_the_inputs(cli, tables, tmp_path):
    assert cli("compare old.csv new.csv -o out.json")[0] == 0
    assert json.loads((tmp_path / "out.json").read_text())["overall"][0]["shapes"] == len(tables)
    status, _, err = cli("compare old.csv new.csv -o new.csv")
    assert status == 2
    assert "also an input" in err


def test_labels_stay_text_in_the_terminal_and_in_csv(cli, tables, tmp_path):
    label = '=1+1 [red]{x}"\x1b[2J'
    tables.assign(kernel_source=label, device=label, latency=tables.latency**0.9).to_csv(
        tmp_path / "odd.csv", index=False
    )
    out = cli("compare old.csv odd.csv")[1]
    assert '=1+1 [red]{x}"\\x1b[2J' in out
    assert "\x1b" not in out
    _, out, err = cli("compare odd.csv old.csv --format csv")
    assert set(pd.read_csv(io.StringIO(out)).kernel_source) == {f"'{label}"}
    assert "\x1b" not in err
