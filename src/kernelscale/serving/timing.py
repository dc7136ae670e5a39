"""Time the calls of a step on one stack: from its tables, or else from the GPU's peak rates."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kernelscale._fit.support import BASES, Basis
from kernelscale.devices import Device
from kernelscale.estimator import Estimator
from kernelscale.kernels import Shape, find_family
from kernelscale.kernels.base import Array, Family, Number
from kernelscale.serving.precision import WIDE
from kernelscale.serving.stack import Source, Stack
from kernelscale.serving.step import ELEMENTWISE, Call

LAUNCH_MS = 0.002  # about the fastest kernel in any table
ANALYTIC = "analytic"


class Timed(NamedTuple):
    """A call, and for each of several steps its latency, its basis and all its calls' time."""

    call: Call
    source: Source | None
    latency_ms: Array
    basis: Array
    total_ms: Array


def time_call(stack: Stack, call: Call, steps: int) -> Timed:
    """Time one call in each of `steps` steps, over which its numbers broadcast."""
    calls = np.broadcast_to(call.calls, steps)
    made = calls > 0
    shape = {c: v if isinstance(v, str) else np.broadcast_to(v, steps)[made] for c, v in call.shape.items()}
    latency_ms, basis = np.zeros(steps), np.full(steps, ANALYTIC, object)
    source = stack.source(call.family, call.shape, call.rows)
    if source is None:
        latency_ms[made] = analytic_ms(stack.device, call.family, shape)
    else:
        found_ms, basis[made] = fastest(source.estimator, pd.DataFrame(shape))
        if source.read_share < 1:
            found_ms = _narrowed_ms(found_ms, source, stack.device, call.family, shape)
        latency_ms[made] = np.maximum(found_ms - source.fused_ms, LAUNCH_MS)
        if source.stand_in or call.stand_in:
            basis[made] = "transferred"
    return Timed(call, source, latency_ms, basis, latency_ms * calls)


def fastest(estimator: Estimator, shapes: pd.DataFrame) -> tuple[Array, Array]:
    """Latency and basis where a table has several kernels for a job, such as graphed and eager.

    Of those measured nearest to a shape, a tuned server runs the fastest. For a model that none was measured
    on, the one with the most rows breaks a tie, since the fastest of several guesses would be too low.
    """
    numbers = shapes.drop(columns=list(estimator.family.labels), errors="ignore")
    kernels = sorted(estimator.kernels, key=lambda kernel: -len(kernel.support.size))
    asked = [numbers.assign(**kernel.layout.labels) for kernel in kernels]
    found = [estimator.predict(one, warn=False) for one in asked]
    latency_ms = np.array([one.latency_ms for one in found])
    basis = np.array([pd.Index(BASES).get_indexer(pd.Index(one.basis)) for one in found])
    rank, octaves = np.maximum(basis, Basis.INTERPOLATED), np.zeros(basis.shape)
    if len(kernels) > 1 and (rank.min(axis=0) > Basis.INTERPOLATED).any():
        distances = [details.beyond + details.apart for details in map(estimator.details, asked)]
        octaves = np.where(rank > Basis.INTERPOLATED, np.round(distances, 3), 0)
    best = np.lexsort([np.where(basis == Basis.TRANSFERRED, 0, latency_ms), octaves, rank], axis=0)[0]
    rows = np.arange(len(shapes))
    return latency_ms[best, rows], np.array(BASES, object)[basis[best, rows]]


def _narrowed_ms(wide_ms: Array, source: Source, device: Device, family: str, shape: dict[str, Any]) -> Array:
    """The time with narrower weights than were timed: fewer bytes, which no longer hide the arithmetic.

    Against the INT4 and INT8 GEMMs of a100_sxm/trtllm, the median error is 12% and 10%.
    """
    kernel = max(source.estimator.kernels, key=lambda kernel: len(kernel.support.size))
    timed = shape | dict(kernel.layout.labels)
    memory_share = source.estimator.details(pd.DataFrame(timed)).memory_share.to_numpy()
    saved_ms = wide_ms * memory_share * (1 - source.read_share)
    kind = find_family(family)
    s = _as_shape(kind, timed)
    compute_ms = device.peak_ms(kind.work(s).flops, "FLOP", kind.dtype_of(s))
    return np.asarray(np.minimum(wide_ms, wide_ms - saved_ms + compute_ms))


def analytic_ms(device: Device, family: str, shape: dict[str, Any]) -> Number:
    """A launch, plus the longer of moving the bytes and doing the arithmetic at peak rates: a lower bound.

    >>> from kernelscale.devices import find_device
    >>> float(analytic_ms(find_device("h200_sxm"), "elementwise", {"kernels": 500, "bytes": 4.8e9}))
    2.0
    """
    if family == ELEMENTWISE:
        compute_ms = device.peak_ms(shape.get("flops", 0), "FLOP")
        return shape["kernels"] * LAUNCH_MS + np.maximum(device.peak_ms(shape["bytes"], "byte"), compute_ms)
    kind = find_family(family)
    return LAUNCH_MS + kind.ideal_ms(_as_shape(kind, shape), device)


def _as_shape(kind: Family, shape: dict[str, Any]) -> Shape:
    numbers = {column: 1.0 * value for column, value in shape.items() if not isinstance(value, str)}
    return Shape(**dict.fromkeys(kind.labels, WIDE) | dict(kind.settings) | shape | numbers)
