import pandas as pd

import kernelscale as ks
from kernelscale.publish import report
from kernelscale.publish.myst import render


def test_warnings_are_kept_once_also_when_the_fit_is_cached(tmp_path):
    rows = ks.load("mla_bmm").head(12)
    pd.concat([rows, rows.head(1), rows.tail(1).assign(latency=0)]).to_csv(tmp_path / "t.csv", index=False)
    first, second = (report.read(tmp_path / "t.csv", None, {}) for _ in range(2))
    assert (len(first.table), len(first.rows)) == (14, 12)
    assert sorted(first.warnings) == sorted(second.warnings)
    for phrase in ("line 15", "more than once"):
        assert sum(phrase in warning for warning in first.warnings) == 1


def test_a_single_curve_is_tested_only_where_enough_rows_remain():
    curve = ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8' and num_heads == 8")
    assert list(report.possible_holdouts(curve)) == ["gaps", "beyond"]
    assert report.possible_holdouts(curve.head(8)) == {}


def test_nothing_escapes_a_fence():
    assert "<script>" not in render(report.fenced('"a\n```\n<script>"'))
