"""What a reader should know about an estimate: what stands in, what is in doubt and what is unchecked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.serving.calibrated import Calibration
from kernelscale.serving.candidates import ACCEPTANCE, PREFILL_SPLIT
from kernelscale.serving.doubts import doubts
from kernelscale.serving.frameworks import precision_notes
from kernelscale.serving.layers.exchange import can_exchange
from kernelscale.serving.setup import Setup
from kernelscale.serving.step import Split
from kernelscale.serving.timing import Timed, one_step

_NOTABLE_SHARE = 0.1  # of a phase's time; the rows behind a lesser call are not examined
_HOST_BOUND = 1.5  # launches over kernels


def list_notes(
    setup: Setup,
    rows: pd.DataFrame,
    unchecked: pd.DataFrame,
    timed: list[Timed],
    calibration: Calibration | None,
) -> list[str]:
    """Each row's notes, one a line. `timed` holds a prefill and then a decode for each.

    The tables' rows are examined once for each split, at its largest load. Of several candidates, only the
    rows behind the largest operations are, and without the audit.
    """
    on_model = [*setup.model.notes, *precision_notes(setup.model, setup.dtypes, setup.stack.device)]
    splits = rows.groupby([*Split._fields, *PREFILL_SPLIT, "draft_tokens"], sort=False).ngroup().to_numpy()
    on_split = {}
    for split_number in np.unique(splits):
        place = int(np.argmax(np.where(splits == split_number, rows.decode_step_ms, 0)))
        phases = [one_step(timed, 2 * place), one_step(timed, 2 * place + 1)]
        split = Split(*(int(rows[name].iloc[place]) for name in Split._fields))
        on_split[split_number] = [
            *_on_tables(setup, [*phases[0], *phases[1]]),
            *_on_rows(setup, phases, is_thorough=len(rows) == 1),
            *_on_exchange(setup, split),
            *on_model,
            *setup.budget.notes(split),
        ]
    notes = []
    for row, split_number, features in zip(rows.itertuples(), splits, unchecked.to_numpy(), strict=True):
        on_evidence = _on_evidence(row, list(unchecked.columns[features]), calibration)
        on_load = [*_on_traffic(setup, row), *_on_scheduler(setup, row), *_on_features(row)]
        lines = [*on_split[split_number], *on_load, *on_evidence]
        notes.append("\n".join(dict.fromkeys(filter(None, lines))))
    return notes


def _on_tables(setup: Setup, timed: list[Timed]) -> Iterator[str]:
    stack = setup.stack
    for call, source, *_ in timed:
        if not source:
            continue
        yield call.stand_in
        yield source.stand_in
        if source.fused_ms:
            yield (
                f"Each quantised GEMM counts {1000 * source.fused_ms:.1f} µs less than in its table. That "
                "is its extra launch time over 16 bits, for work that a server can fuse with other kernels."
            )
        if call.family != "nccl" and not source.table.startswith(f"{stack.name}/"):
            lacked = (
                "rows for this split"
                if stack.tables.get(call.family, source.table) != source.table
                else "table"
            )
            yield f"{stack.name} has no {call.family} {lacked}, so {source.table} stands in."
    # Small kernels that only move bytes have no table on any stack.
    untimed = [one.call for one in timed if not one.source and set(one.call.shape) != {"kernels", "bytes"}]
    if untimed:
        names = ", ".join(dict.fromkeys(call.name for call in untimed))
        yield f"{stack.name} has no timings of: {names}. Each is a lower bound from peak rates."


def _on_rows(setup: Setup, phases: list[list[Timed]], *, is_thorough: bool) -> Iterator[str]:
    doubted: dict[tuple[str, str], dict[str, None]] = {}
    for phase in phases:
        totals_ms = [one.total_ms for one in phase]
        least_ms = _NOTABLE_SHARE * sum(totals_ms) if is_thorough else max(totals_ms)
        for call, source, *_, total_ms in phase:
            if source and total_ms >= least_ms:
                for doubt in doubts(setup.stack, source, call, audit=is_thorough):
                    doubted.setdefault((source.table, doubt), {})[call.name] = None
    for (table, doubt), names in doubted.items():
        yield f"Doubt the time of {', '.join(names)}: the nearest rows of {table} {doubt}."


def _on_exchange(setup: Setup, split: Split) -> Iterator[str]:
    framework, exchange = setup.framework, setup.deployment(split).exchange
    if can_exchange(split) and framework.default_exchange and setup.stack.lacks(framework.default_exchange):
        yield (
            f"By default {framework.title} sends tokens to their experts by an all-to-all over NVLink, which "
            f"no table times on {setup.stack.device.name}. The collectives listed stand in."
        )
    if can_exchange(split) and exchange != setup.exchange:
        yield f"Across nodes an all-to-all is taken to be on, though it is not {framework.title}'s default."
    if setup.exchange not in ("", framework.default_exchange) and not can_exchange(split):
        yield "all_to_all has no effect on this split: it takes dp > 1, and an ep of all the GPUs."


def _on_traffic(setup: Setup, row: Any) -> Iterator[str]:
    tokens = row.isl + row.osl
    if tokens > setup.model.max_tokens:
        yield f"isl + osl is {tokens:,}, past the {setup.model.max_tokens:,} positions in the config."
    if row.osl == 1:
        yield "An output of one token has no TPOT."
    if row.requests > row.batch > 1 and not row.length_spread:
        yield (
            "With equal lengths, users who start together stay together, and wait for each other's prompts. "
            "A length_spread lets them drift apart, as they have in a steady state."
        )


def _on_scheduler(setup: Setup, row: Any) -> Iterator[str]:
    if row.batch > row.workers * row.max_running:
        yield (
            f"A worker runs at most {row.max_running:,} requests at once, and the others queue. "
            "Raise max_running if your server does."
        )
    if row.chunks > 1 and not setup.framework.chunks_prompts:
        yield f"{setup.framework.title} takes a prompt past chunk_tokens only with chunked prefill on."
    if row.chunks > 1 and row.rank_tokens < setup.chunk_tokens:
        yield (
            f"{setup.framework.title} divides chunk_tokens among the ranks, so a prompt takes {row.chunks} "
            f"steps of up to {row.rank_tokens:,} tokens. Raise chunk_tokens if your server does."
        )
    if row.hold_steps and row.dp > 1 and not row.prefill_workers:
        yield (
            f"A prompt waits up to {row.hold_steps} steps for one on every other rank, as with "
            "TensorRT-LLM's enable_balance. With hold_steps=0, each prompt stalls all ranks alone."
        )
    if row.launches_ms > _HOST_BOUND * row.prefill_ms / row.chunks:
        yield (
            f"Steps with prompts have no CUDA graph here, and take {row.launches_ms:,.0f} ms to launch, "
            "which is longer than their kernels. That rests on launch_ms, which varies much between models."
        )


def _on_features(row: Any) -> Iterator[str]:
    if row.prefix_tokens:
        yield "Each request's prefix counts in full towards the cache, as if no two requests shared it."
    if row.draft_tokens:
        yield "A draft costs one more block of this model and its output head, whose memory is not counted."
    if row.is_accepted_guessed:
        yield (
            f"accepted_tokens={row.accepted_tokens:.2f} is a guess: that each draft has a chance of "
            f"{ACCEPTANCE:.0%}. Give the figure that your server logs."
        )


def _on_evidence(row: Any, unchecked: list[str], calibration: Calibration | None) -> Iterator[str]:
    if unchecked:
        yield f"No run behind the constants had {', or '.join(unchecked)}, so the intervals are wider."
    if calibration and not row.is_calibrated:
        yield (
            "The calibration's runs had another model, GPU, dtype or split. Its constants are used, but the "
            "intervals are no narrower than without it."
        )
