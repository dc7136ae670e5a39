"""Fit an estimator: a law for each kernel, then its correction, then the intervals."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from kernelscale._fit.gp import Hyperparameters
from kernelscale._fit.gp_likelihood import learn_hyperparameters
from kernelscale._fit.intervals_fit import calibrate_intervals
from kernelscale._fit.kernel import KernelModel
from kernelscale._fit.kernel_fit import KernelRows, split_kernels
from kernelscale._fit.law import Law
from kernelscale._fit.law_fit import with_errors
from kernelscale.devices import UNKNOWN_CHIP
from kernelscale.errors import KernelscaleError, warn
from kernelscale.estimator import Estimator
from kernelscale.measurements import Measurements, read_measurements
from kernelscale.tables import Source

MIN_ROWS = 8
# The matrices are small, so one thread is faster, and its sums do not depend on the number of cores.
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
    laws = Laws.fit(measurements, correction=correction, like=like)
    estimator = laws.corrected()
    if not calibrate:
        return estimator
    models = estimator.kernels
    with THREAD_POOLS.limit(limits=1):
        intervals = calibrate_intervals(laws.kernels, laws.hyperparameters, measurements.device)
        if measurements.family.is_generic:
            pairs = zip(models, laws.kernels, strict=True)
            models = tuple(replace(model, rivals=kernel.find_rivals()) for model, kernel in pairs)
    return replace(estimator, kernels=models, intervals=intervals)


class Laws(NamedTuple):
    """The first half of a fit: each kernel's rows and law, and how far a residual carries."""

    measurements: Measurements
    kernels: list[KernelRows]
    laws: list[Law]
    hyperparameters: Hyperparameters | None

    @classmethod
    def fit(
        cls, measurements: Measurements, *, correction: bool = True, like: Estimator | None = None
    ) -> "Laws":
        """Fit them to all rows."""
        family, rows, device = measurements.family, measurements.rows, measurements.device
        if len(rows) < MIN_ROWS:
            raise KernelscaleError(
                f"The table has {len(rows)} usable shapes, and a fit needs {MIN_ROWS}. "
                f"Measure at least {MIN_ROWS - len(rows)} more, spread over small and large sizes."
            )
        logging.getLogger(__name__).info("Fitting %s %s shapes...", f"{len(rows):,}", family.name)
        chip = device.chip if device else UNKNOWN_CHIP
        if like and UNKNOWN_CHIP in (chip, like.chip):  # the two laws must have the same terms
            chip = like.chip
        with THREAD_POOLS.limit(limits=1):
            kernels = list(split_kernels(family, rows, chip))
            forms = [model.law for model in like.kernels] if like else [None] * len(kernels)
            laws = [
                with_errors(k.fit_law(device, form), k.counts, k.latency_ms, k.support.curve)
                for k, form in zip(kernels, forms, strict=True)
            ]
            if not correction:
                return cls(measurements, kernels, laws, None)
            residuals = [kernel.anchors.residuals(law) for kernel, law in zip(kernels, laws, strict=True)]
            return cls(measurements, kernels, laws, learn_hyperparameters(residuals))

    def corrected(self, ranges: Sequence[tuple[str, int, int]] = ()) -> Estimator:
        """The estimator without intervals, of only the rows whose columns lie within some `ranges`."""
        parts = zip((kernel.within(ranges) for kernel in self.kernels), self.laws, strict=True)
        with THREAD_POOLS.limit(limits=1):
            models = tuple(
                part.fit_model(law, self.hyperparameters) for part, law in parts if len(part.index)
            )
        measurements = self.measurements
        return Estimator(
            kernels=models,
            intervals=None,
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
