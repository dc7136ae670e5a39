"""Fit an estimator: a law for each kernel, then its correction, then the intervals."""

import logging
from typing import Any

from threadpoolctl import threadpool_limits

from kernelscale.devices import find_device
from kernelscale.errors import KernelscaleError
from kernelscale.estimator import Estimator
from kernelscale.fitting.calibration import calibrate_intervals
from kernelscale.fitting.kernel import split_kernels
from kernelscale.fitting.law import with_errors
from kernelscale.fitting.smoothness import learn_smoothness
from kernelscale.measurements import prepare
from kernelscale.tables import Source

MIN_ROWS = 8


def fit(
    table: Source, *, family: str | None = None, correction: bool = True, calibrate: bool = True, **only: Any
) -> Estimator:
    """Fit an estimator to whatever `load` takes.

    Args:
        table: A bundled name, a path, a DataFrame, or a list of these.
        family: The kernel family, where the table's content does not settle it.
        correction: False gives the readable law alone, with intervals of its own.
        calibrate: False skips the slowest step, and leaves the intervals NaN.
        only: Keeps the rows in which a column has this value, or one of a list: `version="0.12.0"`.

    >>> fit("mla_bmm", bmm_dtype="fp8")
    <Estimator of mla_bmm on NVIDIA H200, TRTLLM, 1.2.0rc5: 424 measurements>
    """
    ready = prepare(table, family, **only)
    if len(ready.rows) < MIN_ROWS:
        raise KernelscaleError(
            f"The table has {len(ready.rows)} usable shapes, and a fit needs {MIN_ROWS}. "
            f"Measure at least {MIN_ROWS - len(ready.rows)} more, spread over small and large sizes."
        )
    logging.getLogger(__name__).info("Fitting %s %s shapes...", f"{len(ready.rows):,}", ready.family.name)
    device = find_device(ready.stack.get("device", ""))
    # The matrices are small, so one thread is faster, and its sums do not depend on the number of cores.
    with threadpool_limits(1):
        kernels = split_kernels(ready.family, ready.rows)
        laws = [with_errors(k.fit_law(device), k.counts, k.latency_ms, k.support.curve) for k in kernels]
        pairs = list(zip(kernels, laws, strict=True))
        smoothness = learn_smoothness([k.residuals(law) for k, law in pairs]) if correction else None
        models = tuple(k.fit_model(law, smoothness) for k, law in pairs)
        intervals = calibrate_intervals(kernels, smoothness, device) if calibrate else None
    return Estimator(models, intervals, ready.stack, ready.checksum, ready.other_columns, ready.notes)
