import nbformat
import numpy as np
import pytest
from IPython import display
from nbformat import v4

import kernelscale as ks
from kernelscale.publish import read_results, record, run_notebook
from kernelscale.publish.page import as_page
from kernelscale.publish.results import record_estimate


def test_results_survive_a_run_and_stay_off_the_page(tmp_path):
    source = tmp_path / "mine.py"
    source.write_text(
        '# %% tags=["parameters"]\nsize = 1\n\n# %% tags=["remove-input"]\n'
        "from kernelscale.publish import record\n"
        'record(twice=0, name="<b>", unknown=float("nan"))\nrecord(twice=2 * size)\n'
    )
    output = run_notebook(source, tmp_path / "out.ipynb", {"size": 21})
    assert read_results(output) == {"twice": 42, "name": "<b>", "unknown": None}
    page = as_page(nbformat.read(output, 4))
    assert "twice" not in nbformat.writes(page)


def test_a_kernel_chapter_records_the_shape_that_it_followed(monkeypatch):
    stored = {}
    monkeypatch.setattr(display, "display", lambda _, metadata, **__: stored.update(*metadata.values()))
    model = ks.cached_fit("mla_bmm")
    shape = {"op_name": "mla_gen_pre", "bmm_dtype": "bf16", "num_heads": 128, "num_tokens": np.int64(300)}
    record_estimate(model, shape)
    assert (stored["num_heads"], stored["basis"], stored["measured_ms"]) == (128, "interpolated", None)
    assert stored["latency_ms"] == model.estimate(**shape).latency_ms
    assert type(stored["num_tokens"]) is int


def test_what_is_not_plain_data_is_refused():
    with pytest.raises(ks.KernelscaleError, match="Cannot record sizes, a set"):
        record(sizes={1})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x = 1", "Give an executed .ipynb"),
        ("[]", "Give an executed .ipynb"),
        (nbformat.writes(v4.new_notebook()), "holds no results"),
        ('{"cells": [{"outputs": [{"output_type": "error", "ename": "KeyError"}]}]}', "failed with KeyError"),
    ],
)
def test_a_file_without_results_is_refused(tmp_path, content, message):
    (tmp_path / "run.ipynb").write_text(content)
    with pytest.raises(ks.KernelscaleError, match=message):
        read_results(tmp_path / "run.ipynb")
