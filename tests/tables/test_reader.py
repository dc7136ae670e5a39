import csv
import dataclasses
import gzip
import io
import random
import re
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from kernelscale.errors import KernelscaleError, KernelscaleWarning
from kernelscale.files import resource
from kernelscale.kernels import FAMILIES, find_family, recognise
from kernelscale.tables import BUNDLED, load, read_shapes, read_table

HEAD = "num_tokens,num_heads,latency\n"
BAD_SIZES = ("1.5", 0, -1, "", "8k", "1e30", "2²")
SEMI = "num_tokens;num_heads;latency\n"


def text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def binary(write, **options):
    stream = io.BytesIO()
    write(stream, **options)
    return stream.getvalue()


def undated(workbook):
    """The workbook without the time of writing, so that every run damages the same bytes."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as dated, zipfile.ZipFile(stream, "w") as archive:
        for name in dated.namelist():
            part = re.sub(rb"\d{4}-\d\d-\d\dT[\d:]{8}Z", b"2000-01-01T00:00:00Z", dated.read(name))
            archive.writestr(zipfile.ZipInfo(name), part, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_tables_match_a_plain_reading(name):
    table = load(name)
    assert_frame_equal(table, pd.read_csv(resource("data") / BUNDLED[name]), rtol=1e-12)
    assert recognise(table).name == name
    assert table.attrs == {}


SAVINGS = {
    "semicolons and decimal commas": lambda f: text(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: text(f, decimal=","),
    "tabs in UTF-16": lambda f: text(f, sep="\t").encode("utf-16"),
    "UTF-16 without a mark": lambda f: text(f).encode("utf-16-be"),
    "BOM and CRLF": lambda f: text(f, lineterminator="\r\n").encode("utf-8-sig"),
    "CR": lambda f: text(f, lineterminator="\r"),
    "all quoted": lambda f: text(f, quoting=csv.QUOTE_ALL),
    "padded": lambda f: text(f).replace(",", " , "),
    "title and comments": lambda f: "Sweep\ndevice,H200\n\n# topk,latency\n" + text(f) + "\n,,,\n# end\n",
    "commented header": lambda f: "# " + text(f),
    "sep line": lambda f: "sep=;\n" + text(f, sep=";"),
    "header in words": lambda f: text(f.rename(columns=lambda c: c.replace("_", " ").title() + " ")),
    "index": lambda f: text(f, index=True),
    "index twice": lambda f: text(pd.read_csv(io.StringIO(text(f, index=True))), index=True),
    "trailing separators": lambda f: text(f).replace("\n", ",\n"),
    "no last line end": lambda f: text(f).rstrip(),
    "cat a b": lambda f: text(f[:5]).encode("utf-8-sig") + text(f[5:]).encode("utf-8-sig"),
    "floats": lambda f: text(f.astype({"num_tokens": float})),
    "microseconds": lambda f: text(
        f.assign(latency=f.latency * 1e3).rename(columns={"latency": "Latency (µs)"})
    ),
    "seconds": lambda f: text(f.assign(latency=f.latency / 1e3).rename(columns={"latency": "latency_s"})),
    "other order": lambda f: text(f[f.columns[::-1]]),
    "gzip": lambda f: gzip.compress(text(f).encode(), mtime=0),
    "xlsx": lambda f: undated(binary(f.to_excel, startrow=2, startcol=1, engine="openpyxl")),
    "parquet": lambda f: binary(f.set_axis(f.index**2).astype({"moe_dtype": "category"}).to_parquet),
}


@pytest.mark.parametrize("how", SAVINGS)
def test_a_resaved_file_equals_the_clean_one(how, clean, saved):
    assert_frame_equal(load(saved(SAVINGS[how](clean))), clean, check_like=True, rtol=1e-12)


@pytest.mark.parametrize(
    ("content", "tokens", "latency"),
    [
        (HEAD + "8,16,1.234\n", [8], [1.234]),
        (HEAD + '"1,024",16,0.5\n', [1024], [0.5]),
        (SEMI + "1.024;16;1,234\n8;16;0,5\n", [1024, 8], [1.234, 0.5]),
        (SEMI + "1\u202f024;16;1.234,5\n", [1024], [1234.5]),
        ("num_tokens  num_heads latency\n   8   16   0.5  \n", [8], [0.5]),
        (
            "| num_tokens | num_heads | latency |\n|---|---:|---|\n|8|16|0.5|\n",
            [8],
            [0.5],
        ),
        (HEAD + "8,16,0.5\n8,16,0.7\n", [8, 8], [0.5, 0.7]),
    ],
)
def test_hand_made_tables(content, tokens, latency, saved):
    assert load(saved(content)).to_dict("list") == {
        "num_tokens": tokens, "num_heads": [16] * len(tokens), "latency": latency,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEAD, "no rows"),
        ("8,16,0.5\n", "no header"),
        ("version https://git-lfs.example/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        ("<!DOCTYPE html>", "web page"),
        (b"PAR1 cut", "not a readable Parquet"),
        (b"PK\x03\x04 cut", "not a readable xlsx"),
        (gzip.compress(HEAD.encode(), mtime=0)[:-9], "not a readable gzip.*cut off"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (HEAD.encode("utf-16")[:-1], "cut off"),
        (HEAD.encode("utf-8-sig") + b"8,16,0.5\n# \xe9\n", "damaged"),
        ("op_name," + HEAD + "mla_gen_pre,8,16,1\n,8,16,1\n", "line 3: op_name is empty"),
        (HEAD + "8,16,0.5\n\n8\n8,16,0.5\n", "line 4 has 1 fields where 3"),
        (HEAD + "8,16,0.5\n8,16", "line 3 .* cut off"),
        (HEAD + "8,16,0,5\n", "line 2: '5' is in column 4"),
        (HEAD[:-1] + ",note\n1,024,16,0.5,\n8,16,0.5,\n", "line 2 has 5 fields"),
        (HEAD + '8,16,"0.5\n8,16,0.5\n', "line 2: a quotation mark"),
        (HEAD + "8,16,0.5\nnum_heads,num_tokens,latency\n16,8,0.5\n", "line 3 starts a second table"),
        ("8,16,0.5\n" + HEAD + "8,16,0.5\n", "line 1 looks like data"),
        ("device," + HEAD + "a,8,16,0.5\na,8,16,0.5\nTotal,16,32,1\n", "line 4 is a 'Total' row"),
        *[(f"{HEAD}8,16,0.5\n{bad},16,0.5\n", "line 3: num_tokens") for bad in BAD_SIZES],
        (HEAD + "8,16,about 5\n", "line 2: latency is 'about 5'"),
        (SEMI + "8;16;1.234\n", "line 2: latency is '1.234'.*thousands"),
        (HEAD + "8,16,１，２３４\n", "line 2: latency .*thousands"),
        (SEMI + "8;16;1,234\n", "line 2: latency is '1,234'.*thousands"),
        (SEMI + "8;16;0.5\n8;16;0,5\n8;16;1,234\n", "line 4: latency is '1,234'"),
        ("num_tokens,num_heads,time\n8,16,1\n", "no latency column"),
        ("Latency," + HEAD + "1,8,16,1\n", "2 columns named 'latency'"),
        ("latency_us," + HEAD + "1,8,16,1\n", "line 2: latency_us .* disagrees"),
        ("bmm_dtype," + HEAD + "fp8,8,16,1\n,8,16,1\n", "line 3: bmm_dtype is empty"),
        ("alpha;beta;latency\n1;2;3\n", "alpha, beta, latency.*mamba2.*Add a kernel family"),
    ],
)  # fmt: skip
def test_refusals_name_the_file_the_line_and_the_cause(content, message, saved):
    with pytest.raises(KernelscaleError, match=rf"t\.csv.*{message}"):
        load(saved(content))


@pytest.mark.parametrize(
    ("content", "message", "rows"),
    [
        (HEAD + "\n1,16,0\n2,16,-1\n\n3,16,inf\n4,16,\n5,16,#N/A\n6,16,1\n", "lines 3, 4, 6, 7, 8:", 6),
        ("note," + HEAD + '"two\nlines",1,16,1\nx,2,16,0\n', "line 4: the latency", 2),
        (HEAD + "1,16,0.123456789\n2,16,0.223456789\n3,16,0.3", "line 4: .* cut off", 3),
        (HEAD + "1,16,1\n#2,16,1\n", "line 3: commented out", 1),
        (HEAD.replace(",", "\t") + "8\t16\t1.234\n", "line 2: .* decimal point", 1),
        (SEMI + "8;16;0.5\n8;16;1,234\n", "line 3: .* thousands separator", 2),
        ("bmm_dtype," + HEAD + "fp8,1,16,1\nFP8,2,16,1\n", "line 3: bmm_dtype is 'FP8', but 'fp8'", 2),
        (("device," + HEAD + "Café,1,16,1\n").encode("cp1252"), "line 2: not UTF-8", 1),
    ],
)  # fmt: skip
def test_doubts_are_reported_in_one_warning(content, message, rows, saved):
    with pytest.warns(KernelscaleWarning, match=message) as caught:
        assert len(load(saved(content))) == rows
    assert len(caught) == 1


def test_a_frame_keeps_its_index_and_is_not_changed(clean):
    given = clean.astype({"topk": float}).rename(columns={"device": "Device"}).set_axis(list("aabcdefghijk"))
    given.loc["c", "latency"] = np.nan
    before = given.copy()
    with pytest.warns(KernelscaleWarning, match="index label 'c'"):
        table = load(given, family="moe")
    assert table.index.equals(given.index)
    assert table.topk.dtype == np.int64
    table.loc["b", "num_tokens"] = 7
    assert_frame_equal(given, before)
    assert given.attrs == {}


@pytest.mark.parametrize("bad", [True, [1], None, pd.Timedelta(1), 2.5])
def test_odd_objects_are_not_shapes(bad):
    with pytest.raises(KernelscaleError, match="index label 1: num_tokens"):
        load(pd.DataFrame({"num_tokens": [1, bad], "num_heads": 16, "latency": 1.0}))


def test_the_family_is_recorded_only_when_named(clean):
    assert load(clean).attrs == {}
    assert load(load(clean, family="moe")).attrs == {"family": "moe"}
    assert load([clean, load(clean, family="moe")]).attrs == {"family": "moe"}
    with pytest.raises(KernelscaleError, match="lacks num_heads"):
        load(clean, family="mla_bmm")


def test_an_unregistered_family_names_its_own_columns(saved):
    mine = dataclasses.replace(find_family("mla_bmm"), name="mine", dimensions=("M", "N"))
    table = load(saved("m,n,latency\n1,2.0,3\n"), family=mine)
    assert table.dtypes.to_dict() == {"M": np.int64, "N": np.int64, "latency": float}


def test_versions_stay_text_and_may_be_mixed(saved):
    assert list(load(saved("version," + HEAD + "1.10,8,16,1\n1.1,8,16,1\n")).version) == ["1.10", "1.1"]


def test_several_tables_are_joined(clean, saved):
    assert_frame_equal(load([saved(text(clean[:5], sep=";")), clean[5:]]), clean)
    attention = pd.read_csv(resource("data") / BUNDLED["prefill_attention"], nrows=2)
    assert list(load([attention, attention.assign(window_size=128)]).window_size) == [0, 0, 128, 128]
    with pytest.raises(KernelscaleError, match="each family on its own"):
        load([clean, attention])
    with pytest.raises(KernelscaleError, match="lacks the column moe_dtype"):
        load([clean, clean.drop(columns="moe_dtype")])


def test_a_workbook_must_have_one_table(clean, tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"notes": ["see next sheet"]}).to_excel(book, sheet_name="about")
        clean.assign(latency=1.234).to_excel(book, sheet_name="old")
    assert set(load(path).latency) == {1.234}
    with pd.ExcelWriter(path, mode="a") as book:
        clean.to_excel(book, sheet_name="new")
    with pytest.raises(KernelscaleError, match="'old', 'new'"):
        load(path)


def test_shapes_need_no_latency_or_family(saved):
    assert read_shapes(saved("Num Tokens\n1\n300\n")).to_dict("list") == {"num_tokens": [1, 300]}
    assert read_shapes(saved("moe_dtype;isl\nfp8;0\n")).to_dict("list") == {"moe_dtype": ["fp8"], "isl": [0]}
    with pytest.raises(KernelscaleError, match="line 3: num_tokens"):
        read_shapes(saved("num_tokens\n1\n2.5\n"))
    with pytest.raises(KernelscaleError, match="line 3 starts a second table"):
        read_shapes(saved("isl,step\n1,0\nisl,step,topk\n1,0,8\n"))


@pytest.mark.parametrize("how", ["index", "tabs in UTF-16", "gzip", "xlsx", "parquet"])
def test_damaged_files_are_read_or_refused_but_never_crash(how, clean, saved):
    content = SAVINGS[how](clean)
    content = content.encode() if isinstance(content, str) else content
    rng, refusals = random.Random(0), []
    for _ in range(25):
        at = rng.randrange(len(content))
        damaged = content[:at] + rng.choice([b"", rng.randbytes(1) + content[at + 1 :]])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelscaleWarning)
            try:
                assert load(saved(damaged)).latency.dtype == float
            except KernelscaleError as error:
                refusals.append(str(error))
    assert refusals
    assert all("t.csv" in message for message in refusals)


def test_extra_columns_are_typed_but_never_guessed(saved):
    table = load(saved("tp_size;power;tag;" + SEMI + "2.0;700.5;'=x;8;16;1\n"))
    assert table.iloc[0, :3].tolist() == [2, 700.5, "=x"]
    assert table.tp_size.dtype == np.int64
    assert load(saved("power;" + SEMI + "1,234;8;16;1\n")).power[0] == "1,234"


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("label", ["é", "H200×SXM", "Caf€", "\x1b[32mcafé\x1b[0m"])
@pytest.mark.parametrize("rows", [1, 50])
def test_odd_characters_survive_every_encoding(encoding, label, rows, saved):
    content = "device,num_tokens,num_heads,Latency (µs)\n" + f"{label},1,16,500\n" * rows
    for ending in ("", "\n"):  # only an even count of bytes can pass for UTF-16
        table = read_table(saved((content + ending).encode(encoding)))
        assert table.frame[["device", "latency"]].to_numpy().tolist() == [[label, 0.5]] * rows
        assert bool(table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "content",
    [b"m,x\n1,\xc2\xb0\n", b"m,x\n1,\xb0\n", b"# coding: cp1252\nm,x\n1,\xc2\xb0\n", b"#\x81\nm,x\n1,\xb0\n"],
)
@pytest.mark.filterwarnings("ignore:.*not UTF-8")
def test_tiny_files_are_decoded(content, saved):
    assert read_shapes(saved(content)).to_dict("list") == {"m": [1], "x": ["°"]}


def test_read_table_returns_what_load_warns_of(saved):
    path = saved(HEAD + "1,16,0\n#2,16,1\n")
    table = read_table(path)
    with pytest.warns(KernelscaleWarning) as caught:
        assert_frame_equal(load(path), table.frame)
    assert table.family.name == "mla_bmm"
    assert len(table.notes) == 2
    assert [str(warning.message) for warning in caught] == ["\n".join(table.notes)]


def test_a_parquet_index_with_a_name_is_data(clean, saved):
    for drop in (True, False):
        content = binary(clean.set_index("num_tokens", drop=drop).to_parquet)
        assert_frame_equal(load(saved(content)), clean, check_like=True)


# What each family's table needs beside its shape, in order to be recognised.
MARKS = {
    "decode_attention": {"step": 8},
    "custom_allreduce": {"allreduce_dtype": "half"},
    "kda": {"op_name": "kda", "kernel_source": "chunk_kda"},
    "trtllm_alltoall": {"op_name": "alltoall_dispatch"},
    "mla_decode_kernel": {"step": 8},
    "mla_prefill_kernel": {"mla_dtype": "float16"},
    "mla_decode_module": {"step": 8, "mla_dtype": "float16", "gemm_type": "fp8"},
    "mla_prefill_module": {"mla_dtype": "float16", "gemm_type": "fp8"},
    "dsa_decode_module": {"op_name": "dsa_generation_module"},
    "dsa_prefill_module": {"op_name": "dsa_context_module"},
    "msa_decode_module": {"op_name": "msa_generation_module"},
    "msa_prefill_module": {"op_name": "msa_context_module"},
    "csa_decode_module": {"op_name": "dsv4_csa_generation_module"},
    "csa_prefill_module": {"op_name": "dsv4_csa_context_module"},
    "hca_decode_module": {"op_name": "dsv4_hca_generation_module"},
    "hca_prefill_module": {"op_name": "dsv4_hca_context_module"},
}
RECOGNISED_BY = {
    "nccl": "allreduce_dtype",
    "mla_decode_kernel": "gemm_type",
    "mla_prefill_kernel": "gemm_type",
}


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_built_in])
def test_an_empty_label_column_is_left_out(name, saved):
    family = FAMILIES[name]
    bare = pd.DataFrame([{**dict.fromkeys(family.dimensions, 8), **MARKS.get(name, {}), "latency": 0.5}])
    for label in sorted({"op_name", RECOGNISED_BY.get(name, "op_name"), *family.text_columns} - set(bare)):
        empty = bare.assign(**{label: np.nan})
        for source in (empty, saved(text(empty))):
            table = read_table(source)
            assert table.family is family
            assert_frame_equal(table.frame, bare)
            assert [note.partition(": ")[2] for note in table.notes] == [
                f"the column {label} is empty, and was left out."
            ]


def bmm(**columns):
    return pd.DataFrame({"num_tokens": [1, 2], "num_heads": 16, "latency": 0.5, **columns})


def test_common_names_are_copied_and_kept(saved):
    own = bmm(dtype=["fp8", "float16"], GPU=["H200", "4090"])
    for source in (own, saved(text(own))):
        table = load(source)
        assert_frame_equal(table, own.assign(device=own.GPU, bmm_dtype=own["dtype"]))
        assert_frame_equal(load(table), table)
        assert table.attrs == {}


@pytest.mark.parametrize("gpu", [[0, 1], ["0", "1"], ["H200", None], ["H200", ""], ["H200", "n/a"]])
def test_an_index_or_a_column_with_gaps_is_no_device(gpu, saved):
    assert "device" not in load(bmm(gpu=gpu))
    assert "device" not in load(saved(text(bmm(gpu=gpu))))


def test_our_column_outranks_a_common_name():
    assert set(load(bmm(gpu="node-7", device="H200")).device) == {"H200"}


def test_tables_with_common_names_are_joined():
    joined = load([bmm(dtype="fp8", gpu="A100"), bmm(bmm_dtype="float16", device="H200")])
    assert joined.bmm_dtype.tolist() == ["fp8", "fp8", "float16", "float16"]
    assert joined.device.tolist() == ["A100", "A100", "H200", "H200"]
    assert "bmm_dtype" not in load([bmm(dtype="fp8"), bmm()])


def test_a_copied_label_does_not_change_the_family():
    own = pd.DataFrame({"batch_size": [1], "isl": 8, "num_heads": 16, "latency": 0.5, "dtype": "float16"})
    table = read_table(own)
    assert table.frame.mla_dtype.tolist() == ["float16"]
    assert recognise(table.frame) is table.family is recognise(own)


def test_a_workbooks_numbers_ignore_the_mark_of_its_texts(saved):
    content = binary(bmm(latency=["0,5", 1.234e-05]).to_excel, engine="openpyxl")
    assert load(saved(content)).latency.tolist() == [0.5, 1.234e-05]


def test_a_shape_lists_names_keep_their_leading_zeros(saved):
    assert read_shapes(saved("num_tokens,layer\n1,007\n2,10\n")).layer.tolist() == ["007", "10"]
