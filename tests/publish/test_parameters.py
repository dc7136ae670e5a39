import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelscale.errors import KernelscaleError
from kernelscale.publish.parameters import check_injected, convert, injected_source, read_defaults


@pytest.mark.parametrize(
    ("default", "typed", "expected"),
    [
        ("a", "1.10", "1.10"),
        ("a", "no", "no"),
        (1, "-300", -300),
        (0.9, "1", 1.0),
        (True, "no", False),
        ([1], "2, 3", [2, 3]),
        ((1,), "[2]", (2,)),
        (None, "8", 8),
        (None, "1.10", "1.10"),
        (1, np.int64(4), 4),
    ],
)
def test_a_value_takes_the_type_of_its_default(default, typed, expected):
    assert repr(convert({"x": typed}, {"x": default})["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("default", "typed"), [(1, "1.5"), (1, ""), (0.9, "nan"), (True, "maybe"), ([1], "2")]
)
def test_a_value_of_another_type_is_refused(default, typed):
    with pytest.raises(KernelscaleError, match=f"'x' must be .* not '{typed}'"):
        convert({"x": typed}, {"x": default})


def test_a_value_without_a_literal_is_refused():
    with pytest.raises(KernelscaleError, match="'x' cannot be"):
        convert({"x": object()}, {"x": 1})


def test_defaults_may_be_annotated_and_contain_any_text():
    assert read_defaults('a: str = "x == #1"\nb = -1') == {"a": "x == #1", "b": -1}


def test_a_computed_default_is_refused():
    with pytest.raises(KernelscaleError, match="name = literal"):
        read_defaults("a = max(1, 2)")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text())
def test_text_never_becomes_code(value):
    assert read_defaults(injected_source({"label": value})) == {"label": value}


def test_only_papermills_cell_is_checked_against_the_defaults():
    check_injected(["", "import math", "# Parameters\nown = 1"])
    check_injected(["", "tokens = 1", "# Parameters\ntokens = 2"])
    with pytest.raises(KernelscaleError, match="Did you mean 'tokens'"):
        check_injected(["", "tokens = 1", "# Parameters\ntoken = 2"])
