"""Which steps of each candidate are timed, so that the scheduler can draw lines between them."""

from typing import Any

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.candidates import split_of
from kernelscale.serving.closed_form.step_times import Curve, StepTimes
from kernelscale.serving.cost.network import transfer_ms
from kernelscale.serving.cost.step_cost import Batch, Work
from kernelscale.serving.cost.tabulate import Wanted, tabulate
from kernelscale.serving.cost.timing import Timed, fit_ahead, time_call
from kernelscale.serving.memory import GIB
from kernelscale.serving.model.step import Part, Split, Step
from kernelscale.serving.setup import Setup


def with_limits(setup: Setup, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the framework's `max_running`, how a prompt is cut into `chunks`, and a `Capacity` for each row.

    `max_batch` is the most requests that one worker holds at full length. `state_slots` are a worker's too.
    """
    framework = setup.framework
    default = framework.limits_on(setup.stack.device).max_running * rows.dp
    if framework.max_speculating:
        default = default.mask(rows.draft_tokens > 0, framework.max_speculating)
    max_running = rows.max_running.fillna(default).astype(int)
    sharers = np.where(framework.limits_are_shared, rows.prefill_dp, 1)
    rank_tokens = np.maximum(setup.chunk_tokens // sharers, 1)
    split, tokens = split_of(rows), (rows.isl + rows.osl).to_numpy()
    room = setup.memory.capacity(
        split, tokens, rows.draft_tokens.to_numpy(), max_running.to_numpy() / split.dp
    )
    return rows.assign(
        max_running=max_running,
        rank_tokens=rank_tokens,
        chunks=-(-(rows.isl - rows.prefix_tokens) // rank_tokens),
        weights_gib=room.weights_gib,
        usable_gib=room.usable_gib,
        request_gib=room.request_gib,
        passing_gib=room.passing_gib,
        max_batch=room.requests * split.dp,
        state_slots=room.state_slots * split.dp,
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
    ends = [sequences.size, 2 * sequences.size]

    def by_grid(values: Array) -> list[Array]:
        return [part.reshape(len(rows), -1) for part in np.split(values, ends)]

    work = _work(setup, steps)
    decode_ms, mixed_ms, prefill_ms = by_grid(work.kernel_ms)
    decode_kernels, _, prefill_kernels = by_grid(work.kernels)
    reach = np.zeros((len(rows), 2))
    if setup.as_measured:
        doubted_decode_ms, _, doubted_prefill_ms = by_grid(_work(setup.as_measured, steps).kernel_ms)
        decode_ratio = (doubted_decode_ms / decode_ms).max(axis=1)
        prefill_ratio = (doubted_prefill_ms / prefill_ms).max(axis=1)
        reach = np.log([np.maximum(decode_ratio, prefill_ratio), prefill_ratio]).T

    split, drafts = split_of(rows), rows.draft_tokens.to_numpy()
    is_plain = ((rows.dp == 1) & (rows.draft_tokens == 0) & ~is_split).to_numpy()
    users = np.where(rows.batch.isna(), np.nan, most / split.dp)

    # A decoder's GPU receives its part of the cache. That of a narrower prefill worker sends several parts.
    sent_gib = setup.memory.request_gib(split_of(rows), rows.isl.to_numpy())
    sent_gib = sent_gib * (rows.tp / rows.prefill_tp).clip(lower=1).to_numpy()
    return StepTimes(
        decode=Curve(sequences, decode_ms),
        mixed=Curve(sequences, mixed_ms),
        prefill=Curve(chunks, prefill_ms),
        chunks=rows.chunks.to_numpy(),
        prompt_tokens=rows.isl.to_numpy(),
        sequence_share=np.where(is_mixed, (1 + rows.draft_tokens) / (rank_tokens * dp), 0),
        max_running=limit,
        kernels=prefill_kernels[:, 0],
        decode_kernels=decode_kernels[:, 0],
        is_eager=chunk_tokens > setup.graphs.prompt_tokens(setup.chunk_tokens, is_plain),
        graphed_sequences=split.dp * setup.graphs.graphed_up_to(split, drafts, users),
        is_open=rows.batch.isna().to_numpy(),
        reach=reach,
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
    has_prompts = chunks > 0
    split = Split(*np.where(has_prompts, split_of(rows, "prefill_"), split_of(rows)))

    # A rank's last chunk may be a part of one, so its tokens are dealt evenly to a whole number of them.
    prompts = np.where(chunks > 1, split.dp * np.ceil(chunks / split.dp - 1e-9), chunks).astype(int)
    uncached = (rows.isl - rows.prefix_tokens).to_numpy()
    new = uncached / rows.chunks.to_numpy() * chunks / np.maximum(prompts, 1)
    cached = rows.prefix_tokens.to_numpy() + (uncached - new) / 2

    # Longer outputs stay longer, so a running request is a little past the middle of the mean one.
    context = (rows.isl + rows.osl * (1 + rows.length_spread**2 / 3) // 2).to_numpy()
    drafts = rows.draft_tokens.to_numpy()
    padded = split.dp * setup.graphs.padded(-(-sequences // split.dp), split, drafts)
    padded = np.where(has_prompts, sequences, padded)
    # The padding of a graph reads no cache, which the mean context makes up for.
    context = np.ceil(context * -(-sequences // split.dp) / np.maximum(-(-padded // split.dp), 1)).astype(int)
    columns: dict[str, Any] = split._asdict()
    columns |= {"prompts": prompts, "new": new, "cached": np.where(has_prompts, cached, 0)}
    columns |= {"sequences": padded, "context": context}
    return pd.DataFrame(columns).assign(draft_tokens=drafts)


def time_calls(setup: Setup, steps: pd.DataFrame) -> list[Timed]:
    """Every call of the steps that `list_steps` returns, each at its exact shape."""
    split, drafts = split_of(steps), steps.draft_tokens.to_numpy()
    prompts = Part(*(steps[column].to_numpy() for column in ("prompts", "new", "cached")))
    decodes = Part(steps.sequences.to_numpy(), 1 + drafts, steps.context.to_numpy())
    calls = setup.calls(split, Step((prompts, decodes)))
    calls += setup.draft_calls(split, drafts, prompts=prompts, decodes=decodes)
    fit_ahead(setup.stack, calls)
    return [time_call(setup.stack, call, len(steps)) for call in calls]


def _work(setup: Setup, steps: pd.DataFrame) -> Work:
    """The work of each of the steps that `list_steps` returns, from the `StepCost` of its split."""
    columns = [steps[name].to_numpy() for name in Batch._fields]
    places: dict[Any, Any] = steps.groupby([*Split._fields, "draft_tokens"]).indices
    wanted = [
        Wanted(Split(*split), drafts, Batch(*(column[own] for column in columns)))
        for (*split, drafts), own in places.items()
    ]
    work = np.empty((len(Work._fields), len(steps)))
    for own, one, cost in zip(places.values(), wanted, tabulate(setup, wanted), strict=True):
        work[:, own] = cost(one.batches)
    return Work(*work)
