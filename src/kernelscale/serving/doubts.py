"""Reasons to doubt the measurements that lie nearest to a call. Each ends "the nearest rows ..."."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from kernelscale.analysis.audit.checks import Sweep
from kernelscale.devices import find_device
from kernelscale.dtypes import precision
from kernelscale.kernels import Family, find_family
from kernelscale.kernels.sparse_attention import TIES
from kernelscale.labels import rows_like
from kernelscale.serving.frameworks import FRAMEWORKS
from kernelscale.serving.precision import WIDE
from kernelscale.serving.stack import Source, Stack
from kernelscale.serving.step import Call
from kernelscale.shapes import each_kernel, shape_columns
from kernelscale.tables.collection import version_order

_NEAREST, _AUDITED = 2, 150  # rows that an answer rests on, and rows that they are judged against
_SLOWER = 1.25  # than 16 bits
_HOST_MS = 0.25  # no layer needs this long for one token, unless its launches are timed
_FAR_FROM_PEAK = 50
_FINDINGS = {
    "impossible": "are faster than the GPU's peak rates allow",
    "duplicate": "were measured more than once, with results that disagree",
    "outlier": "include one that is far from its neighbours",
    "fall": "get faster as the shape grows",
}


def doubts(stack: Stack, source: Source, call: Call, *, audit: bool = True) -> Iterator[str]:
    """What is amiss with the rows behind a call of one shape. The `audit` of those rows is the slow part."""
    family = find_family(call.family)
    around = _around(source.rows, family, call)
    # Of several kernels for a shape, the fastest is the one that answers.
    near = around.drop_duplicates([column for column in family.number_columns if column in around])[:_NEAREST]

    shapes = shape_columns(around, family).set_axis(around.index).assign(latency=around.latency)
    if audit:
        doubtful = Sweep(shapes, family, stack.device.name).doubtful_rows()
        flagged = {check for check, position in doubtful if position in near.index}
        yield from (words for check, words in _FINDINGS.items() if check in flagged)
    yield from _slower_than_16_bits(stack.rows(call.family), near, family, source.fused_ms)
    yield from _too_slow(stack, source, family, shapes.loc[near.index])
    if "device" in near and (other := find_device(near.device.iloc[0])) not in (None, stack.device):
        yield f"say that they were measured on {other and other.name}"
    if call.family == "csa_decode_module" and near.kernel_source.isin(TIES).any():
        yield "had dummy weights whose index scores tie, which slows the top-k at some lengths"
    is_old = version_order(stack.version) < version_order(FRAMEWORKS[stack.framework].shared_kv_before)
    if call.family == "decode_attention" and is_old:
        yield "were timed with a cache of keys alone, and may be up to 1.8 times too fast"


def _around(rows: pd.DataFrame, family: Family, call: Call) -> pd.DataFrame:
    """The rows nearest to a shape, nearest and fastest first. The size counts for less than the rest."""
    distance = np.zeros(len(rows))
    for column in (column for column in family.number_columns if column in call.shape and column in rows):
        apart = np.abs(np.log1p(rows[column].to_numpy(float)) - np.log1p(call.shape[column]))
        distance += apart / 2 if column == family.sizes[0] else apart
    nearest = np.argsort(distance, kind="stable")[:_AUDITED]
    return rows.iloc[nearest[np.lexsort([rows.latency.to_numpy()[nearest], distance[nearest]])]]


def _slower_than_16_bits(
    table: pd.DataFrame, near: pd.DataFrame, family: Family, fused_ms: float
) -> Iterator[str]:
    labels = {c: near[c].iloc[0] for c in family.labels if c in near and c.endswith(("dtype", "gemm_type"))}
    narrow = sorted({dtype for dtype in labels.values() if precision(dtype).stored_bytes < 2})
    if not narrow:
        return
    shape = [column for column in (*family.number_columns, *family.conditions, "model") if column in near]
    size = family.sizes[0]
    wide = rows_like(table[table[size].isin(near[size])], dict.fromkeys(labels, WIDE))
    pairs = near.merge(wide.groupby(shape).latency.min().rename("wide_ms").reset_index(), on=shape)
    ratio = ((pairs.latency - fused_ms) / pairs.wide_ms).median() if len(pairs) else 0
    if ratio > _SLOWER:
        yield (
            f"take {ratio:.1f} times as long in {' and '.join(narrow)} as in 16 bits, which points to a "
            "kernel that was not tuned"
        )


def _too_slow(stack: Stack, source: Source, family: Family, near: pd.DataFrame) -> Iterator[str]:
    latency_ms = near.latency.median()
    floor_ms = source.rows.latency.quantile(0.01)
    ideal_ms = np.zeros(len(near))
    for shape, where in each_kernel(near, family):
        ideal_ms[where] = family.ideal_ms(shape, stack.device)
    times_ideal = np.median(near.latency / ideal_ms)
    if floor_ms > _HOST_MS and latency_ms < 2 * floor_ms:
        yield f"lie near its floor of {floor_ms:.1f} ms, which points to launches that a server overlaps"
    elif latency_ms > _HOST_MS and times_ideal > _FAR_FROM_PEAK:
        yield f"take {times_ideal:,.0f} times what the GPU's peak rates need"
