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


def renamed(rows):
    return rows.assign(kernel_source="faster", bmm_dtype=rows.bmm_dtype.replace("float16", "bfloat16"))


def failing(rows, where, latency=float("nan")):
    return rows.assign(latency=rows.latency.mask(rows.eval(where), latency))


FP8, ONE_SHAPE = "bmm_dtype == 'fp8'", "bmm_dtype != 'fp8' and num_tokens == 8 and num_heads == 64"
RERUNS = {
    "a kernel is absent": (lambda old: old[~old.eval(FP8)], 1, "Vanished: fp8 "),
    "a kernel failed": (lambda old: failing(old, FP8), 1, "Vanished: fp8 "),
    "a shape has no time": (lambda old: failing(old, ONE_SHAPE), 1, "Failed: float16 "),
    "a shape has a negative time": (lambda old: failing(old, ONE_SHAPE, -1), 1, "Failed: float16 "),
    "a renamed shape failed": (
        lambda old: renamed(failing(old, ONE_SHAPE, 0)),
        1,
        "Failed: default, float16",
    ),
    "only a rival ran": (lambda old: pd.concat([old.assign(latency=0), renamed(old)]), 1, "Failed: default"),
    "everything failed": (lambda old: old.assign(latency=0), 2, "no row with a positive latency"),
    "renamed": (renamed, 0, ""),
    "a partial rerun": (lambda old: old.query("num_tokens <= 64"), 0, ""),
    "a retry succeeded": (lambda old: pd.concat([old.query(ONE_SHAPE).assign(latency=0), old]), 0, ""),
    "a new shape failed": (lambda old: pd.concat([old, old.head(1).assign(num_tokens=7, latency=0)]), 0, ""),
    "a new rival failed": (lambda old: pd.concat([old, renamed(old).assign(latency=0)]), 0, ""),
}


@pytest.mark.filterwarnings("default::kernelscale.errors.KernelscaleWarning")
@pytest.mark.parametrize("case", RERUNS)
def test_what_vanished_or_now_fails_does_not_pass_the_threshold(cli, tables, case):
    rerun, expected, said = RERUNS[case]
    rerun(tables).to_csv("new.csv", index=False)
    status, _, err = cli("compare old.csv new.csv --fail-above 1.05")
    assert status == expected
    assert said in err


@pytest.mark.filterwarnings("default::kernelscale.errors.KernelscaleWarning")
def test_a_failure_outside_the_selection_is_not_judged(cli, tables):
    failing(tables, FP8).to_csv("new.csv", index=False)
    assert cli("compare old.csv new.csv --fail-above 1.05 --only bmm_dtype=bf16")[0] == 0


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
