"""Take shapes one at a time, each the one that removes the most doubt about all the others.

Doubt is the posterior variance of log latency, which depends on where measurements are and not on their
values. Its matrix is dense, so large kernels are cut into blocks of similar curves.
"""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from kernelscale.analysis.plan_belief import Belief
from kernelscale.model.correction import Array

S = dict(pairs=40e6, big=5000, pool=12000, per=4, power=1.0, own=1.0)


def search(beliefs: list[Belief], budget: int, generator: np.random.Generator) -> Array:
    """The `rows` of up to `budget` unmeasured shapes, best first."""
    candidates = sum(int((~belief.measured).sum()) for belief in beliefs)
    share = min(1.0, max(S["pool"], S["per"] * budget) / candidates)
    rows = share * candidates + sum(int(belief.measured.sum()) for belief in beliefs)
    limit = int(np.clip(S["pairs"] / rows, 400, S["big"]))
    streams = []
    for belief in beliefs:
        free = generator.permutation(np.flatnonzero(~belief.measured))
        pool = free[: max(int(np.ceil(share * len(free))), 200)]
        blocks = _blocks(belief, np.concatenate([np.flatnonzero(belief.measured), pool]), limit)
        for number, block in enumerate(blocks):
            if not belief.measured[block].all():
                is_first = number == 0 and not belief.measured.any()
                streams.append(_greedy(belief, block, len(free) / len(pool), 1 / len(blocks), is_first))
    best = heapq.merge(*streams, key=lambda pick: -pick[0])
    return np.array([row for _, row in islice(best, min(budget, candidates))], np.intp)


def _blocks(belief: Belief, some: Array, limit: int) -> list[Array]:
    """Halve the shapes across their widest direction until each part is small. Curves stay whole if they can."""
    if len(some) <= limit:
        return [some]
    places = belief.places(some)
    axis = places[:, places.std(axis=0).argmax()]
    order = np.lexsort([belief.position.size[some], belief.curve[some], axis])
    return [
        block for half in np.array_split(order, 2) for block in _blocks(belief, some[np.sort(half)], limit)
    ]


def _greedy(
    belief: Belief, block: Array, weight: float, law_share: float, is_first: bool
) -> Iterator[tuple[float, int]]:
    """Each unmeasured shape of a block in turn, with the error that it is expected to save."""
    known = int(belief.measured[block].sum())  # they come first
    prior, noise = belief.covariance(block, law_share), belief.noise(block)
    if known:
        factor = cholesky(prior[:known, :known] + np.diag(noise[:known]), lower=True)
        told = solve_triangular(factor, prior[:known, known:], lower=True).astype(np.float32)
        prior, noise, block = prior[known:, known:] - told.T @ told, noise[known:], block[known:]
    weights = (weight * belief.scale[block]).astype(np.float32)
    free = np.ones(len(block), bool)
    while free.any():
        variance = np.maximum(prior.diagonal(), 0) + noise
        w = (weights * free / variance ** (S["power"] / 2)).astype(np.float32)
        reach = np.einsum("ij,ij,j->i", prior, prior, w).astype(float)
        steps = np.empty(
            (min(int(free.sum()), max(8, min(int((~free).sum()) // 2, 64))), len(block)), np.float32
        )
        for step in range(len(steps)):
            gain = np.where(
                free,
                reach / variance + S["own"] * w / weight * (variance - (variance - noise) ** 2 / variance),
                -np.inf,
            )
            best = int(gain.argmax())
            yield float(gain[best]) + 1e9 * is_first, int(belief.rows[block[best]])
            is_first, free[best], earlier = False, False, steps[:step]
            steps[step] = new = (prior[best] - earlier[:, best] @ earlier) / np.float32(variance[best] ** 0.5)
            pull = w * new
            reach += new * (new * (pull @ new) - 2 * (prior @ pull - (earlier @ pull) @ earlier))
            variance = np.maximum(variance - new**2, noise)
        prior -= steps.T @ steps
