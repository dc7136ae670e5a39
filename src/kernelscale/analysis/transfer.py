"""Carry a table over to another GPU, from a few measurements made there."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from kernelscale.analysis.compare_changes import fit_laws
from kernelscale.analysis.compare_pairs import joined, pair
from kernelscale.devices import Device
from kernelscale.dtypes import precision
from kernelscale.errors import KernelscaleError, KernelscaleWarning
from kernelscale.estimator import Estimator
from kernelscale.kernels.base import BOUNDS
from kernelscale.measurements import Measurements, each_kernel, prepare
from kernelscale.model.correction import Array
from kernelscale.model.intervals import check_level
from kernelscale.tables import Source

MIN_SHARED = 10
MAX_SHARED = 500  # the cost grows with the cube; so many measurements are a table of their own
_SHARES = [f"{bound}_share" for bound in BOUNDS]
# Before the data: how much of the log ratio each part of `_similarities` explains, and then the noise.
_SPREADS = np.array([0.3, 0.5, 0.1, 0.5, 0.1, 0.05, 0.03])


def transfer(
    source: Source, measured: Source, *, level: float = 0.9, family: str | None = None, **only: Any
) -> pd.DataFrame:
    """Estimate every shape of `source` on the GPU that a few of them were `measured` on.

    The ratio of the two latencies is learned as a smooth function of the shape, and of how the source's law
    splits its time among its terms. `plan(source, 50)` chooses shapes to measure.

    Args:
        source: A full table of one GPU: whatever `load` takes.
        measured: Some of its shapes, timed on the other GPU. They are paired as in `compare`.
        level: The share of shapes that an interval should hold. The width comes from predicting each
            measurement from the others, so it is NaN where they are too few for this level.
        family: The kernel family, where the columns do not settle it.
        only: Selects rows of both tables, as in `fit`.

    Returns:
        The source's shapes under its labels, with `source_ms`, `estimate_ms`, `low_ms`, `high_ms`, and
        `measured_ms` where there is one. A kernel without any measurement is left out, with a warning.

    >>> from kernelscale import load
    >>> few = load("mla_bmm").sample(30, random_state=0)
    >>> found = transfer("mla_bmm", few.assign(latency=few.latency / 2))
    >>> len(found), round(float((found.estimate_ms / found.source_ms).median()), 2)
    (848, 0.5)
    """
    check_level(level)
    old, new = prepare(source, family, **only), prepare(measured, family, **only)
    measured_ms = _partners(old, new)
    kernel = joined(old.rows, list(old.family.labels))
    kept = kernel.isin(kernel[measured_ms.notna()])
    if not kept.all():
        names = "; ".join(kernel[~kept].unique())
        message = f"Kernels without a measurement are left out: {names}. Measure a few shapes of each."
        warnings.warn(message, KernelscaleWarning, stacklevel=2)
    rows, measured_ms = old.rows[kept], measured_ms[kept]
    known = np.flatnonzero(measured_ms.notna())
    with threadpool_limits(1):
        parts = _similarities(fit_laws(rows, old.family, old.stack), rows, known)
        logs, spread, misses = _regress(parts, known, np.log(measured_ms / rows.latency).to_numpy()[known])
    # A conformal quantile: one more miss, like these, falls below it with a chance of `level`.
    rank = int(np.ceil(round(level * (len(known) + 1), 9)))
    stretch = np.exp(spread * np.append(np.sort(misses), np.nan)[rank - 1])
    estimate_ms = rows.latency * np.exp(logs)
    # There is no `latency` column, so that `fit` cannot take these estimates for measurements.
    return rows.rename(columns={"latency": "source_ms"}).assign(
        estimate_ms=estimate_ms, low_ms=estimate_ms / stretch, high_ms=estimate_ms * stretch,
        measured_ms=measured_ms,
    ).reset_index(drop=True)  # fmt: skip


def datasheet_ratio(laws: Estimator, shapes: pd.DataFrame, device: Device) -> "pd.Series[float]":
    """Each shape's time on `device` over its time now, if memory and compute followed the datasheets.

    The law's overhead stays as it is.

    >>> from kernelscale import cached_fit, load
    >>> laws = cached_fit("mla_bmm")
    >>> bool(np.allclose(datasheet_ratio(laws, load("mla_bmm"), laws.device), 1))
    True
    """
    own, dtype = laws.device, laws.family.dtype
    if own is None:
        raise KernelscaleError(
            f"No datasheet is known for device={laws.stack.get('device')!r}. "
            "Measure some shapes on the other GPU, and use `transfer`."
        )
    labels = shapes[dtype] if dtype in shapes else pd.Series("float16", shapes.index)
    bits = labels.map(lambda label: precision(label).math_bits)
    found = laws.details(shapes)
    return (
        found.overhead_share
        + found.memory_share * own.memory_tb_per_s / device.memory_tb_per_s
        + found.compute_share * bits.map(own.tflops) / bits.map(device.tflops)
    )


def _partners(old: Measurements, new: Measurements) -> "pd.Series[float]":
    """The new latency of each old row, or NaN."""
    if new.family is not old.family:
        raise KernelscaleError(
            f"The source holds {old.family.name} kernels and the measurements {new.family.name}. "
            "Use two tables of one family."
        )
    pairing = pair(old.rows, new.rows, old.family)
    shared = len(pairing.old)
    if shared < MIN_SHARED:
        raise KernelscaleError(
            f"Of {len(new.rows):,} measured shapes, {shared} are in the source, and a transfer needs "
            f"{MIN_SHARED}. Measure the shapes that plan(source, 50) lists. {' '.join(pairing.notes)}".strip()
        )
    if shared > MAX_SHARED:
        raise KernelscaleError(
            f"The tables share {shared:,} shapes, and a transfer takes at most {MAX_SHARED}. Give the full "
            "table first and the few measurements second; with this many, `fit` them alone."
        )
    if shared < len(new.rows):
        message = f"{len(new.rows) - shared:,} measured shapes have no partner in the source, and are unused."
        warnings.warn(message, KernelscaleWarning, stacklevel=3)
    return pd.Series(new.rows.latency.to_numpy()[pairing.new], pairing.old).reindex(old.rows.index)


def _similarities(laws: Estimator, rows: pd.DataFrame, known: Array) -> tuple[Array, Array]:
    """For each reason why ratios may be alike: every row against the `known` ones, and against itself."""
    found = laws.details(rows.drop(columns="latency"))
    shares, bump = found[_SHARES].to_numpy(), np.log(rows.latency / found.law_ms).to_numpy()
    sizes = np.log1p(rows[list(laws.family.number_columns)].to_numpy(float))
    sizes = sizes / np.maximum(sizes.std(axis=0), 0.5)
    kernel = pd.factorize(joined(rows, list(laws.family.labels)))[0]
    same = kernel[:, None] == kernel[known]
    regime = np.column_stack([2 * shares, np.log(found.law_ms) / 2])
    near_regime = np.exp(-cdist(regime, regime[known]))
    near_shape = np.exp(-cdist(sizes, sizes[known]) / 3)
    by_shares, terms = shares @ shares[known].T, _term_shares(laws, rows)
    # A bump in the source, where it departs from its law, may or may not be there on the other GPU.
    cross = [terms @ terms[known].T, 1 + by_shares, same * (1 + by_shares), np.outer(bump, bump[known])]
    cross += [same * near_regime, same * near_shape]
    own, ones = 1 + (shares**2).sum(axis=1), np.ones(len(rows))
    return np.array(cross), np.array([(terms**2).sum(axis=1), own, own, bump**2, ones, ones])


def _term_shares(laws: Estimator, rows: pd.DataFrame) -> Array:
    """Each term's share of each row. To first order, a change of prices moves log latency in proportion."""
    family = laws.family
    by_labels = {tuple(k.layout.labels[c] for c in family.labels): k.law for k in laws.kernels}
    shares = np.zeros((len(rows), len(family.terms)))
    for shape, positions in each_kernel(rows, family):
        law = by_labels[tuple(getattr(shape, column) for column in family.labels)]
        for term, share in zip(law.terms, law.latency_and_shares(family.counts(shape))[2], strict=True):
            shares[positions, family.terms.index(term)] = share
    return shares


def _regress(parts: tuple[Array, Array], known: Array, values: Array) -> tuple[Array, Array, Array]:
    """A Gaussian process: each row's mean and spread, and the leave-one-out misses in units of spread."""
    cross, own = parts
    among = np.concatenate([cross[:, known], [np.eye(len(known))]])

    def cost(shifts: Array) -> float:
        covariance = np.tensordot((_SPREADS * np.exp(shifts)) ** 2, among, 1)
        misfit = values @ np.linalg.solve(covariance, values)
        return float(misfit + np.linalg.slogdet(covariance)[1] + shifts @ shifts)

    shifts = minimize(cost, np.zeros(len(_SPREADS)), bounds=[(-4, 4)] * len(_SPREADS)).x
    variances = (_SPREADS * np.exp(shifts)) ** 2
    inverse, links = np.linalg.inv(np.tensordot(variances, among, 1)), np.tensordot(variances[:-1], cross, 1)
    weights = inverse @ values
    variance = variances[:-1] @ own + variances[-1] - (links @ inverse * links).sum(axis=1)
    return links @ weights, np.sqrt(variance), np.abs(weights) / np.sqrt(np.diag(inverse))
