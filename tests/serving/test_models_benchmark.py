import pytest

import kernelscale as ks
from benchmarks.models import find_split
from kernelscale.experiments.scorecard import published
from kernelscale.serving.config import shipped_configs

pytestmark = pytest.mark.usefixtures("collection")


def test_the_published_models_are_those_that_the_code_reads_and_places():
    rows = published("models")
    assert set(rows.model) == set(shipped_configs())
    assert rows.tpot_ms.notna().sum() >= 84
    for row in rows.dropna(subset="tpot_ms").itertuples():
        model = ks.read_model(row.model)
        assert model.parameters == row.parameters
        assert find_split(model, f"{row.gpu}/{row.framework}") == (row.tp, row.ep, row.dp), row.model
