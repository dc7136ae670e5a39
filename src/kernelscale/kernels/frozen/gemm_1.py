"""Revision 1 of `gemm`, which counted no waves, and smoothed the steps above 1,000 tokens."""

import numpy as np

from kernelscale.dtypes import precision
from kernelscale.kernels.base import LAUNCH, Family, Number, Shape, Term, Work, smooth_max

TILE = 64


def _padded_rows(m: Number, steepest: float = 0.025) -> Number:
    """Rows rounded up to whole tiles. Above 1,000 rows, one row adds at most the share `steepest`."""
    full = (m - 1) // TILE * TILE
    per_row = full * steepest + np.where(full < 1000, TILE, 0)
    return full + np.minimum((m - full) * per_row, TILE)


def _unaligned(m: Number) -> Number:
    """1 where m is no multiple of 4, which sends some libraries down a slower path.

    From 1,000 rows it is ½ throughout: an average, because there one more token must not make a jump.
    """
    return np.where(m >= 1000, 0.5, np.where(m % 4 == 0, 0.0, 1.0))


def _counts(s: Shape) -> dict[str, Number]:
    flops = 2 * _padded_rows(s.m) * smooth_max(s.n, TILE) * s.k
    is_unaligned = _unaligned(s.m)
    return {
        "launch": 1.0,
        "input_pass": 2 * s.m * s.k,
        "realignment": is_unaligned,
        "misalignment": flops * is_unaligned,
        "first_wave": 1.0,
        "depth": s.k,
        "weight_traffic": s.n * s.k * precision(s.gemm_dtype).stored_bytes,
        "token_traffic": 2 * s.m * (s.k + s.n),
        "math": flops,
        "write_back": 2 * s.m * s.n,
    }


def _waves(s: Shape) -> Number:
    """Output tiles of 128 by 128, over the range in which a last, part-filled wave of them shows.

    The steps between waves are sharp, so the power stretches the axis for the correction. That magnifies
    the padding's steps too, so here they are gentler.
    """
    return np.clip(_padded_rows(s.m, 0.002) * smooth_max(s.n, TILE) / 128**2, 4, 2048) ** 6.0


def _work(s: Shape) -> Work:
    counts = _counts(s)
    return Work(2 * s.m * s.n * s.k, counts["weight_traffic"] + counts["token_traffic"])


def _least_work(s: Shape) -> Work:
    """With an input that comes already quantised, as it does where a benchmark times the GEMM alone."""
    dtype = precision(s.gemm_dtype)
    input_bytes = s.m * s.k * dtype.math_bits / 8
    weight_bytes = s.n * s.k * dtype.stored_bytes
    return Work(2 * s.m * s.n * s.k, input_bytes + weight_bytes + 2 * s.m * s.n)


GEMM_1 = Family(
    name="gemm",
    title="GEMM",
    labels=("kernel_source", "gemm_dtype"),
    dimensions=("m", "n", "k"),
    sizes=("m",),
    architecture=("n",),
    dtype="gemm_dtype",
    symbols=(
        "m tokens, k inputs, n outputs, w = bytes per weight, M = m rounded up to whole tiles of 64, "
        "u = 1 if m is no multiple of 4 and else 0, or ½ from m = 1,000"
    ),
    terms=(
        LAUNCH,
        Term("input_pass", "memory", "byte", "2·m·k", extra=True),
        Term("realignment", "overhead", "call", "u", extra=True),
        Term("misalignment", "compute", "FLOP", "2·M·max(n, 64)·k·u", extra=True),
        Term("first_wave", "overhead", "call", "1", "product", "latency"),
        Term("depth", "overhead", "column", "k", "product", "latency", extra=True),
        Term("weight_traffic", "memory", "byte", "n·k·w", "product", "memory"),
        Term("token_traffic", "memory", "byte", "2·m·(k + n)", "product", "memory"),
        Term("math", "compute", "FLOP", "2·M·max(n, 64)·k", "product", "compute"),
        Term("write_back", "memory", "byte", "2·m·n", "product", "compute", extra=True),
    ),
    counts=_counts,
    work=_work,
    least_work=_least_work,
    coordinates=lambda s: (s.n, s.k),
    load=_waves,
)
