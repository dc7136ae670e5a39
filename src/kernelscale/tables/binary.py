"""Open workbooks and Parquet files, after checking from their directories how large they are."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.tables.header import SEARCHED_ROWS
from kernelscale.tables.names import Names
from kernelscale.tables.sheet import Cell, Row, Sheet
from kernelscale.tables.sources import check_size


def workbook_rows(data: bytes, sheet: Sheet, names: Names) -> list[Row]:
    """The rows of the one worksheet that holds a table, all equally wide."""
    with _opening(sheet.name, "xlsx workbook"), warnings.catch_warnings():
        check_size(
            sheet.name, size_bytes=sum(m.file_size for m in zipfile.ZipFile(io.BytesIO(data)).filelist)
        )
        import openpyxl

        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and other things that go unread
        with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
            rows = list(_worksheet_rows(_choose(book.worksheets, sheet, names), sheet))
    width = max((len(cells) for _, cells in rows), default=0)
    check_size(sheet.name, cells=width * len(rows))
    for _, cells in rows:
        cells.extend([""] * (width - len(cells)))
    return rows


def _choose(worksheets: list[Any], sheet: Sheet, names: Names) -> Any:
    evidence = [
        max(
            (names.evidence(cells) for _, cells in islice(_worksheet_rows(w, sheet), SEARCHED_ROWS)),
            default=-1,
        )
        for w in worksheets
    ]
    best = [w for w, score in zip(worksheets, evidence, strict=True) if score == max(evidence)]
    if len(best) > 1 and max(evidence) > 0:
        raise KernelscaleError(
            f"{sheet.name} has tables on several sheets: {', '.join(repr(w.title) for w in best)}. Save "
            "one as its own file, or pass pandas.read_excel(path, sheet_name=...)."
        )
    return best[0]


def _worksheet_rows(worksheet: Any, sheet: Sheet) -> Iterator[Row]:
    worksheet.reset_dimensions()  # some programs declare a wrong size, which would cut rows off
    count = 0
    for number, values in enumerate(worksheet.iter_rows(values_only=True), start=1):
        count += len(values)
        cells: list[Cell] = [v if type(v) in (int, float) else "" if v is None else str(v) for v in values]
        while cells and cells[-1] == "":
            cells.pop()
        check_size(sheet.name, rows=number, columns=len(cells), cells=count)
        if cells:
            yield number, cells


def parquet_frame(data: bytes, name: str) -> pd.DataFrame:
    """The columns of a Parquet file, with rows numbered from 1."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _opening(name, "Parquet file"):
        about = pq.read_metadata(pa.BufferReader(data))
        check_size(name, rows=about.num_rows, columns=about.num_columns)
        chunks = [
            about.row_group(g).column(c)
            for g in range(about.num_row_groups)
            for c in range(about.num_columns)
        ]
        check_size(
            name,
            size_bytes=sum(chunk.total_uncompressed_size for chunk in chunks),
            cells=sum(chunk.num_values for chunk in chunks),
        )
        # Parquet stores a repeated text once, so its true size is measured before it is spelt out.
        paths = sorted({chunk.path_in_schema for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"})
        table = pq.ParquetFile(pa.BufferReader(data), read_dictionary=paths).read()
        check_size(
            name, size_bytes=sum(_text_bytes(chunk) for column in table.columns for chunk in column.chunks)
        )
        frame: pd.DataFrame = table.to_pandas(ignore_metadata=True)
    frame = frame.loc[:, [not str(column).startswith("__index_level_") for column in frame.columns]]
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category").columns, object)).infer_objects()
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _text_bytes(chunk: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not pa.types.is_dictionary(chunk.type):
        return 0
    return int(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)


@contextmanager
def _opening(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (KernelscaleError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in the library, with any type of error
        raise KernelscaleError(
            f"{name} is not a readable {kind} ({str(error)[:200]!r}). If it was cut off, copy it again; "
            "if it is an archive or another format, unpack it or save it as CSV."
        ) from error
