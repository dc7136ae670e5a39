import gzip
import subprocess
import sys

import openpyxl
import pytest

from kernelscale.errors import KernelscaleError
from kernelscale.tables import checksum, load, sources


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("mamba", "Did you mean 'mamba2'"),
        (".", "folder"),
        ([], "empty"),
        (3, "type int"),
        ("a\0b", "Cannot read"),
    ],
)
def test_bad_sources_are_refused(source, message):
    for function in (load, checksum):
        with pytest.raises(KernelscaleError, match=message):
            function(source)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "xlsx", "parquet"])
@pytest.mark.parametrize(("unit", "value"), [("MB", 0.1), ("rows", 10), ("cells", 100)])
def test_limits_hold_in_every_format(suffix, value, unit, clean, tmp_path, monkeypatch):
    path = tmp_path / f"t.{suffix}"
    write = {"xlsx": "to_excel", "parquet": "to_parquet"}.get(suffix, "to_csv")
    getattr(clean.assign(note="x" * 20_000), write)(path, index=False)
    assert len(load(path)) == len(clean)
    monkeypatch.setitem(sources.LIMITS, unit, value)
    with pytest.raises(KernelscaleError, match=f"past the limit of .* {unit}"):
        load(path)


def test_gzip_is_not_unpacked_past_the_limit(saved, monkeypatch):
    monkeypatch.setitem(sources.LIMITS, "MB", 0.1)
    with pytest.raises(KernelscaleError, match="past the limit"):  # the damaged end is never reached
        load(saved(gzip.compress(b"0" * 1_000_000)[:-4]))


@pytest.mark.parametrize(
    ("line", "unit"), [("a," * 2_000, "columns"), ("a" * 300_000, "characters")], ids=["wide", "long"]
)
def test_endless_lines_are_refused(line, unit, saved):
    with pytest.raises(KernelscaleError, match=f"past the limit of .* {unit}"):
        load(saved("num_tokens,num_heads,latency\n" + line))


def test_one_stray_cell_does_not_fill_a_whole_grid(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["num_tokens", "num_heads", "latency"])
    book.active["XFD5000"] = "x"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(KernelscaleError, match="past the limit of 1,000 columns"):
        load(tmp_path / "t.xlsx")


def test_checksums_follow_content(clean, saved):
    assert checksum(saved(b"\xff not a table", "a")) == checksum(saved(b"\xff not a table", "b"))
    assert checksum(saved("x", "a")) != checksum(saved("y", "a"))
    assert checksum(clean) == checksum(clean.copy())
    others = [
        clean.assign(latency=clean.latency * (1 + 1e-12)),
        clean.rename(columns={"latency": "latency_us"}),
        clean.assign(extra=[[1]] * len(clean)),
        load(clean, family="moe"),
        [clean, clean],
    ]
    assert len({checksum(source) for source in [clean, *others]}) == len(others) + 1


def test_importing_stays_light():
    heavy = {"scipy", "matplotlib", "openpyxl", "charset_normalizer"}
    code = f"import sys, kernelscale.tables; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
