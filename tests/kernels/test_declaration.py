"""A family from outside the package: the one that the book's recipe shows, and mistakes in it."""

from dataclasses import replace
from itertools import product

import jupytext
import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.kernels import FAMILIES, LAUNCH, Rule, Term, recognise, register
from kernelscale.kernels.declaration import check_declaration
from kernelscale.publish import find_notebook


@pytest.fixture(scope="module")
def definition():
    cells = jupytext.read(find_notebook("new_family")).cells
    [cell] = [cell for cell in cells if {"definition", "show-input"} <= set(cell.metadata.get("tags", []))]
    return cell.source


@pytest.fixture
def family(definition):
    exec(definition, {"__name__": "mine"})
    yield FAMILIES["encoder_attention"]
    del FAMILIES["encoder_attention"]


def test_the_recipe_takes_under_60_lines(definition):
    assert len(definition.splitlines()) < 60


def test_the_recipes_family_recovers_a_made_up_kernel(family, tmp_path):
    def true_ms(batch_size, isl, num_heads, head_dim):
        elements = batch_size * num_heads * head_dim
        return 0.006 + np.hypot(8 * elements * isl / 3e9, 4 * elements * np.maximum(isl, 128) ** 2 / 400e9)

    rows = pd.DataFrame(product([1, 8], 2 ** np.arange(4, 15), [4, 16], [64]), columns=family.dimensions)
    noise = np.random.default_rng(0).lognormal(0, 0.01, len(rows))
    rows = rows.assign(latency=true_ms(**rows) * noise, attn_dtype="bf16", device="NVIDIA H200")
    assert recognise(rows) is family
    assert recognise(ks.load("prefill_attention")).name == "prefill_attention"

    ks.fit(rows).save(tmp_path / "mine.json")
    model = ks.Estimator.load(tmp_path / "mine.json")
    shape = {"batch_size": 3, "isl": 3000, "num_heads": 16, "head_dim": 64}
    assert model.estimate(**shape).latency_ms == pytest.approx(true_ms(**shape), rel=0.05)
    assert model.summary().coefficients.set_index("term").value["math"] == pytest.approx(400, rel=0.05)
    assert ks.held_out(rows, "beyond", calibrate=False).error.abs().median() < 0.05
    rows.loc[43, "latency"] /= 100
    assert ks.audit(rows).query("check == 'impossible'").row.tolist() == [43]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"sizes": "isl"}, "sizes='isl' is not a tuple"),
        ({"terms": LAUNCH}, "terms=.* is not a tuple"),
        ({"labels": ()}, "labels is empty"),
        ({"architecture": ("heads",)}, "architecture names 'heads'.*num_heads"),
        ({"dtype": "precision"}, "dtype names the label 'precision'"),
        ({"rules": (Rule(("heads",), bool, ""),)}, "a rule names 'heads'"),
        ({"terms": (LAUNCH, LAUNCH)}, "two terms are called 'launch'"),
        ({"terms": (Term("math", "arithmetic", "FLOP", ""),)}, "the bound 'arithmetic'"),
        ({"counts": lambda _: {"launch": 1.0}}, "the term 'longest_row' has no count"),
        ({"counts": lambda _: {"maths": 1.0}}, "returns the term 'maths'.*Did you mean 'math'"),
        ({"load": lambda s: s.seq_len}, "load reads the column 'seq_len'"),
    ],
)
def test_a_mistake_is_refused_by_name(family, mistake, message):
    with pytest.raises(ks.KernelscaleError, match=message):
        register(replace(family, **mistake))
    assert FAMILIES[family.name] is family


def test_a_term_may_belong_to_some_kernels_only(family):
    def counts(s):
        return family.counts(s) if s.kernel_source == "fused" else {"launch": 1.0}

    assert register(replace(family, counts=counts)).counts is counts


def test_the_built_in_families_pass():
    assert [check_declaration(one) for one in FAMILIES.values()] == [None] * len(FAMILIES)
