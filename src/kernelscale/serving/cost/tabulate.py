"""Time a model's kernels at the points of a `StepCost`'s tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.cost.step_cost import Batch, StepCost, Table
from kernelscale.serving.cost.timing import Timed, fit_ahead, time_call
from kernelscale.serving.model.step import Call, Driver, Part, Split, Step
from kernelscale.serving.setup import Setup


def _octaves(parts: int) -> Array:
    """Zero, and whole numbers that cut each doubling into so many parts."""
    points = np.outer(2.0 ** np.arange(45), 1 + np.arange(parts) / parts)
    return np.unique([0, *points.ravel().astype(int)])


# A GEMM's time jumps just past a tile, and graphs come in multiples of 8, so each edge has a point
# on both sides.
_TILE_EDGES = np.array([*range(64, 1024, 64), *range(1024, 8193, 128)])
_TOKENS = np.unique([*range(16), *range(16, 521, 8), *_TILE_EDGES, *(_TILE_EDGES + 1), *_octaves(4)])
_FLAG = np.array([0, 1])
_LATTICES = {
    "dense": (_FLAG, _TOKENS),
    "experts": (_FLAG, _TOKENS),
    "prompt_attention": (_octaves(4), _octaves(8), _octaves(2)),
    "decode_attention": (_TOKENS, _octaves(4)),
    "head": (_TOKENS,),
}


class Wanted(NamedTuple):
    """One split and its speculative tokens, with steps like those that it will be asked about."""

    split: Split
    draft_tokens: int
    batches: Batch


def tabulate(setup: Setup, wanted: Sequence[Wanted]) -> list[StepCost]:
    """A `StepCost` for each. Only the points around its `batches` are timed, and all splits together.

    The points come from fixed lattices, so a step's time never depends on what else was asked.
    """
    coordinates = [one.batches.coordinates(one.split.dp, one.draft_tokens) for one in wanted]
    axes, sizes, calls = {}, {}, {}
    for name, lattices in _LATTICES.items():
        axes[name] = [tuple(map(_around, lattices, at[name])) for at in coordinates]
        grids = [np.reshape(np.meshgrid(*own, indexing="ij"), (len(own), -1)) for own in axes[name]]
        sizes[name] = [grid.shape[1] for grid in grids]
        tp, ep, dp, drafts = np.repeat([[*one.split, one.draft_tokens] for one in wanted], sizes[name], 0).T
        calls[name] = _CALLS[name](setup, Split(tp, ep, dp), drafts, *np.hstack(grids))
    fit_ahead(setup.stack, [call for some in calls.values() for call in some])

    tables: list[dict[str, Table]] = [{} for _ in wanted]
    for name, some in calls.items():
        values = np.zeros((sum(sizes[name]), 2))
        for call in some:
            timed = time_call(setup.stack, call, len(values))
            values += np.column_stack([timed.total_ms, _kernels(timed)])
        parts = np.split(values, np.cumsum(sizes[name])[:-1])
        for own, own_axes, part in zip(tables, axes[name], parts, strict=True):
            own[name] = Table(own_axes, part.reshape(*map(len, own_axes), 2))
    return [StepCost(one.split.dp, one.draft_tokens, **own) for one, own in zip(wanted, tables, strict=True)]


def _around(lattice: Array, values: Number) -> Array:
    """The points of a lattice that are at some values, or else next to them."""
    below = np.searchsorted(lattice, values, side="right") - 1
    above = np.minimum(np.searchsorted(lattice, values), len(lattice) - 1)
    return lattice[np.union1d(below, above)]


def _kernels(timed: Timed) -> Array:
    """The kernels of a call in each step. The element-wise ones are a single call."""
    return np.where(timed.total_ms > 0, timed.call.shape.get("kernels", 1) * timed.call.calls, 0)


def _driven_by(driver: Driver, setup: Setup, split: Split, part: Part) -> list[Call]:
    return [call for call in setup.calls(split, Step((part,))) if call.driver == driver]


def _single_tokens(has_prompts: Array, tokens: Array) -> Part:
    """So many sequences of one new token, which count as prompts if nothing is cached."""
    return Part(tokens, 1, 1 - has_prompts)


def _dense(setup: Setup, split: Split, _drafts: Array, has_prompts: Array, tokens: Array) -> list[Call]:
    return _driven_by("rank tokens", setup, split, _single_tokens(has_prompts, tokens * split.dp))


def _experts(setup: Setup, split: Split, _drafts: Array, has_prompts: Array, tokens: Array) -> list[Call]:
    return _driven_by("all tokens", setup, split, _single_tokens(has_prompts, tokens))


def _head(setup: Setup, split: Split, _drafts: Array, tokens: Array) -> list[Call]:
    return _driven_by("sampled tokens", setup, split, Part(tokens * split.dp, 1))


def _prompt_attention(
    setup: Setup, split: Split, drafts: Array, prompts: Array, new: Array, cached: Array
) -> list[Call]:
    part = Part(np.where(new > 0, prompts * split.dp, 0), new, cached)
    return [*_driven_by("lengths", setup, split, part), *setup.draft_calls(split, drafts, prompts=part)]


def _decode_attention(
    setup: Setup, split: Split, drafts: Array, sequences: Array, context: Array
) -> list[Call]:
    part = Part(np.where(context > 0, sequences * split.dp, 0), 1 + drafts, context)
    return [*_driven_by("lengths", setup, split, part), *setup.draft_calls(split, drafts, decodes=part)]


_CALLS: dict[str, Callable[..., list[Call]]] = {
    "dense": _dense,
    "experts": _experts,
    "prompt_attention": _prompt_attention,
    "decode_attention": _decode_attention,
    "head": _head,
}
