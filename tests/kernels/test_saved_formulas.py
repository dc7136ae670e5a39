import json
import runpy
from pathlib import Path

import pytest

from kernelscale.kernels import FAMILIES

MAKER = runpy.run_path(str(Path(__file__).parents[1] / "fixtures/make_formulas.py"))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_built_in])
def test_saved_estimators_keep_their_meaning(name):
    """If this fails, older files would give other answers: add a format version and a migration."""
    assert MAKER["formulas"](name) == pytest.approx(json.loads(MAKER["PATH"].read_text())[name], rel=1e-9)
