"""Calibrate intervals on hold-outs made inside the training rows, each resembling one kind of query."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import nnls

from kernelscale.devices import Device
from kernelscale.fitting.kernel import KernelRows
from kernelscale.fitting.smoothness import Smoothness
from kernelscale.model.correction import Array
from kernelscale.model.curves import number_rows
from kernelscale.model.intervals import TAIL_GRID, Intervals, risks
from kernelscale.model.kernel import Answer
from kernelscale.model.support import BASES

SAMPLE_ROWS = 4500  # a larger table is thinned to about this many for each hold-out
ARCHITECTURE_FOLDS = 5
FEW_ROWS = 20
# Hold-outs can be luckier than real queries, so no risk is free. In the order of `risks`.
LEAST_PRICES = np.array([0.002, 0.002, 0.002, 0, 0, 0.01, 0, 0, 0.01, 0.003, 0.003, 0.3])
# The mean log error assumed for each basis, until hold-outs of that basis outweigh it.
ASSUMED_ERRORS = (0.1, 0.1, 0.25, 0.3)

Fold = tuple[KernelRows, Array]


def calibrate_intervals(
    kernels: Sequence[KernelRows], smoothness: Smoothness | None, device: Device | None
) -> Intervals:
    """Refit without some rows, predict them, and learn how the misses grow with distance."""
    share = min(1.0, SAMPLE_ROWS / sum(len(kernel.latency_ms) for kernel in kernels))
    answers, truths_ms = [np.empty((len(Answer._fields), 0))], [np.empty(0)]
    for kernel in kernels:
        for rows, hidden in _folds(kernel, share):
            if hidden.any() and (~hidden).sum() >= 2:
                train, test = rows.take(~hidden), rows.take(hidden)
                model = train.fit_model(train.fit_law(device), smoothness)
                answers += [model.answer(*part) for part in test.by_condition()]
                truths_ms.append(test.latency_ms)
    answer = Answer.from_rows(np.concatenate(answers, axis=1))
    errors = np.abs(np.log(answer.latency_ms / np.concatenate(truths_ms)))
    design = np.column_stack(risks(answer))
    prices = _price_risks(design, errors, answer.basis)
    expected = design @ prices
    typical = np.median(expected) if len(expected) else LEAST_PRICES[-1] / 2
    # Asking for a measured shape is like asking for its repeat, which only interpolation resembles.
    chosen = [answer.basis == max(basis, 1) for basis in range(len(BASES))]
    multiples = [
        _multiples(
            errors[rows] / expected[rows], assumed / (np.median(expected[rows]) if rows.any() else typical)
        )
        for rows, assumed in zip(chosen, ASSUMED_ERRORS, strict=True)
    ]
    return Intervals(tuple(prices.tolist()), np.array(multiples))


def _folds(kernel: KernelRows, share: float) -> Iterator[Fold]:
    """Rows to use, and which of them to hide."""
    generator, support = np.random.default_rng(0), kernel.support
    # Whole models are dropped, so that those which remain are as densely measured as before.
    model = number_rows(list(support.models.T), len(support.models))[0][support.curve]
    rows = kernel.take(generator.permutation(model.max() + 1)[model] < share * (model.max() + 1))
    size = rows.support.size
    rank = np.unique(size, return_inverse=True)[1]
    lot = generator.permutation(len(size)) % 5
    for phase in range(1 if len(size) > 1000 else 3):
        yield rows, (rank % 3 == (1 + phase) % 3) & (rank > 0) & (rank < rank.max())
        yield rows, lot == phase
    depth = min(8, (size.max() / max(size.min(), 1)) ** (1 / 3))
    yield rows, size > size.max() / depth
    yield rows, size > size.max() / depth ** (2 / 3)
    yield rows, size < max(size.min(), 1) * depth
    for batch in rows.support.batches[rows.support.curve].T:
        yield rows, batch > max(batch.max() / 4, batch.min())

    rows = kernel.take(generator.random(len(model)) < max(share, FEW_ROWS / len(model)))
    columns = [rows.numbers[column] for column in kernel.layout.family.architecture]
    architecture = number_rows(columns, len(rows.latency_ms))[0]
    for fold in range(ARCHITECTURE_FOLDS):
        yield rows, architecture % ARCHITECTURE_FOLDS == fold


def _price_risks(design: Array, errors: Array, basis: Array) -> Array:
    """Regress absolute errors on the risks, with no negative price and each basis weighing the same."""
    prices = LEAST_PRICES
    if len(errors):
        balance = (FEW_ROWS + np.bincount(basis)[basis]) ** -0.5
        expected = np.full(len(errors), errors.mean() + 1e-3)
        for _ in range(8):
            weights = balance / expected
            capped = np.minimum(errors, 6 * expected)  # an outlier says little about the usual miss
            excess = nnls(design * weights[:, None], (capped - design @ LEAST_PRICES) * weights)[0]
            prices = LEAST_PRICES + excess
            expected = design @ prices
    return prices


def _multiples(scores: Array, assumed: float) -> Array:
    """Conformal quantiles of the scores as far as they reach, with an exponential tail after that."""
    scores = np.concatenate([[0], np.sort(scores)])
    tails = -np.log1p(-np.arange(len(scores)) / len(scores))
    seen = np.interp(TAIL_GRID, tails, scores) + np.maximum(TAIL_GRID - tails[-1], 0) * max(scores.mean(), 1)
    doubt = 1 / (1 + ((len(scores) - 1) / FEW_ROWS) ** 2)
    return np.asarray(np.maximum(seen, (1 - doubt) * seen + doubt * assumed * TAIL_GRID))
