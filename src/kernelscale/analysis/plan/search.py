"""Take shapes one at a time, each the one that removes the most posterior variance from all the others.

Measuring shape i gains Σⱼ wⱼ·Kᵢⱼ² / (Kᵢᵢ + noise). K is dense, so a long list of candidates is sampled, and a
large kernel is cut into blocks of similar curves, which compete for the budget.
"""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from kernelscale.analysis.plan.belief import Belief
from kernelscale.kernels.base import Array

POOL, POOL_PER_PICK, POOL_PER_KERNEL = 7000, 4, 200  # the least numbers of candidates to weigh
MAX_PAIRS = 30e6  # in the matrices of all blocks together
BLOCK_ROWS = (400, 3000)
STEPS_AT_ONCE = 48  # picks between two updates of a block's matrix


def greedy_search(beliefs: list[Belief], budget: int, generator: np.random.Generator) -> Array:
    """The `rows` of up to `budget` unmeasured shapes, best first."""
    candidates = sum(int((~belief.measured).sum()) for belief in beliefs)
    budget = min(budget, candidates)
    share = min(1.0, max(POOL, POOL_PER_PICK * budget) / candidates)
    rows = share * candidates + sum(int(belief.measured.sum()) for belief in beliefs)
    limit = int(np.clip(MAX_PAIRS / rows, *BLOCK_ROWS))
    streams = []
    for belief in beliefs:
        free = generator.permutation(np.flatnonzero(~belief.measured))
        pool = free[: max(int(np.ceil(share * len(free))), POOL_PER_KERNEL)]
        blocks = _blocks(belief, np.concatenate([np.flatnonzero(belief.measured), pool]), limit)
        for number, block in enumerate(blocks):
            if unknown := int((~belief.measured[block]).sum()):
                # Uneven weights keep two dtypes on one grid from getting the very same shapes.
                weights = len(free) / len(pool) * generator.uniform(0.75, 1.25, unknown)
                picks = _pick(belief, block, weights, 1 / len(blocks))
                streams.append(picks if number or belief.measured.any() else _urgent(picks))
    best = heapq.merge(*streams, key=lambda pick: -pick[0])
    return np.array([row for _, row in islice(best, budget)], np.intp)


def _urgent(picks: Iterator[tuple[float, int]]) -> Iterator[tuple[float, int]]:
    """A kernel without any measurement has no estimate at all, so its first goes before every second."""
    gain, row = next(picks)
    yield 1e9 + gain, row
    yield from picks


def _blocks(belief: Belief, some: Array, limit: int) -> list[Array]:
    """Halve the shapes, between curves and across their widest direction, until each part is small."""
    if len(some) <= limit:
        return [some]
    places = belief.places(some)
    widest = places[:, places.std(axis=0).argmax()]
    order = np.lexsort([belief.residuals.position.size[some], belief.residuals.curve[some], widest])
    halves = (some[np.sort(half)] for half in np.array_split(order, 2))
    return [block for half in halves for block in _blocks(belief, half, limit)]


def _pick(belief: Belief, block: Array, weights: Array, law_share: float) -> Iterator[tuple[float, int]]:
    """Each unmeasured shape of a block in turn, with the error that it is expected to save."""
    rows = belief.rows[block[~belief.measured[block]]]
    covariance, noise, difficulty = _given_measurements(belief, block, law_share)
    free = np.ones(len(rows), bool)
    while free.any():
        variance = np.maximum(covariance.diagonal(), 0) + noise
        # The mean error is a sum of standard deviations, so a cut in variance counts more where it is small.
        worth = (weights * difficulty * free / np.sqrt(variance)).astype(np.float32)
        reach = np.einsum("ij,ij,j->i", covariance, covariance, worth).astype(float)
        steps = np.empty((min(int(free.sum()), STEPS_AT_ONCE), len(rows)), np.float32)
        for step in range(len(steps)):
            gain = np.where(free, reach / variance, -np.inf)
            best = int(gain.argmax())
            yield float(gain[best]), int(rows[best])
            free[best] = False
            earlier = steps[:step]
            steps[step] = (covariance[best] - earlier[:, best] @ earlier) / variance[best] ** 0.5
            new = steps[step]
            weighted = worth * new
            reach += new * (
                new * (weighted @ new) - 2 * (covariance @ weighted - (earlier @ weighted) @ earlier)
            )
            variance = np.maximum(variance - new**2, noise)
        covariance -= steps.T @ steps


def _given_measurements(belief: Belief, block: Array, law_share: float) -> tuple[Array, Array, Array]:
    """The covariance and noise of a block's unmeasured shapes, and how far nearby residuals exceed both."""
    known = int(belief.measured[block].sum())  # they come first
    prior = belief.covariance(block, law_share)
    noise = belief.noise(block)
    if not known:
        return prior, noise, np.ones(len(block))
    factor = cholesky(prior[:known, :known] + np.diag(noise[:known]), lower=True)
    root = solve_triangular(factor, np.eye(known), lower=True)
    told = root.astype(np.float32) @ prior[:known, known:]
    # Each measurement's leave-one-out residual, in standard deviations; 0.8 is the usual one.
    left_out = np.abs(root.T @ root @ belief.residuals.values[block[:known]]) / np.linalg.norm(root, axis=0)
    surprise = np.where(belief.has_law, np.minimum(left_out / 0.8, 4), 1)
    spread = np.sqrt(prior.diagonal())
    nearness = np.maximum(prior[:known, known:] / np.outer(spread[:known], spread[known:]), 0.01) ** 4
    difficulty = (surprise @ nearness + (surprise.sum() + 5) / (known + 5)) / (nearness.sum(axis=0) + 1)
    return prior[known:, known:] - told.T @ told, noise[known:], difficulty
