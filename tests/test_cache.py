import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import kernelscale as ks
from kernelscale import cache
from kernelscale.estimator import fitting
from kernelscale.tables.collection import FOLDER_VARIABLE

SHAPE = {"num_tokens": 300, "num_heads": 16}


@pytest.fixture
def table():
    return ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8' and num_heads == 16")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_recent", {})
    return tmp_path / "cache"


@pytest.fixture
def fits(folder, monkeypatch):  # noqa: ARG001
    """A list that grows by one with each real fit."""
    calls, fit = [], fitting.fit_measurements
    monkeypatch.setattr(
        fitting, "fit_measurements", lambda rows, **how: calls.append(how) or fit(rows, **how)
    )
    return calls


def as_a_new_process(source):
    cache._recent.clear()
    return ks.estimate(source, **SHAPE)


def test_the_key_is_the_content_and_not_the_path(table, fits, tmp_path):
    table.to_csv(tmp_path / "a.csv", index=False)
    shutil.copy(tmp_path / "a.csv", tmp_path / "b.csv")
    first = as_a_new_process(tmp_path / "a.csv")
    assert as_a_new_process(tmp_path / "b.csv") == first
    assert len(fits) == 1

    table.assign(latency=2 * table.latency).to_csv(tmp_path / "a.csv", index=False)
    assert ks.estimate(tmp_path / "a.csv", **SHAPE).latency_ms == pytest.approx(
        2 * first.latency_ms, rel=0.05
    )
    assert len(fits) == 2


@pytest.mark.usefixtures("folder")
def test_options_are_part_of_the_key(table):
    assert ks.cached_fit(table).kernels[0].layers
    assert not ks.cached_fit(table, correction=False).kernels[0].layers


@pytest.mark.parametrize(
    "module", ["kernels/moe.py", "_fit/law_fit.py", "estimator/fitting.py", "estimator/saving.py"]
)
def test_changed_code_does_not_reuse_a_fit(module, table, fits, tmp_path, monkeypatch):
    copy = shutil.copytree(
        Path(cache.__file__).parent, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc")
    )
    monkeypatch.setattr(cache, "__file__", str(copy / "cache.py"))
    monkeypatch.setattr(cache, "_hash_of_files", cache._hash_of_files.__wrapped__)
    as_a_new_process(table)
    as_a_new_process(table)
    assert len(fits) == 1
    (copy / module).write_text("# another release")
    as_a_new_process(table)
    assert len(fits) == 2


@pytest.mark.parametrize("kept", [0, 500])
def test_a_damaged_entry_is_fitted_again_and_replaced(kept, table, fits, folder):
    first = as_a_new_process(table)
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    assert as_a_new_process(table) == as_a_new_process(table) == first
    assert len(fits) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(table, folder):
    folder.write_text("a file where the folder should be")
    with pytest.warns(ks.KernelscaleWarning, match=cache.CACHE_VARIABLE):
        assert ks.estimate(table, **SHAPE).basis == "interpolated"


def test_two_processes_may_fill_one_entry_at_once(table, fits, folder, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    # Each waits after its fit, so that both have missed the cache and both then store.
    program = f"""
import sys, kernelscale as ks
from kernelscale import cache
store = cache._store
cache._store = lambda *entry: (print(flush=True), input(), [store(*entry) for _ in range(20)])[-1][-1]
print(ks.estimate(sys.argv[1], **{SHAPE}).latency_ms)
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", program, tmp_path / "table.csv"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as other:
        assert [process.stdout.readline() for process in (one, other)] == ["\n", "\n"]
        for process in (one, other):
            print(file=process.stdin, flush=True)
        answers = [float(process.stdout.read()) for process in (one, other)]
    assert answers == [pytest.approx(as_a_new_process(tmp_path / "table.csv").latency_ms)] * 2
    assert len(list(folder.iterdir())) == 1
    assert not fits


@pytest.mark.usefixtures("folder")
def test_every_warning_comes_again_with_a_cached_fit(table, fits, tmp_path):
    def warnings_of(call, name):
        with pytest.warns(ks.KernelscaleWarning) as caught:
            call(tmp_path / name)
        return [str(warning.message) for warning in caught]

    untidy = pd.concat([table, table.head(1), table.tail(1).assign(latency=0)])
    for name in ("a.csv", "b.csv"):
        untidy.to_csv(tmp_path / name, index=False)
    first = warnings_of(as_a_new_process, "a.csv")
    assert ["a.csv, line" in first[0], "more than once" in first[1]] == [True] * len(first)
    assert warnings_of(ks.cached_fit, "a.csv") == warnings_of(as_a_new_process, "a.csv") == first
    assert warnings_of(ks.cached_fit, "b.csv") == [text.replace("a.csv", "b.csv") for text in first]
    assert len(fits) == 1
    assert warnings_of(ks.fit, "a.csv") == first


def test_a_named_table_is_read_again_only_when_it_changes(table, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    name, path = "h200_sxm/trtllm/1.0/mla_bmm", tmp_path / "h200_sxm/trtllm/1.0/mla_bmm_perf.txt"
    path.parent.mkdir(parents=True)
    table.to_csv(path, index=False)
    assert cache.cached_table(name) is cache.cached_table(name)
    table.head(10).to_csv(path, index=False)
    assert len(cache.cached_table(name).frame) == 10
