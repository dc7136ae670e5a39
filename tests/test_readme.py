import re
import shlex
from pathlib import Path

import pytest

from kernelscale.cli import main
from kernelscale.experiments.scorecard import error_ratios, geometric_mean, published
from kernelscale.serving.calibration import MAIN, errors

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_example_runs_and_prints_what_its_comment_says(capsys):
    example = re.search(r"```python\n(.*?)```", README, re.DOTALL)[1]
    assert len([line for line in example.splitlines() if line]) == 5
    exec(example, {})
    printed = capsys.readouterr().out
    latency_ms, basis = re.search(r"# about ([\d.]+) ms, (\w+)", example).groups()
    assert float(printed.split()[0]) == pytest.approx(float(latency_ms), rel=0.05)
    assert basis in printed.splitlines()[0]
    assert "Scaling law" in printed


def test_the_estimate_and_fit_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^kernelscale ((?:estimate|fit) .*)", README, re.MULTILINE)
    assert commands
    for command in commands:
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command))
        assert stop.value.code == 0, command


def test_every_relative_link_leads_to_a_file():
    links = re.findall(r"\]\((?!https?:)([^)#]+)", README)
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_the_headline_figures_are_the_published_ones():
    sweep, runs = published("sweep"), published("serving")
    runs = runs[runs["sample"] == MAIN].dropna(subset="peer_tpot_ms")
    ours, plain, peer = (errors(runs, prefix).median() for prefix in ("", "uncalibrated_", "peer_"))
    figures = [
        *(
            f"| {geometric_mean(error_ratios(published(name))):.2f}× |"
            for name in ("scorecard", "other_tables")
        ),
        f"of {len(sweep)}:",
        f"| {sweep.gaps_median.median():.1f}% and {sweep.beyond_median.median():.1f}% |",
        f"on {len(runs):,} serving runs",
        *(f"| {ours[t]:.1%} calibrated, {plain[t]:.1%} not | {peer[t]:.1%} |" for t in ("tpot", "ttft")),
    ]
    assert [figure for figure in figures if figure not in README] == []
