import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.analysis.baselines import fit_power_law, interpolate, power_law


def table(points):
    return pd.DataFrame(points, columns=["num_heads", "num_tokens", "latency"]).assign(bmm_dtype="float16")


def test_known_exponents_are_recovered_for_each_kernel():
    rows = ks.load("mla_bmm")
    exponent = np.where(rows.bmm_dtype == "fp8", 0.5, 0.9)
    rows = rows.assign(latency=0.002 * rows.num_tokens**exponent * rows.num_heads**0.25)
    law = fit_power_law(rows)
    found = law.exponents.groupby(["bmm_dtype", "column"]).exponent.mean()
    assert found.tolist() == pytest.approx([0.25, 0.9, 0.25, 0.5])
    assert law.kernels.constant_ms.tolist() == pytest.approx([0.002] * 4)
    shuffled = rows.sample(50, random_state=0)
    pd.testing.assert_series_equal(law.predict(shuffled).latency_ms, shuffled.latency, check_names=False)


def test_the_reported_error_is_that_of_the_predictions():
    rows = ks.load("mla_decode").query("kernel_source == 'fa3'")
    law = fit_power_law(rows)
    errors = (law.predict(rows).latency_ms / rows.latency - 1).abs()
    assert law.kernels.loc[0, ["median_error", "worst_error"]].tolist() == pytest.approx(
        [errors.median(), errors.max()]
    )


def test_a_constant_column_gets_no_exponent():
    assert fit_power_law(table([(8, 1, 1.0), (8, 4, 2.0)])).exponents.column.tolist() == ["num_tokens"]


def test_interpolation_worked_by_hand():
    train = table([(8, 4, 1.0), (8, 16, 4.0), (8, 64, 8.0), (128, 4, 1.0), (128, 8, 100.0)])
    cases = table(
        [
            (8, 8, 2.0),  # the geometric mean of its neighbours
            (8, 1, 1.0),  # flat below the first point
            (8, 256, 16.0),  # the last slope continues
            (128, 16, 400.0),  # but at no more than 2
            (16, 16, 4.0),  # the nearest curve, unscaled
        ]
    ).set_axis(list("edcba"))
    pd.testing.assert_series_equal(interpolate(train, cases).latency_ms, cases.latency, check_names=False)


@pytest.mark.parametrize("method", [power_law, interpolate])
def test_a_dtype_may_be_respelt_but_has_no_stand_in(method):
    train = table([(8, 1, 1.0), (8, 4, 2.0), (8, 16, 4.0)])
    assert method(train, train.assign(bmm_dtype="bf16")).latency_ms.tolist() == pytest.approx([1, 2, 4])
    with pytest.raises(ks.KernelscaleError, match="bmm_dtype='fp8'"):
        method(train, train.assign(bmm_dtype="fp8"))
