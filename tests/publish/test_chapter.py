import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.publish import prose, sections
from kernelscale.publish.chapter import open_chapter
from kernelscale.publish.thumb import fit_thumb, show_thumb

SHAPE = {"op_name": "mla_gen_pre", "bmm_dtype": "bf16", "num_heads": 128, "num_tokens": 64}


@pytest.fixture(scope="module")
def chapter():
    return open_chapter("mla_bmm", "mla_bmm", **SHAPE)


@pytest.fixture(scope="module")
def stranger():
    """An unknown GPU whose framework names a kernel after its dtype, with one shape measured twice."""
    table = ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and num_heads in (4, 32)")
    table = table.assign(device="<b>Acme</b>", kernel_source="bmm_" + table.bmm_dtype)
    return open_chapter(pd.concat([table, table.head(1)], ignore_index=True), "mla_bmm", **SHAPE)


@pytest.fixture
def said(monkeypatch):
    shown = []
    monkeypatch.setattr(prose, "_display", lambda bundle, *_: shown.append(bundle.get("text/markdown", "")))
    return lambda: " ".join(" ".join(shown).split())


def test_a_table_of_another_family_is_refused():
    with pytest.raises(ks.KernelscaleError, match="needs a table of moe, but that one holds mla_bmm"):
        open_chapter("mla_bmm", "moe")


def test_measurements_are_quoted_as_such_and_estimates_with_an_interval(chapter):
    row = ks.load("mla_bmm").query(
        "op_name == 'mla_gen_pre' and bmm_dtype == 'float16' and num_heads == 128 and num_tokens == 64"
    )
    assert chapter.time_ms() == pytest.approx(row.latency.item())
    assert (chapter.quote(), chapter.headline()) == ("7.61 µs (measured)", "7.61 µs")
    assert "interpolated; 90% interval" in chapter.quote(num_tokens=300)
    assert chapter.follow(num_tokens=300).headline().startswith("an estimated")


def test_the_roofline_matches_a_case_worked_by_hand(chapter):
    ideal = chapter.roofline()
    assert ideal == (128 * (131_072 + 1280 * 64), 131_072 * 64 * 128, 4.8, 989)
    assert ideal.ideal_ms == pytest.approx(27_262_976 / 4.8e9)
    assert chapter.roofline(bmm_dtype="fp8").tflops == 1978


def test_an_unknown_gpu_gets_its_best_measured_rates_and_says_so(stranger, said):
    rows = stranger.rows
    assert stranger.roofline().tb_per_s == pytest.approx(max(rows.bytes / rows.latency) / 1e9)
    sections.show_roofline(stranger)
    assert "peaks are not known" in said()


def test_pairs_match_shapes_and_are_empty_for_a_missing_label(chapter):
    pairs = chapter.pairs({"bmm_dtype": "bf16"}, {"bmm_dtype": "fp8"})
    assert (len(pairs), (pairs.ratio > 1).sum()) == (424, 416)
    assert chapter.pairs({"bmm_dtype": "bf16"}, {"bmm_dtype": "nvfp4"}).empty


def test_a_changed_dtype_brings_its_own_kernel(stranger):
    assert stranger.variant(bmm_dtype="fp8")["kernel_source"] == "bmm_fp8"
    assert stranger.follow(bmm_dtype="fp8").note == ""
    assert len(stranger.pairs({"bmm_dtype": "bf16"}, {"bmm_dtype": "fp8"})) == len(stranger.rows) / 2
    with pytest.raises(ks.KernelscaleError, match="nvfp4"):
        stranger.at(bmm_dtype="nvfp4")


def test_the_bundled_table_needs_no_note(chapter, said):
    sections.show_source(chapter)
    assert "848 shapes, timed on the H200" in said()
    assert "{note}" not in said()


def test_the_source_names_the_changed_shape_and_the_repeats_as_plain_text(stranger, said):
    sections.show_source(stranger)
    assert "num_heads = 32 in place of 128" in said()
    assert "measured more than once" in said()
    assert "<b>" not in said()


def test_failures_name_a_planted_outlier(said):
    table = ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and bmm_dtype == 'fp8' and num_heads > 16")
    planted = (table.num_heads == 64) & (table.num_tokens == 512)
    spoilt = open_chapter(table.assign(latency=table.latency * np.where(planted, 5, 1)), "mla_bmm")
    sections.show_failures(spoilt, "num_tokens", "num_heads")
    assert "with `num_tokens=512` and `num_heads=64`" in said()


def test_a_rule_reports_the_error_of_its_rounded_constants():
    tokens = pd.Series(2.0 ** np.arange(12))
    rule = fit_thumb(pd.DataFrame({"latency": 0.01234 + tokens * 4.56e-5}), {"tokens": (tokens, "each")})
    assert rule.formula == "12 µs + tokens × 46 ns"
    expected = abs((0.012 + tokens * 4.6e-5) / (0.01234 + tokens * 4.56e-5) - 1)
    assert rule.errors.tolist() == pytest.approx(expected.tolist())


def test_a_rule_can_overlap_and_drops_a_term_that_never_matters():
    size = pd.Series(2.0 ** np.arange(18, 32))
    counts = {"bytes": (size, "byte")}
    overlapping = pd.DataFrame({"latency": np.maximum(0.004, size / 2e9)})
    assert fit_thumb(overlapping, counts, overlap=True).formula == "max(4 µs, bytes ÷ 2 TB/s)"
    assert fit_thumb(pd.DataFrame({"latency": size / 2e9}), counts).formula == "bytes ÷ 2 TB/s"


def test_too_few_rows_give_no_rule(chapter, said):
    rows = chapter.rows.head(5)
    show_thumb(rows, {"bytes": (rows.bytes, "byte")}, "these")
    assert said() == "The table has 5 rows for these: too few for a rule of thumb."


def test_fit_like_fits_and_scores_only_the_shapes_rows_but_keeps_the_others_to_show():
    chapter = open_chapter("mla_bmm", ["gemm", "mla_bmm"], fit_like=["num_heads"], num_heads=100)
    assert chapter.only == {"num_heads": 128}
    assert set(chapter.kernel_rows.num_heads) == {128}
    assert chapter.like("num_heads", "num_tokens").num_heads.nunique() > 1
    assert chapter.at(num_heads=16).basis == "transferred"
