import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.analysis.survey import survey


def test_a_survey_scores_audits_and_resumes(tmp_path):
    few, finished = str(tmp_path / "few.csv"), []
    ks.load("mla_bmm").head(5).to_csv(few, index=False)
    found = survey(["mla_decode", few], keep_in=tmp_path / "kept", report=finished.append)
    good, bad = found.itertuples()
    assert good.gaps_median == pytest.approx(ks.score("mla_decode", "gaps", calibrate=False)["median"].item())
    assert (good.outlier, good.refusal) == (1, "")
    assert "Measure" in bad.refusal

    again = survey(["mla_decode", few], keep_in=tmp_path / "kept", report=finished.append)
    pd.testing.assert_frame_equal(again, found)
    assert len(finished) == 2

    ks.load("mla_bmm").to_csv(few, index=False)
    assert survey([few], keep_in=tmp_path / "kept").refusal.item() == ""
