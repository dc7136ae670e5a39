"""The kernel time of any step of one worker, as the sum of a few small tables."""

from itertools import product
from typing import NamedTuple

import numpy as np

from kernelscale.kernels.base import Array, Number


class Work(NamedTuple):
    """What one GPU does in a step: the time of its kernels, and how many it launches."""

    kernel_ms: Array
    kernels: Array


class Table(NamedTuple):
    """The `Work` at the points of a grid. The last dimension of `values` has its two fields."""

    axes: tuple[Array, ...]
    values: Array

    def __call__(self, *at: Number) -> Array:
        """Linear interpolation along each axis, which goes on in a straight line past its ends.

        >>> Table((np.array([0, 10]),), np.array([[1.0, 5], [3, 5]]))(np.array([5, 20])).tolist()
        [[2.0, 5.0], [5.0, 5.0]]
        """
        neighbours = [_neighbours(axis, value) for axis, value in zip(self.axes, at, strict=True)]
        total = np.zeros(2)
        for corner in product(*neighbours):
            places, weights = zip(*corner, strict=True)
            total = total + np.prod(np.broadcast_arrays(*weights), axis=0)[..., None] * self.values[places]
        return total


def _neighbours(axis: Array, value: Number) -> list[tuple[Number, Number]]:
    """The places of the points around a value, each with its weight."""
    if len(axis) == 1:
        return [(np.zeros(np.shape(value), int), np.ones(np.shape(value)))]
    upper = np.clip(np.searchsorted(axis, value), 1, len(axis) - 1)
    passed = (value - axis[upper - 1]) / (axis[upper] - axis[upper - 1])
    return [(upper - 1, 1 - passed), (upper, passed)]


class Batch(NamedTuple):
    """What a step holds over all ranks. Each field may be an array, with an element for each of many steps.

    So many `prompts` each add `new` tokens to `cached` ones, and so many `sequences` decode after a mean
    `context`.
    """

    prompts: Number = 0
    new: Number = 0
    cached: Number = 0
    sequences: Number = 0
    context: Number = 0

    def coordinates(self, dp: int, draft_tokens: int) -> dict[str, tuple[Number, ...]]:
        """Where it lies in each table of a `StepCost`. The ranks wait for the busiest one."""
        rank_prompts, rank_sequences = -(-self.prompts // dp), -(-self.sequences // dp)
        has_prompts = np.where(self.prompts > 0, 1, 0)
        new, checked = np.ceil(self.new), 1 + draft_tokens
        return {
            "dense": (has_prompts, rank_prompts * new + rank_sequences * checked),
            "experts": (has_prompts, self.prompts * new + self.sequences * checked),
            "prompt_attention": (rank_prompts, self.new, self.cached),
            "decode_attention": (rank_sequences, self.context),
            "head": (rank_prompts + rank_sequences * checked,),
        }


class StepCost(NamedTuple):
    """The steps of one model on one split. A scheduler needs nothing else, and no kernel table.

    Attributes:
        dense: Matrices, norms and collectives, by whether a step has prompts and by one rank's tokens.
        experts: The routed experts, by the same and by the tokens of all ranks.
        prompt_attention: By one rank's prompts, and by their new and cached tokens.
        decode_attention: By one rank's sequences and their context. It includes drafting for them.
        head: The output head, by one rank's tokens that need logits.
    """

    dp: int
    draft_tokens: int
    dense: Table
    experts: Table
    prompt_attention: Table
    decode_attention: Table
    head: Table

    def __call__(self, batch: Batch) -> Work:
        """The work of each step."""
        coordinates = batch.coordinates(self.dp, self.draft_tokens)
        total = sum((getattr(self, name)(*at) for name, at in coordinates.items()), np.zeros(2))
        return Work(total[..., 0], total[..., 1])
