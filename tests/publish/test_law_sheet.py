import numpy as np
import pytest

import kernelscale as ks
from kernelscale.publish.law_sheet import sheet_markdown, sheet_table, some_curves
from kernelscale.publish.prose import MISSING, percent


@pytest.mark.parametrize("name", ["mla_bmm", "mla_decode", "mamba2"])
def test_the_printed_values_give_the_law_when_worked_as_the_sheet_says(name):
    model, table = ks.cached_fit(name), ks.load(name)
    sheet, kernels = sheet_table(model, table), model.summary().kernels
    labels = list(model.family.labels)
    for row in table.sample(25, random_state=0).to_dict("records"):
        steps = model.explain(**row).set_index("term")
        printed = sheet[kernels.kernel[(kernels[labels] == [row[c] for c in labels]).all(axis=1)].item()]
        plain_us, sides_us = 0.0, {}
        for term in model.family.terms:
            if printed.get(term.name, MISSING) == MISSING:
                continue
            value, unit = float(printed[term.name].strip("()").replace(",", "")), sheet.unit[term.name]
            amount = steps["count"][term.name]
            time_us = (
                amount / value / 1e6 if unit.endswith("/s") else amount * value / (1 if unit == "µs" else 1e3)
            )
            if term.roofline:
                sides = sides_us.setdefault(term.roofline, {})
                sides[term.side] = sides.get(term.side, 0) + time_us
            else:
                plain_us += time_us
        p = float(printed["sharpness"])
        total_us = plain_us + sum(np.linalg.norm(list(sides.values()), p) for sides in sides_us.values())
        assert total_us / 1e3 == pytest.approx(steps.contribution_ms.sum(), rel=0.02)


def test_each_kernel_has_its_own_error_and_only_its_own_terms():
    model = ks.cached_fit("mamba2")
    sheet, kernels = sheet_table(model, ks.load("mamba2")), model.summary().kernels
    assert list(sheet.loc["median error", kernels.kernel]) == list(map(percent, kernels.median_error))
    assert sheet.loc["chunk_math", "selective_state_update"] == MISSING
    assert sheet.loc["chunk_math", "mamba_chunk_scan_combined"] != MISSING


def test_a_label_stays_text():
    table = ks.load("mla_bmm").query("bmm_dtype == 'fp8' and op_name == 'mla_gen_pre'")
    table = table.assign(kernel_source="<b>|x")
    assert "<b>" not in sheet_markdown(ks.fit(table, correction=False, calibrate=False), table)


def test_a_subset_keeps_curves_whole_and_follows_its_seed():
    table = ks.load("mla_decode")
    kept, curve = some_curves(table, 300), ["batch_size", "num_heads"]
    sizes = kept.groupby(curve).size()
    assert 200 < len(kept) < 400
    assert sizes.equals(table.groupby(curve).size()[sizes.index])
    assert kept.equals(some_curves(table, 300))
    assert not kept.equals(some_curves(table, 300, seed=1))
