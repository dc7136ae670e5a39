import json
import runpy
from dataclasses import fields, replace
from pathlib import Path

import pytest

import kernelscale as ks
from kernelscale.serving import Model, kernel_shapes
from kernelscale.serving.precision import choose_dtypes
from kernelscale.serving.step import Part, Split, Step

MAKER = runpy.run_path(str(Path(__file__).parents[1] / "fixtures/pin_layers.py"))
RELEASED = json.loads(MAKER["PATH"].read_text(encoding="utf-8"))


@pytest.mark.parametrize(("name", "tp", "ep", "dp"), MAKER["CASES"])
def test_shapes_weights_and_cache_are_the_released_ones(request, name, tp, ep, dp):
    config, split = request.getfixturevalue(name), Split(tp, ep, dp)
    model = ks.read_model(config)
    wide, groups = choose_dtypes(model, "bfloat16"), model.layer_groups
    weights = sum(count * m.copies * m.n * m.k for count, layer in groups for m in layer.matrices(split))
    assert RELEASED[name] == {
        "weight_bytes": 2 * weights,
        "cache_bytes": sum(count * layer.cache_bytes(1000, split, wide) for count, layer in groups),
        "shapes": MAKER["shapes"](config, tp, ep, dp),
    }


@pytest.mark.parametrize("name", RELEASED)
def test_a_model_can_be_made_from_its_sizes_alone(request, name):
    model = ks.read_model(request.getfixturevalue(name))
    names = [one.name for one in fields(Model)]
    made = Model(**{name: getattr(model, name) for name in names[: names.index("state_bytes") + 1]})
    assert MAKER["shapes"](made, 2, 1, 1) == MAKER["shapes"](model, 2, 1, 1)


def test_a_replaced_size_reaches_the_layers(dense):
    narrower = replace(ks.read_model(dense), mlp_width=1024, mlp_layers=5)
    rows = kernel_shapes(narrower, batch=1, isl=8, osl=8).set_index(["phase", "operation"])
    down = rows.loc["decode", "MLP down"]
    assert (down.calls, down["shape"]["k"]) == (5, 1024)


@pytest.mark.parametrize(("new", "cached"), [(512, 0), (512, 7000), (4, 100)])
def test_a_part_is_timed_with_its_own_pairs_of_query_and_key(new, cached):
    (share, _, length), *others = Step((Part(3, new, cached), Part(5, 1, 900))).prefills()
    assert not others
    assert share * length**2 / 2 == pytest.approx(new * cached + new**2 / 2)
