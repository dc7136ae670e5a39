"""Read a user's own measured serving runs: benchmark tools' result files, or a plain table."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from kernelscale.checks import is_whole, whole_range
from kernelscale.errors import KernelscaleError, warn
from kernelscale.files import PathLike, read_bytes
from kernelscale.serving.calibration.result_files import read_results
from kernelscale.serving.options import OPTIONS
from kernelscale.tables.cells import decimal_marks
from kernelscale.tables.columns import read_numbers, type_columns
from kernelscale.tables.names import Names, name_key
from kernelscale.tables.sheet import Sheet, quoted
from kernelscale.tables.sources import LIMITS, Source, decoded, parts, read_cells

TIMES = ["measured_ttft_ms", "measured_tpot_ms"]
NUMBERS = ["isl", "osl", "length_spread", "batch", "rate", "requests", "prefix_tokens", *TIMES]
COLUMNS = ["source", "model", *NUMBERS, "arrivals"]
# The first of these stands in for a column that a table lacks.
ALIASES = {
    "isl": ["input_len"],
    "osl": ["output_len"],
    "batch": ["max_concurrency", "concurrency"],
    "rate": ["request_rate"],
    "measured_ttft_ms": ["mean_ttft_ms", "ttft_ms"],
    "measured_tpot_ms": ["mean_tpot_ms", "tpot_ms"],
}
# Only their spelling is settled here, so that a column headed "TP" is not overlooked.
SETTINGS = [name for name in OPTIONS if name not in COLUMNS]
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".csv.gz")  # those read in a folder

_JSON_START = re.compile(rb"[\0\s\xef\xbb\xbf\xfe\xff]*(\{|\[[\0\s]*[{\]])")


class _RunNames(Names):
    """The columns of a table of runs, in place of those of a latency table."""

    def __init__(self) -> None:
        self.numbers = {*NUMBERS, *(alias for aliases in ALIASES.values() for alias in aliases)}
        self.texts = {"source", "model", "arrivals", "version"}
        self.shapes = set()
        self._by_key = {name_key(name): name for name in (*self.numbers, *COLUMNS, *SETTINGS)}
        self._exact = set()

    def evidence(self, cells: Iterable[object]) -> int:
        return min(len({self.spelt(cell) for cell in cells} & self.numbers), 2)


def read_runs(source: Source) -> pd.DataFrame:
    """Read measured serving runs, one a row: its `source`, `model`, traffic and times, then other columns.

    Each run has either a `batch` or a `rate`. Lengths and times are means, and what a file does not say is
    NaN. Whatever is left out, such as a run in which every request failed, is named in one warning.

    Args:
        source: A result file of `vllm bench serve`, SGLang's `bench_serving` or GuideLLM; a plain table
            (CSV, xlsx, Parquet or a DataFrame); a folder of such files; or a list of any of these.

    >>> table = pd.DataFrame({"isl": [1024], "osl": [256], "Concurrency": [8], "TPOT (ms)": [7.5], "tp": [2]})
    >>> read_runs(table).dropna(axis="columns")
                             source     isl    osl  batch  measured_tpot_ms  tp
    0  The DataFrame, index label 0  1024.0  256.0    8.0               7.5   2
    """
    sheets = [sheet for part in parts(source) for sheet in _read_part(part)]
    notes = [note for sheet in sheets for note in sheet.notes]
    frames = [sheet.frame for sheet in sheets if len(sheet.frame)]
    if not frames:
        raise KernelscaleError("\n".join(["There are no runs to read.", *notes]))
    runs = pd.concat(frames, ignore_index=True)
    # A copy of a run would pass for a test of the calibration that had seen it.
    is_repeat = runs.drop(columns="source").astype(str).duplicated()
    notes += [f"{place}: left out, as it repeats an earlier run." for place in runs.source[is_repeat]]
    if notes:
        warn("\n".join(notes))
    return runs[~is_repeat].reset_index(drop=True)


def _read_part(part: PathLike | pd.DataFrame) -> list[Sheet]:
    if isinstance(part, pd.DataFrame):
        sheet = Sheet("The DataFrame", _RunNames(), part.copy(), place="index label", is_typed=True)
        return [_standardised(sheet)]
    folder = os.path.expanduser(part)  # noqa: PTH111 (Path's version raises on "~x")
    return _read_folder(Path(folder)) if os.path.isdir(folder) else [_read_file(part)]  # noqa: PTH112


def _read_folder(folder: Path) -> list[Sheet]:
    """The tools leave logs and reports beside their results, so a file that holds no runs is only named."""
    sheets = []
    notes = []
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_file() or not path.name.lower().endswith(SUFFIXES):
            notes.append(f"{path} was not read. If it holds runs, name it.")
            continue
        try:
            sheets.append(_read_file(path))
        except KernelscaleError as error:
            notes.append(f"{error} The file was left out.")
    if not sheets:
        notes.append(f"The folder {folder} holds no file of runs ({', '.join(SUFFIXES)}). Check its path.")
    return [*sheets, Sheet(str(folder), _RunNames(), notes=notes)]


def _read_file(path: PathLike) -> Sheet:
    sheet = Sheet(os.fspath(path), _RunNames())
    data = read_bytes(path, LIMITS["MB"] * 10**6, "a file of runs, which needs no per-request details")
    if sheet.name.endswith((".json", ".jsonl")) or _JSON_START.match(data):
        read_results(sheet, decoded(sheet, data))
        sheet.is_typed = True
        return _standardised(sheet) if len(sheet.frame) else sheet
    with TemporaryDirectory() as folder:  # a pipe can be read only once
        copy = Path(folder, "runs")
        copy.write_bytes(data)
        read_cells(sheet, copy)
    return _standardised(sheet)


def _standardised(sheet: Sheet) -> Sheet:
    """Give a sheet the `COLUMNS`, typed and checked."""
    _name_columns(sheet)
    frame = sheet.frame
    marks = decimal_marks({cell for cell in frame[NUMBERS].to_numpy().flat if isinstance(cell, str)})
    for name in NUMBERS:
        frame[name] = read_numbers(sheet, name, marks)
    if not sheet.is_typed:
        type_columns(sheet, families=(), latencies=())
    for name in ("source", "model", "arrivals"):
        frame[name] = frame[name].astype(object).mask(frame[name].eq("").fillna(True), np.nan)
    frame["source"] = frame.source.where(frame.source.notna(), [sheet.at(at) for at in frame.index.tolist()])
    frame["rate"] = frame.rate.mask(frame.rate == np.inf)  # the tools' way to say that there is none
    arrivals = frame.arrivals.map(lambda cell: str(cell).lower(), na_action="ignore")
    frame["arrivals"] = arrivals.astype(object).where(frame.rate.notna())
    frame["measured_tpot_ms"] = frame.measured_tpot_ms.mask(frame.osl == 1)
    _check_values(sheet)
    return sheet


def _name_columns(sheet: Sheet) -> None:
    if len(sheet.frame) == 0:
        raise KernelscaleError(f"{sheet.name} has no rows. Check the filter that made it.")
    spelt = pd.Index([sheet.names.spelt(name) for name in sheet.frame])
    if spelt.has_duplicates:
        twice = spelt[spelt.duplicated()][0]
        raise KernelscaleError(f"{sheet.name} has several columns named {quoted(twice)}. Keep only one.")
    frame = sheet.frame.set_axis(spelt, axis="columns")
    for name, aliases in ALIASES.items():
        given = next((other for other in (name, *aliases) if other in frame), name)
        frame = frame.rename(columns={given: name})
    needed = (["isl"], ["osl"], ["batch", "rate"], TIMES)
    if lacking := [" or ".join(names) for names in needed if not frame.columns.isin(names).any()]:
        raise KernelscaleError(
            f"{sheet.name} has no column for {'; '.join(lacking)}. Add or rename one for each, with times in "
            f"milliseconds. Its columns are {quoted(', '.join(spelt))}."
        )
    sheet.frame = frame.reindex(columns=[*COLUMNS, *frame.columns.drop(COLUMNS, errors="ignore")])


def _check_values(sheet: Sheet) -> None:
    frame = sheet.frame
    way_out = "Correct it, or delete the run."
    for name in ("isl", "osl"):
        is_length = np.isfinite(frame[name]) & (frame[name] >= 1)
        sheet.refuse(name, ~is_length, f"but must be a mean length of 1 token or more. {way_out}")
    is_positive = (frame[NUMBERS] > 0) & (frame[NUMBERS] < np.inf)
    rules = {
        "length_spread": (frame.length_spread.between(0, 1), "a share from 0 to 1"),
        "batch": (is_whole(frame.batch), whole_range()),
        "rate": (is_positive["rate"], "above 0 requests a second"),
        "arrivals": (frame.arrivals.isin(["poisson", "even"]), "'poisson' or 'even'"),
        "requests": (is_whole(frame.requests), whole_range()),
        "prefix_tokens": ((frame.prefix_tokens >= 0) & (frame.prefix_tokens < frame.isl), "0 to below isl"),
        **{name: (is_positive[name], "a time above 0 ms") for name in TIMES},
    }
    for name, (is_valid, rule) in rules.items():
        sheet.refuse(name, frame[name].notna() & ~is_valid, f"but must be {rule}. {way_out}")
    loads = frame[["batch", "rate"]].count(axis="columns")
    sheet.refuse("rate", loads == 2, "but the run also has a batch. Keep the one that set its pace.")
    sheet.refuse("batch", loads == 0, f"and the run has no finite rate either. {way_out}")
    is_untimed = frame[TIMES].count(axis="columns") == 0
    sheet.refuse("measured_ttft_ms", is_untimed, f"and the run has no TPOT either. {way_out}")
