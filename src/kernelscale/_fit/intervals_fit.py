"""Calibrate intervals on hold-outs made inside the training rows, each resembling one kind of query."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import nnls

from kernelscale._fit.gp import Hyperparameters
from kernelscale._fit.intervals import TAIL_GRID, Intervals, risks
from kernelscale._fit.kernel import Answer
from kernelscale._fit.kernel_fit import KernelRows
from kernelscale._fit.layout import number_rows
from kernelscale._fit.support import Basis
from kernelscale.devices import Device
from kernelscale.kernels.base import Array

SAMPLE_ROWS = 4500  # a larger table is thinned to about this many for each hold-out
ARCHITECTURE_FOLDS = 5
FEW_ROWS = 20
# Hold-outs can be luckier than real queries, so no risk is free. In the order of `risks`.
LEAST_COEFFICIENTS = np.array([0.002, 0.002, 0.002, 0, 0, 0.01, 0, 0, 0.01, 0.003, 0.003, 0.3])
# The mean log error assumed for each basis, until hold-outs of that basis outweigh it.
ASSUMED_ERRORS = (0.1, 0.1, 0.25, 0.3)
# In the order of `unvaried_risks`. `benchmarks/unvaried.py` learns them, by hiding whole columns.
UNVARIED_ERRORS = (0.135, 0.061, 0.193)

Fold = tuple[KernelRows, Array]


def calibrate_intervals(
    kernels: Sequence[KernelRows], hyperparameters: Hyperparameters | None, device: Device | None
) -> Intervals:
    """Refit without some rows, predict them, and learn how the errors grow with distance."""
    answer, true_ms = _held_out_answers(kernels, hyperparameters, device)
    errors = np.abs(np.log(answer.latency_ms / true_ms))
    design = np.column_stack(risks(answer))
    coefficients = _regress_on_risks(design, errors, answer.basis)
    expected = design @ coefficients
    overall = np.median(expected) if len(expected) else LEAST_COEFFICIENTS[-1] / 2
    quantiles = []
    for basis, assumed in zip(Basis, ASSUMED_ERRORS, strict=True):
        # Asking for a measured shape is like asking for its repeat, which only interpolation resembles.
        rows = answer.basis == max(basis, Basis.INTERPOLATED)
        typical = np.median(expected[rows]) if rows.any() else overall
        quantiles.append(_conformal_quantiles(errors[rows] / expected[rows], assumed / typical))
    model_error, *size_errors = UNVARIED_ERRORS
    if own_error := kernels[0].layout.family.unvaried_error:
        model_error = own_error(device)
    return Intervals(tuple(coefficients.tolist()), np.array(quantiles), (model_error, *size_errors))


def _held_out_answers(
    kernels: Sequence[KernelRows], hyperparameters: Hyperparameters | None, device: Device | None
) -> tuple[Answer, Array]:
    """The answers for the hidden rows of every fold, and their measurements."""
    share = min(1.0, SAMPLE_ROWS / sum(len(kernel.latency_ms) for kernel in kernels))
    answers = [np.empty((len(Answer._fields), 0))]
    true_ms = [np.empty(0)]
    for kernel in kernels:
        for rows, hidden in _folds(kernel, share):
            if hidden.any() and (~hidden).sum() >= 2:
                train = rows.take(~hidden)
                test = rows.take(hidden)
                model = train.fit_model(train.fit_law(device), hyperparameters)
                answers += [model.answer(*part) for part in test.by_condition]
                true_ms.append(test.latency_ms)
    return Answer.from_rows(np.concatenate(answers, axis=1)), np.concatenate(true_ms)


def _folds(kernel: KernelRows, share: float) -> Iterator[Fold]:
    """Rows to use, and which of them to hide."""
    generator = np.random.default_rng(0)
    # Whole models are dropped, so that those which remain are as densely measured as before.
    models = kernel.support.fixed if kernel.layout.family.is_generic else kernel.support.models
    model_of_curve, first = number_rows(list(models.T), len(models))
    model = model_of_curve[kernel.support.curve]
    rows = kernel.take(generator.permutation(len(first))[model] < share * len(first))
    size = rows.support.size

    _, rank = np.unique(size, return_inverse=True)
    is_interior = (rank > 0) & (rank < rank.max())
    lot = generator.permutation(len(size)) % 5
    for phase in range(1 if len(size) > 1000 else 3):
        yield rows, is_interior & (rank % 3 == (1 + phase) % 3)
        yield rows, lot == phase

    smallest = max(size.min(), 1)
    depth = np.clip((size.max() / smallest) ** (1 / 3), 1, 8)
    yield rows, size > size.max() / depth
    yield rows, size > size.max() / depth ** (2 / 3)
    yield rows, size < smallest * depth
    for batch in rows.support.batches[rows.support.curve].T:
        yield rows, batch > max(batch.max() / 4, batch.min())

    rows = kernel.take(generator.random(len(model)) < max(share, FEW_ROWS / len(model)))
    columns = [rows.numbers[column] for column in kernel.layout.family.architecture]
    architecture, _ = number_rows(columns, len(rows.latency_ms))
    for fold in range(ARCHITECTURE_FOLDS):
        yield rows, architecture % ARCHITECTURE_FOLDS == fold


def _regress_on_risks(design: Array, errors: Array, basis: Array) -> Array:
    """Iteratively reweighted non-negative least squares, in which each basis weighs the same."""
    coefficients = LEAST_COEFFICIENTS
    if not len(errors):
        return coefficients
    balance = (FEW_ROWS + np.bincount(basis)[basis]) ** -0.5
    expected = np.full(len(errors), errors.mean() + 1e-3)
    for _ in range(8):
        weights = balance / expected
        capped = np.minimum(errors, 6 * expected)  # an outlier says little about the usual error
        excess, _ = nnls(design * weights[:, None], (capped - design @ LEAST_COEFFICIENTS) * weights)
        coefficients = LEAST_COEFFICIENTS + excess
        expected = design @ coefficients
    return coefficients


def _conformal_quantiles(scores: Array, assumed: float) -> Array:
    """The scores' quantiles as far as they go, then an exponential tail. Few scores lean on `assumed`."""
    prior_weight = 1 / (1 + (len(scores) / FEW_ROWS) ** 2)
    scores = np.concatenate([[0], np.sort(scores)])
    tails = -np.log1p(-np.arange(len(scores)) / len(scores))
    past_the_last = np.maximum(TAIL_GRID - tails[-1], 0) * max(scores.mean(), 1)
    empirical = np.interp(TAIL_GRID, tails, scores) + past_the_last
    blended = (1 - prior_weight) * empirical + prior_weight * assumed * TAIL_GRID
    return np.asarray(np.maximum(empirical, blended))
