import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale import plots

SHAPE = {"op_name": "mla_gen_pre", "bmm_dtype": "float16", "num_heads": 128}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def rows():
    return ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and num_heads == 128")


def lines(ax):
    return {line.get_label(): line for line in ax.lines}


def legend(ax):
    return [entry.get_text() for entry in ax.get_legend().get_texts()]


def test_curves_draw_the_measurements_in_each_dtype_s_own_colour(rows):
    drawn = lines(plots.curves(rows, "bmm_dtype"))
    for dtype, curve in rows.sort_values("num_tokens").groupby("bmm_dtype"):
        assert drawn[dtype].get_xydata() == pytest.approx(curve[["num_tokens", "latency"]].to_numpy())
        assert drawn[dtype].get_color() == plots.COLOURS[dtype]


def test_labels_are_never_maths_and_never_dropped(rows):
    ax = plots.curves(rows.replace({"bmm_dtype": {"fp8": r"$\nonsense{$", "float16": "_mine"}}), "bmm_dtype")
    ax.figure.canvas.draw()
    assert [entry.strip("\N{ZERO WIDTH SPACE}") for entry in legend(ax)] == ["_mine", r"\$\nonsense{\$"]


def test_a_sweep_draws_the_estimator_s_numbers_and_marks_extrapolation():
    model = ks.cached_fit("mla_bmm")
    ax = plots.sweep(model, SHAPE, level=0.8, values=[256, 300, 10**5])
    assert legend(ax) == ["Measured", "Law", "Estimate", "80% interval", "Extrapolated"]
    assert lines(ax)["Estimate"].get_ydata()[1] == pytest.approx(
        model.estimate(**SHAPE, num_tokens=300).latency_ms
    )
    unmeasured = plots.sweep(model, SHAPE | {"num_heads": 96}, law=False, values=[256, 300])
    assert legend(unmeasured) == ["Estimate (transferred)", "90% interval"]


def test_the_parts_fill_the_whole_height():
    ax = plots.parts(ks.cached_fit("mla_bmm"), SHAPE, values=[1, 256, 8192])
    outline = pd.DataFrame(ax.collections[-1].get_paths()[0].vertices)
    assert outline.groupby(0)[1].max().tolist() == pytest.approx([1, 1, 1])
    assert legend(ax) == ["Overhead", "Memory", "Compute"]


def test_rates_are_the_summary_s_and_stand_beside_the_peak():
    model = ks.cached_fit("mla_bmm")
    terms = model.summary().coefficients.query("unit == 'TB/s' and bmm_dtype == 'fp8'")
    ax = plots.rates(model, bmm_dtype="fp8")
    assert [bar.get_width() for bar in ax.patches] == terms.value[np.isfinite(terms.standard_error)].tolist()
    assert np.allclose(lines(ax)["Peak"].get_xdata(), 4.8)


def test_scatters_keep_each_row_s_colour_and_put_overestimates_above_one():
    found = pd.DataFrame(
        {
            "n": [1, 2, 4],
            "true_ms": [1.0, 2, 4],
            "latency_ms": [2.0, 2, 1],
            "bound": ["memory", "compute", "memory"],
        }
    )
    dots = plots.residuals(found, "n", "bound").collections[0]
    colours = [plt.matplotlib.colors.to_hex(one).upper() for one in dots.get_facecolors()]
    assert sorted(zip(*dots.get_offsets().T.tolist(), colours, strict=True)) == [
        (1, 2, plots.COLOURS["memory"]),
        (2, 1, plots.COLOURS["compute"]),
        (4, 0.25, plots.COLOURS["memory"]),
    ]
    points = plots.predicted_against_measured(found).collections[0].get_offsets()
    assert sorted(points.tolist()) == [[1, 2], [2, 2], [4, 1]]


def test_a_heatmap_shows_medians_and_is_centred_on_one():
    frame = pd.DataFrame({"x": [1, 1, 1, 1024], "y": "a", "ratio": [0.1, 0.5, 9, 4]})
    ax = plots.heatmap(frame, "x", "y", "ratio")
    assert [cell.get_text() for cell in ax.texts] == ["0.50", "4.0"]
    assert ax.collections[0].get_clim() == (-2, 2)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["1", "1k"]


@pytest.mark.parametrize("kind", ["size", "time", "number", "ratio"])
@pytest.mark.parametrize("limits", [(1, 2**20), (0.9, 1.3), (300, 500), (0.004, 400)])
def test_any_range_gets_a_few_distinct_ticks(kind, limits):
    ax = plots.log_axes(plots.figure(), kind, None)
    ax.set_xlim(limits)
    ticks = [tick.get_text() for tick in ax.get_xticklabels()]
    assert 1 <= len(set(ticks)) == len(ticks) <= 10


def test_unknown_labels_avoid_the_colours_that_are_taken():
    assert len(set(plots.palette(["a", "float16", "b", "fp8", "c"]).values())) == 5


def test_mistakes_are_refused_with_what_is_valid(rows):
    with pytest.raises(ks.KernelscaleError, match="Did you mean 'bmm_dtype'"):
        plots.curves(rows, "bmm_dtyp")
    with pytest.raises(ks.KernelscaleError, match="ratio, error"):
        plots.heatmap(rows, "num_tokens", "num_heads", "latency", kind="time")
    with pytest.raises(ks.KernelscaleError, match="size, time"):
        plots.log_axes(plots.figure(), "tokens")
