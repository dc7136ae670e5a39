"""Fit a law's prices in log space, with a robust loss and weak priors from the device's peaks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from kernelscale.kernels.base import Number, Term
from kernelscale.model.correction import Array
from kernelscale.model.law import Law

MAX_ROWS = 3000  # a dozen prices gain nothing from more
INDEPENDENT_ROWS = 100
TYPICAL_MISS = 0.05  # residuals larger than this count linearly, not squared
LAUNCH_MS = 0.003
SHARPNESS_RANGE = (1.0, 8.0)


def fit_law(
    terms: tuple[Term, ...], counts: Mapping[str, Number], latency_ms: Array, peaks_ms: Mapping[str, float]
) -> Law:
    """Price the terms that these rows use. `peaks_ms` gives the device's best time per byte and per FLOP.

    >>> terms = (Term("launch", "overhead", "call", "1"), Term("traffic", "memory", "byte", "n"))
    >>> traffic = np.geomspace(1e3, 1e9, 200)
    >>> law = fit_law(terms, {"launch": 1, "traffic": traffic}, 0.004 + 2.5e-10 * traffic, {})
    >>> [f"{price:.1e}" for price in law.prices_ms]
    ['4.0e-03', '2.5e-10']
    """
    terms = tuple(term for term in terms if term.name in counts)
    rows = _sample(len(latency_ms))
    counts = {t.name: np.broadcast_to(counts[t.name], latency_ms.shape)[rows] for t in terms}
    latency_ms = latency_ms[rows]
    peaks_ms = peaks_ms or _apparent_peaks_ms(terms, counts, latency_ms)
    priors = [_prior(term, counts[term.name], latency_ms, peaks_ms) for term in terms]
    centre, spread = np.array([*priors, (np.log(2.5), 0.5)]).T
    # Neighbouring rows miss together, so a large table must not drown the priors.
    spread *= min(1, INDEPENDENT_ROWS / len(rows)) ** 0.5

    def law_at(logs: Array) -> Law:
        return Law(terms, tuple(np.exp(logs[:-1]).tolist()), float(np.exp(logs[-1])))

    def residuals(logs: Array) -> Array:
        misses = np.log(law_at(logs).latency_ms(counts) / latency_ms) / TYPICAL_MISS
        return np.concatenate([misses * _soft_weight(misses), (logs - centre) / spread])

    def jacobian(logs: Array) -> Array:
        law = law_at(logs)
        misses = np.log(law.latency_ms(counts) / latency_ms) / TYPICAL_MISS
        slope = 1 / (np.hypot(1, misses) * _soft_weight(misses) * TYPICAL_MISS)
        return np.vstack([_sensitivities(law, counts) * slope[:, None], np.diag(1 / spread)])

    low, high = centre - 20, centre + 20
    low[-1], high[-1] = np.log(SHARPNESS_RANGE)
    return law_at(least_squares(residuals, centre, jacobian, (low, high), ftol=1e-6, max_nfev=80).x)


def with_errors(law: Law, counts: Mapping[str, Number], latency_ms: Array, curve: Array) -> Law:
    """Add standard errors, from a regression of the residuals on the law's sensitivities.

    Rows of one curve miss together, so the errors are clustered by curve where there are enough curves.
    """
    from statsmodels.regression.linear_model import WLS

    counts = {t.name: np.broadcast_to(counts[t.name], latency_ms.shape) for t in law.terms}
    misses = np.log(latency_ms / law.latency_ms(counts))
    design = _sensitivities(law, counts)
    errors = np.full(design.shape[1], np.inf)
    # A price that never matters, or that the others can stand in for, has no finite error.
    seen: list[int] = []
    sample = design[_sample(len(design))]
    for column in np.argsort(-np.abs(design).max(axis=0), kind="stable"):
        if np.linalg.matrix_rank(sample[:, [*seen, column]], tol=1e-3) > len(seen):
            seen.append(column)
    if len(misses) > len(seen) + 1:
        regression = WLS(misses, design[:, seen], weights=1 / np.hypot(1, misses / TYPICAL_MISS))
        clustered = len(np.unique(curve)) > 2 * len(seen)
        options = {"cov_type": "cluster", "cov_kwds": {"groups": curve}} if clustered else {"cov_type": "HC1"}
        errors[seen] = np.sqrt(np.abs(np.diag(regression.fit(**options).cov_params())))
    median_error = float(np.median(np.abs(np.expm1(-misses))))
    return replace(law, relative_errors=tuple(errors.tolist()), median_error=median_error)


def _sample(rows: int) -> Array:
    return np.sort(np.random.default_rng(0).permutation(rows)[:MAX_ROWS])


def _soft_weight(misses: Array) -> Array:
    """Scales a miss so that its square is the soft-L1 loss. SciPy's own would soften the priors too."""
    return np.asarray(np.sqrt(2 / (1 + np.hypot(1, misses))))


def _sensitivities(law: Law, counts: Mapping[str, Number]) -> Array:
    """How log latency moves with each log price, and with log sharpness."""
    parts = np.column_stack(law.contributions_ms(counts))
    total, step = parts.sum(axis=1), 1e-5
    sharper = replace(law, sharpness=law.sharpness * (1 + step)).latency_ms(counts)
    return np.column_stack([parts / total[:, None], np.log(sharper / total) / step])


def _ceiling_ms(count: Array, latency_ms: Array) -> float:
    """The highest price that the rows leave room for. A count near zero would leave room for any."""
    return float(np.quantile(latency_ms / np.maximum(count, 1), 0.02))


def _apparent_peaks_ms(
    terms: tuple[Term, ...], counts: Mapping[str, Array], latency_ms: Array
) -> dict[str, float]:
    """For an unknown GPU: twice the best rate that the rows show, so that rare terms get sane prices too."""
    peaks_ms: dict[str, float] = {}
    for term in terms:
        if term.unit in ("byte", "FLOP", "link byte") and not term.extra:
            price_ms = _ceiling_ms(counts[term.name], latency_ms) / 2
            peaks_ms[term.unit] = min(price_ms, peaks_ms.get(term.unit, np.inf))
    return peaks_ms


def _prior(term: Term, count: Array, latency_ms: Array, peaks_ms: Mapping[str, float]) -> tuple[float, float]:
    """The centre and the spread of a log price before the fit."""
    if term.unit == "call":
        return np.log(min(LAUNCH_MS, latency_ms.min() / 2)), 1.5
    if term.unit in peaks_ms:
        price_ms = peaks_ms.get(term.name, peaks_ms[term.unit])
        return (np.log(price_ms / 4), 2.0) if term.extra else (np.log(price_ms / 0.6), 0.7)
    return np.log(_ceiling_ms(count, latency_ms) / (10 if term.extra else 2)), 2.0
