import csv
import io

import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from kernelscale.tables import load, read_shapes, to_csv_text


def test_a_real_table_comes_back_exactly(moe, saved):
    assert_frame_equal(load(saved(to_csv_text(moe))), moe, check_exact=True)


def test_no_cell_starts_a_formula():
    frame = pd.DataFrame({"=name": ["=1+1", "+x", "-x", "@x", "\t=1", "\r=1", " =1"], "number": -1.5})
    header, *rows = csv.reader(io.StringIO(to_csv_text(frame), newline=""))
    assert header == ["'=name", "number"]
    assert rows == [[f"'{text}", "-1.5"] for text in frame["=name"]]


def test_text_and_numbers_come_back(tmp_path):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(st.text("=+-@#'\" ,;|\t\r\n\0a1.é", min_size=1, max_size=6), st.floats(allow_nan=False))
    @example("007", 1.234)
    @example("True", 1024.0)
    @example("n/a", 0.0)
    @example("Total", 0.0)
    def check(text, number):
        frame = pd.DataFrame({"=note": [text], "num_tokens": 8, "value": number, "kept": True})
        (tmp_path / "t.csv").write_bytes(to_csv_text(frame).encode())
        assert_frame_equal(read_shapes(tmp_path / "t.csv"), frame, check_exact=True)

    check()


def test_no_other_separator_can_split_off_a_formula():
    for separator in ";\t":
        written = to_csv_text(pd.DataFrame({"note": [f"a{separator}=1+1"], "number": -1.5}))
        _, row = csv.reader(io.StringIO(written), delimiter=separator)
        assert len(row) == 1
