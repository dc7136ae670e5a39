"""Readers have downloaded the notebooks of release 0.1.0, so some of them are run again, byte for byte.

Between them they use most of what the notebooks import. The suffix .txt keeps tools from changing the copies.
"""

import shutil
from pathlib import Path

import nbformat
import pytest

from kernelscale.publish import run_notebook

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("collection")]
COPIES = Path(__file__).parents[1] / "fixtures/released/notebooks"


@pytest.mark.parametrize(
    "name", ["whole_model", "across_gpus", "audit", "mla_decode", "new_family", "report", "serving_accuracy"]
)
def test_a_released_notebook_runs_without_a_warning(name, tmp_path):
    source = shutil.copy(COPIES / f"{name}.py.txt", tmp_path / f"{name}.py")
    executed = nbformat.read(run_notebook(source, tmp_path / "out.ipynb", cwd=tmp_path), as_version=4)
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert any("text/markdown" in output.get("data", {}) for output in outputs)
