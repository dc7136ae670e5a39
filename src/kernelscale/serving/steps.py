"""Which steps of each candidate are timed, so that the scheduler can draw lines between them."""

from typing import Any

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.memory import GIB
from kernelscale.serving.network import transfer_ms
from kernelscale.serving.setup import Setup, split_of
from kernelscale.serving.step import Part, Split, Step
from kernelscale.serving.step_times import Curve, StepTimes
from kernelscale.serving.timing import Timed


def with_limits(setup: Setup, rows: pd.DataFrame) -> pd.DataFrame:
    """Add `Setup.memory`, the framework's defaults, and how a prompt is cut into `chunks`."""
    framework = setup.framework
    rows = setup.memory(rows)
    default = framework.limits_on(setup.stack.device).max_running * rows.dp
    if framework.max_speculating:
        default = default.mask(rows.draft_tokens > 0, framework.max_speculating)
    sharers = np.where(framework.limits_are_shared, rows.prefill_dp, 1)
    rank_tokens = np.maximum(setup.chunk_tokens // sharers, 1)
    hold_steps = pd.Series(framework.hold_steps, rows.index).where(rows.dp > 1, 0)
    return rows.assign(
        max_running=rows.max_running.fillna(default).astype(int),
        hold_steps=rows.hold_steps.fillna(hold_steps).astype(int),
        rank_tokens=rank_tokens,
        chunks=-(-(rows.isl - rows.prefix_tokens) // rank_tokens),
    )


def most_running(rows: pd.DataFrame) -> Array:
    """The requests that one worker admits. Where none fits, it is timed as if memory were no object."""
    return np.where(rows.max_batch > 0, np.minimum(rows.max_batch, rows.max_running), rows.max_running)


def time_steps(setup: Setup, rows: pd.DataFrame) -> StepTimes:
    """The curves of each of the rows that `with_limits` returns."""
    limit = most_running(rows)
    most = np.fmin(limit, np.ceil(rows.batch / rows.workers)).to_numpy(int)
    doublings = 2 ** np.arange(max(np.ceil(np.log2(most.max())), 1) + 1, dtype=int)
    sequences = np.minimum(doublings, most[:, None])
    chunk_tokens = ((rows.isl - rows.prefix_tokens) / rows.chunks).to_numpy()
    dp, rank_tokens = rows.prefill_dp.to_numpy(), rows.rank_tokens.to_numpy()
    # One chunk, one on every rank, and then more until the step is full.
    per_rank = rank_tokens / chunk_tokens
    chunks = np.column_stack(
        [np.ones(len(rows)), *(dp * np.minimum(per_rank, n) for n in (1, 4, 16, np.inf))]
    )
    is_split = (rows.prefill_workers > 0).to_numpy()
    is_mixed = ~is_split & (not setup.framework.separate_prefill)

    grids = [(sequences, 0), (sequences * is_mixed[:, None], 1), (0, chunks)]
    steps = pd.concat([list_steps(setup, rows, *grid) for grid in grids], ignore_index=True)
    places = steps.groupby(list(steps), sort=False).ngroup().to_numpy()
    distinct = steps.drop_duplicates()
    timed = time_calls(setup, distinct)
    total_ms = np.sum([one.total_ms for one in timed], axis=0)[places]
    kernels = np.sum([_kernels(one) for one in timed], axis=0)[places]
    parts = np.split(total_ms, [sequences.size, 2 * sequences.size])
    decode_ms, mixed_ms, prefill_ms = (part.reshape(len(rows), -1) for part in parts)

    # A decoder's GPU receives its part of the cache. That of a narrower prefill worker sends several parts.
    sent_gib = setup.budget.request_gib(split_of(rows), rows.isl.to_numpy())
    sent_gib = sent_gib * (rows.tp / rows.prefill_tp).clip(lower=1).to_numpy()
    return StepTimes(
        decode=Curve(sequences, decode_ms),
        mixed=Curve(sequences, mixed_ms),
        prefill=Curve(chunks, prefill_ms),
        chunks=rows.chunks.to_numpy(),
        prompt_tokens=rows.isl.to_numpy(),
        sequence_share=np.where(is_mixed, (1 + rows.draft_tokens) / (rank_tokens * dp), 0),
        max_running=limit,
        kernels=kernels[2 * sequences.size :: chunks.shape[1]],
        is_eager=chunk_tokens > _graph_tokens(setup, rows),
        is_separate=np.full(len(rows), setup.framework.separate_prefill),
        dp=rows.dp.to_numpy(),
        stream_tokens=rows.stream_tokens.to_numpy(),
        hold_steps=rows.hold_steps.to_numpy(),
        transfer_ms=np.where(is_split, transfer_ms(setup.stack.device, GIB * sent_gib), 0),
    )


def list_steps(setup: Setup, rows: pd.DataFrame, sequences: Number, chunks: Number) -> pd.DataFrame:
    """Steps with so many decoding sequences and chunks. An array has a column for each step of a row."""
    sequences, chunks, row = np.broadcast_arrays(sequences, chunks, np.arange(len(rows))[:, None])
    sequences, chunks, rows = sequences.ravel(), chunks.ravel(), rows.iloc[row.ravel()]
    has_prompts, has_sequences = chunks > 0, sequences > 0
    split = Split(*np.where(has_prompts, split_of(rows, "prefill_"), split_of(rows)))

    # A rank's last chunk may be a part of one, so its tokens are dealt evenly to a whole number of them.
    prompts = np.where(chunks > 1, split.dp * np.ceil(chunks / split.dp - 1e-9), chunks).astype(int)
    uncached = (rows.isl - rows.prefix_tokens).to_numpy()
    new = uncached / rows.chunks.to_numpy() * chunks / np.maximum(prompts, 1)
    cached = rows.prefix_tokens.to_numpy() + (uncached - new) / 2

    # Longer outputs stay longer, so a running request is a little past the middle of the mean one.
    context = (rows.isl + rows.osl * (1 + rows.length_spread**2 / 3) // 2).to_numpy()
    padded = np.where(has_prompts, sequences, split.dp * setup.framework.padded(-(-sequences // split.dp)))
    # The padding of a graph reads no cache, which the mean context makes up for.
    context = np.ceil(context * -(-sequences // split.dp) / np.maximum(-(-padded // split.dp), 1)).astype(int)
    columns: dict[str, Any] = split._asdict()
    columns |= {"prompts": prompts, "new": new, "cached": np.where(has_prompts, cached, 0)}
    columns |= {"sequences": padded, "context": context}
    return pd.DataFrame(columns).assign(draft_tokens=np.where(has_sequences, rows.draft_tokens, 0))


def time_calls(setup: Setup, steps: pd.DataFrame) -> list[Timed]:
    """Every call of the steps that `list_steps` returns."""
    leaves_node = (steps.tp * steps.dp > setup.stack.device.node_gpus).to_numpy()
    timed = []
    for chosen in (leaves_node, ~leaves_node):
        if not chosen.any():
            continue
        # These use another exchange than the rest, whose places a copy of the first one fills.
        some = steps.iloc[np.where(chosen, np.arange(len(steps)), chosen.argmax())]
        prompts = Part(*(some[column].to_numpy() for column in ("prompts", "new", "cached")))
        decodes = Part(some.sequences.to_numpy(), 1, some.context.to_numpy())
        calls = setup.time(some, Step((prompts, decodes._replace(new=1 + some.draft_tokens.to_numpy()))))
        if some.draft_tokens.any():
            drafts = decodes._replace(sequences=np.maximum(decodes.sequences, 1))
            calls += setup.time_drafts(some, Step((drafts,)))
        timed += [one._replace(total_ms=np.where(chosen, one.total_ms, 0)) for one in calls]
    return timed


def _kernels(timed: Timed) -> Array:
    """The kernels of a call in each step. The element-wise ones are a single call."""
    return np.where(timed.total_ms > 0, timed.call.shape.get("kernels", 1) * timed.call.calls, 0)


def _graph_tokens(setup: Setup, rows: pd.DataFrame) -> Number:
    """The most tokens of a step with prompts that runs as graphs."""
    framework = setup.framework
    if not framework.graphs_plain_models:
        return framework.graph_tokens
    is_plain = set(setup.model.kinds) <= {"attention", "windowed attention", "MLP", "MoE"}
    has_graphs = is_plain & (rows.dp == 1) & (rows.draft_tokens == 0) & (rows.prefill_workers == 0)
    return np.where(has_graphs, setup.chunk_tokens, framework.graph_tokens)
