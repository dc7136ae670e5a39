import joblib
import numpy as np
import pytest

import kernelscale as ks
from kernelscale import cache
from kernelscale.estimator import answer_arrays, fitting
from kernelscale.serving.cost import fits, stack
from kernelscale.serving.cost.fits import LazyFit, find_grid, fit_together
from kernelscale.tables.collection import FOLDER_VARIABLE

SHAPE = {"num_tokens": 300, "num_heads": 16}
ASKED = {"gpu": "h200_sxm", "framework": "vllm", "isl": 1000, "osl": 100, "batch": 8}


@pytest.fixture
def table():
    return ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8' and num_heads == 16")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("backend", ["threading", "loky"])
@pytest.mark.usefixtures("folder")
def test_fits_made_together_are_those_made_alone(backend, table):
    tables = [table, table.assign(latency=2 * table.latency)]
    lazy = [LazyFit(rows, {}) for rows in tables]
    with joblib.parallel_config(backend):
        fit_together((fit, ()) for fit in lazy)
    together = [fit.fitted[()].estimate(**SHAPE).latency_ms for fit in lazy]
    assert together == [ks.fit(rows, calibrate=False).estimate(**SHAPE).latency_ms for rows in tables]


@pytest.mark.usefixtures("folder")
def test_each_missing_fit_is_made_once_and_a_cached_one_is_left(table, monkeypatch):
    LazyFit(table, {})()
    made, fit_laws = [], fitting.Laws.fit
    monkeypatch.setattr(fitting.Laws, "fit", lambda rows: made.append(rows) or fit_laws(rows))
    cached, *missing = (LazyFit(table.iloc[start:], {}) for start in range(3))
    fit_together((fit, ()) for fit in [cached, *missing, *missing])
    assert len(made) == len(missing)
    assert not cached.fitted


@pytest.mark.usefixtures("collection")
def test_blocks_estimate_unmeasured_weight_shapes_as_well_as_the_whole_table():
    table = ks.load("h200_sxm/vllm/0.24.0/gemm").query(
        "gemm_dtype == 'fp8' and n >= 1024 and 2048 <= k <= 8192"
    )
    is_hidden = table.n.isin([1536, 5120, 65536])
    train, hidden = table[~is_hidden], table[is_hidden]
    shape = {column: hidden[column].to_numpy() for column in "mnk"}
    fit, blocks_ms = LazyFit(train, {}, grid=find_grid("gemm", train)), np.zeros(len(hidden))
    for block, own in fit.blocks(shape):
        blocks_ms[own] = answer_arrays(fit(block), {c: values[own] for c, values in shape.items()}).latency_ms
    whole_ms = answer_arrays(ks.cached_fit(train, calibrate=False), shape).latency_ms
    blocks_error, whole_error = ((ms / hidden.latency - 1).abs().mean() for ms in (blocks_ms, whole_ms))
    assert len(fit.fitted) > 4
    assert blocks_error < 1.1 * whole_error


def test_scattered_shapes_are_not_cut_into_blocks(table):
    assert find_grid("gemm", table.assign(n=table.num_tokens, k=table.num_tokens)) == {}


@pytest.mark.usefixtures("collection")
def test_a_second_run_gives_the_same_answer_and_notes_without_reading_a_table(monkeypatch):
    def as_a_new_process():
        stack._open.cache_clear()
        stack._lazy_fit.cache_clear()
        served = ks.estimate_serving("Qwen/Qwen3-30B-A3B", dtype="fp8", **ASKED)
        return served.ttft_ms, served.tpot_ms, served.tpot_high_ms, served.notes

    first = as_a_new_process()
    for module in (stack, fits):
        monkeypatch.setattr(module, "cached_table", None)
    assert as_a_new_process() == first


def test_a_remembered_value_survives_damage_and_a_folder_that_cannot_be_written(folder, monkeypatch):
    assert cache.remembered("key", lambda: [1]) == cache.remembered("key", lambda: [2]) == [1]
    (entry,) = folder.iterdir()
    entry.write_text("[")
    assert cache.remembered("key", lambda: [3]) == [3]
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(entry / "below a file"))
    assert cache.remembered("key", lambda: [4]) == [4]


def test_a_name_in_another_collection_gets_that_collections_fit(table, tmp_path, monkeypatch):
    name, estimates_ms = "h200_sxm/trtllm/1.0/mla_bmm", []
    saved = stack.Source(LazyFit(name, {}), name, len(table)).as_json()
    for factor in (1, 2):
        path = tmp_path / str(factor) / "h200_sxm/trtllm/1.0/mla_bmm_perf.txt"
        path.parent.mkdir(parents=True)
        table.assign(latency=factor * table.latency).to_csv(path, index=False)
        monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / str(factor)))
        estimates_ms.append(stack.Source.from_json(saved).fit().estimate(**SHAPE).latency_ms)
    assert estimates_ms[1] == pytest.approx(2 * estimates_ms[0], rel=0.05)
