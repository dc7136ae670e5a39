"""Fit an estimator: a law for each kernel, then its correction, then the intervals."""

import logging
from typing import Any

from threadpoolctl import ThreadpoolController

from kernelscale._fit.gp_likelihood import learn_hyperparameters
from kernelscale._fit.intervals_fit import calibrate_intervals
from kernelscale._fit.kernel import KernelModel
from kernelscale._fit.kernel_fit import split_kernels
from kernelscale._fit.law_fit import with_errors
from kernelscale.errors import KernelscaleError, warn
from kernelscale.estimator import Estimator
from kernelscale.measurements import Measurements, read_measurements
from kernelscale.tables import Source

MIN_ROWS = 8
THREAD_POOLS = ThreadpoolController()  # found once, since that takes as long as a small fit


def fit(
    table: Source, *, family: str | None = None, correction: bool = True, calibrate: bool = True, **only: Any
) -> Estimator:
    """Fit an estimator to whatever `load` takes.

    Args:
        table: A bundled name, a path, a DataFrame, or a list of these.
        family: The kernel family, where the table's content does not settle it. "generic" takes any table of
            sizes, labels and a time, and finds its law in the data.
        correction: False gives the readable law alone, with intervals of its own.
        calibrate: False skips the slowest step, and leaves the intervals NaN.
        only: Keeps the rows in which a column has this value, or one of a list: `version="0.12.0"`.

    >>> fit("mla_bmm", bmm_dtype="fp8")
    <Estimator of mla_bmm on NVIDIA H200, TRTLLM, 1.2.0rc5: 424 measurements>
    """
    measurements = read_measurements(table, family, only)
    warn(*measurements.reading)
    estimator = fit_measurements(measurements, correction=correction, calibrate=calibrate)
    warn(*estimator.warnings)
    return estimator


def fit_laws(measurements: Measurements, like: Estimator | None = None) -> Estimator:
    """The laws alone, without correction or intervals. `like` is a fit whose terms they take."""
    return fit_measurements(measurements, correction=False, calibrate=False, like=like)


def fit_measurements(
    measurements: Measurements,
    *,
    correction: bool = True,
    calibrate: bool = True,
    like: Estimator | None = None,
) -> Estimator:
    """`fit` for a table that is checked already. It gives no warning; the estimator's notes have them."""
    family, rows, device = measurements.family, measurements.rows, measurements.device
    if len(rows) < MIN_ROWS:
        raise KernelscaleError(
            f"The table has {len(rows)} usable shapes, and a fit needs {MIN_ROWS}. "
            f"Measure at least {MIN_ROWS - len(rows)} more, spread over small and large sizes."
        )
    logging.getLogger(__name__).info("Fitting %s %s shapes...", f"{len(rows):,}", family.name)
    # The matrices are small, so one thread is faster, and its sums do not depend on the number of cores.
    with THREAD_POOLS.limit(limits=1):
        kernels = list(split_kernels(family, rows))
        forms = [model.law for model in like.kernels] if like else [None] * len(kernels)
        laws = [
            with_errors(k.fit_law(device, form), k.counts, k.latency_ms, k.support.curve)
            for k, form in zip(kernels, forms, strict=True)
        ]
        pairs = list(zip(kernels, laws, strict=True))
        hyperparameters = None
        if correction:
            hyperparameters = learn_hyperparameters([kernel.anchors.residuals(law) for kernel, law in pairs])
        models = tuple(kernel.fit_model(law, hyperparameters) for kernel, law in pairs)
        intervals = calibrate_intervals(kernels, hyperparameters, device) if calibrate else None
    return Estimator(
        kernels=models,
        intervals=intervals,
        stack=measurements.stack,
        checksum=measurements.checksum,
        other_columns=measurements.other_columns,
        notes=(*measurements.notes, *_convergence_notes(models)),
        constants=measurements.constants,
        ignored_values=measurements.ignored_values,
    )


def _convergence_notes(models: tuple[KernelModel, ...]) -> list[str]:
    names = [", ".join(model.layout.labels.values()) for model in models if not model.has_converged]
    if not names:
        return []
    note = (
        f"The correction's solver did not converge for: {'; '.join(names)}. Estimates may be further off "
        "than their intervals say. Look for wild rows with `audit`, or fit the law alone: correction=False."
    )
    return [note]
