"""Commands as processes: encodings, streams that fail, and Ctrl-C."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.cli import main

PROGRAM = [sys.executable, "-m", "kernelscale"]
LABEL = "µ → 注意"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([*PROGRAM, *line.split()], text=True, check=False, **streams)


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_any_encoding_gives_the_output(monkeypatch, encoding):
    def printed(line):
        stream = io.TextIOWrapper(io.BytesIO(), encoding)
        monkeypatch.setattr(sys, "stdout", stream)
        with pytest.raises(SystemExit, match=r"^0$"):
            main(line.split())
        return stream.buffer.getvalue()

    pd.DataFrame({"num_tokens": [1, 2], "layer": [LABEL, "b"]}).to_csv("shapes.csv", index=False)
    line = "estimate mla_bmm op_name=mla_gen_pre bmm_dtype=bf16 num_heads=16 --shapes shapes.csv --format"
    assert json.loads(printed(f"{line} json"))[0]["layer"] == LABEL
    assert pd.read_csv(io.BytesIO(printed(f"{line} csv"))).layer[0] == LABEL
    table = printed(f"{line} table").decode(encoding)
    assert "-" * 40 in table
    assert r" -> \u6ce8\u610f" in table
    assert b"token_traffic" in printed("fit mla_bmm")
    assert b"--fail-above" in printed("compare --help")
    assert "--tp" in printed("model --help").decode(encoding)


@pytest.mark.parametrize("line", ["--help", "audit mla_bmm --fail-on warning"])
def test_a_closed_pipe_is_quiet_and_no_failed_check(line):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(line, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["--help", "audit mla_bmm --fail-on warning"])
def test_a_full_disk_is_one_line(line):
    with Path("/dev/full").open("w") as full:
        done = run(line, stdout=full)
        assert run(line, stdout=full, stderr=full).returncode == 2
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/{}"])
def test_a_log_behind_a_stream_is_added_to(name):
    log = Path("log")
    log.write_text("earlier\n")
    with log.open("a") as stream:
        streams = {"stdout": stream} if name == "/dev/stdout" else {"pass_fds": [stream.fileno()]}
        done = run(f"audit mla_bmm --format json -o {name.format(stream.fileno())}", **streams)
    earlier, _, added = log.read_text().partition("\n")
    assert (done.returncode, earlier) == (0, "earlier")
    assert len(json.loads(added)) == len(ks.audit("mla_bmm"))


def interrupt(line):
    """Press Ctrl-C while the command, or its kernel, waits to read from the pipe `wait`."""
    os.mkfifo("wait")
    # A shell starts background jobs with Ctrl-C ignored.
    program = (
        "from signal import *; signal(SIGINT, default_int_handler); from kernelscale.cli import *; main()"
    )
    command = [sys.executable, "-c", program, *line.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, Path("wait").open("w"):
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1]
    return process.returncode, err


def test_ctrl_c_is_one_line_and_writes_nothing():
    assert interrupt("audit wait -o out.csv") == (130, "Interrupted.\n")
    assert [path.name for path in Path().iterdir()] == ["wait"]


def test_ctrl_c_ends_a_notebook_s_kernel_and_keeps_the_old_output():
    Path("slow.py").write_text(
        "# %%\nimport os, pathlib\npathlib.Path('pid').write_text(str(os.getpid()))\nopen('wait').read()\n"
    )
    Path("out.html").write_text("good")
    assert interrupt("run slow.py -o out.html") == (130, "Interrupted.\n")
    assert Path("out.html").read_text() == "good"
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
