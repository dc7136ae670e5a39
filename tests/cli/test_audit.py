import json
from pathlib import Path

import pandas as pd
import pytest

import kernelscale as ks


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("mla_decode", 0),
        ("mla_decode --fail-on warning", 1),
        ("mla_decode --fail-on note", 1),
        ("mla_decode --fail-on note --only kernel_source=flashinfer", 0),
        ("seconds.csv", 1),
        ("seconds.csv --fail-on never", 0),
        ("seconds.csv -o seconds.csv", 2),
        ("absent.csv", 2),
        ("mla_decode --only heads=1", 2),
        ("mla_decode --fail-on sometimes", 2),
    ],
)
def test_exit_status(cli, line, status):
    table = ks.load("mla_decode").head(30)
    table.assign(latency=table.latency / 1000).to_csv("seconds.csv", index=False)
    assert cli(f"audit {line}")[0] == status


def test_a_failing_audit_still_writes_every_finding(cli):
    assert cli("audit mla_bmm --fail-on warning -o found.csv")[0] == 1
    rows = ks.audit("mla_bmm").row.tolist()
    assert pd.read_csv("found.csv").row.tolist() == rows
    assert [found["row"] for found in json.loads(cli("audit mla_bmm --format json")[1])] == rows


def test_a_tables_text_stays_text(cli):
    ks.load("mla_decode").assign(device="[red]\x1b[2J", framework="x").to_csv("mine.csv", index=False)
    out = cli("audit mine.csv")[1]
    assert "[red]\\x1b[2J" in out
    assert "\x1b" not in out
    assert "WARNING outlier (1)" in out
    ks.load("mla_decode").assign(device="=1+1").to_csv("mine.csv", index=False)
    cli("audit mine.csv -o found.csv")
    assert ',"=1+1' not in Path("found.csv").read_text()
