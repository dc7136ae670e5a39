import pytest

import kernelscale as ks
from kernelscale.measurements import prepare
from kernelscale.tables import BUNDLED


@pytest.fixture(scope="module")
def table():
    return ks.load("mla_bmm").query("op_name == 'mla_gen_pre' and num_heads in (16, 128)")


@pytest.mark.parametrize("name", BUNDLED)
@pytest.mark.parametrize(
    ("factor", "column"), [(1e3, "latency_us"), (1e6, "latency_ns"), (1e-3, "latency_s")]
)
@pytest.mark.parametrize("dropped", [[], ["device"]])
def test_a_table_in_another_unit_is_suspected(name, factor, column, dropped):
    rows = ks.load(name).sample(300, random_state=0).drop(columns=dropped)
    wrong = rows.assign(latency=rows.latency * factor)
    with pytest.warns(ks.KernelscaleWarning, match=f"Check the unit.* {column}"):
        prepare(wrong)
    assert prepare(wrong.rename(columns={"latency": column})).notes == ()


@pytest.mark.parametrize("heads", [[16], [16, 128]])
def test_fit_estimate_and_audit_all_say_so(table, heads):
    wrong = table.assign(latency=table.latency.mask(table.num_heads.isin(heads), 1000 * table.latency))
    with pytest.warns(ks.KernelscaleWarning, match="latency_us"):
        ks.fit(wrong, calibrate=False)
    for _ in range(2):
        with pytest.warns(ks.KernelscaleWarning, match="latency_us"):
            ks.estimate(wrong, bmm_dtype="fp8", num_tokens=300, num_heads=16)
    assert "latency_us" in ks.audit(wrong).query("check == 'unit'").detail.item()


def test_one_curve_of_a_large_table_is_enough_but_one_row_is_not():
    rows = ks.load("moe")
    curve = rows.groupby([c for c in rows if c not in ("num_tokens", "latency")]).ngroup() == 7
    assert curve.mean() < 0.005
    with pytest.warns(ks.KernelscaleWarning, match=f"{curve.sum()} of 13,620 latencies"):
        prepare(rows.assign(latency=rows.latency.mask(curve, 1000 * rows.latency)))
    assert prepare(rows.assign(latency=rows.latency.mask(rows.index == 7, 1e6))).notes == ()


def test_a_kernel_that_is_merely_very_slow_is_not_suspected(table):
    assert prepare(table.assign(latency=table.latency * table.num_tokens**0.75)).notes == ()
