"""The notes of each candidate: on its tables, its memory, its traffic and the evidence behind it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.serving.calibration.saved import Calibration
from kernelscale.serving.candidates import ACCEPTANCE, PREFILL_SPLIT
from kernelscale.serving.cost.notes import on_rows, on_tables
from kernelscale.serving.cost.timing import Timed, one_step
from kernelscale.serving.frameworks import precision_notes
from kernelscale.serving.model.layers.exchange import can_exchange
from kernelscale.serving.model.step import Split
from kernelscale.serving.notes import Note
from kernelscale.serving.setup import Setup

_HOST_BOUND = 1.5  # launches over kernels


def list_notes(
    setup: Setup,
    rows: pd.DataFrame,
    unchecked: pd.DataFrame,
    timed: list[Timed],
    calibration: Calibration | None,
) -> list[tuple[Note, ...]]:
    """Each row's notes. `timed` holds a prefill and then a decode for each.

    The tables' rows are examined once for each split, at its largest load. Of several candidates, only the
    rows behind the largest operations are, and without the audit.
    """
    on_model = list(_on_model(setup))
    splits = rows.groupby([*Split._fields, *PREFILL_SPLIT, "draft_tokens"], sort=False).ngroup().to_numpy()
    on_split = {}
    for split_number in np.unique(splits):
        place = int(np.argmax(np.where(splits == split_number, rows.decode_step_ms, 0)))
        phases = [one_step(timed, 2 * place), one_step(timed, 2 * place + 1)]
        split = Split(*(int(rows[name].iloc[place]) for name in Split._fields))
        on_split[split_number] = [
            *on_tables(setup.stack, [*phases[0], *phases[1]]),
            *on_rows(setup.stack, phases, is_thorough=len(rows) == 1),
            *_on_exchange(setup, split),
            *on_model,
            *setup.memory.notes(split),
        ]
    notes = []
    for row, split_number, features in zip(rows.itertuples(), splits, unchecked.to_numpy(), strict=True):
        on_evidence = _on_evidence(row, list(unchecked.columns[features]), calibration)
        on_load = [*_on_traffic(row), *_on_scheduler(setup, row), *_on_launches(row), *_on_features(row)]
        notes.append(tuple(dict.fromkeys([*on_split[split_number], *on_load, *on_evidence])))
    return notes


def _on_model(setup: Setup) -> Iterator[Note]:
    model, title = setup.model, setup.framework.title
    yield from (Note("assumption", text) for text in model.notes)
    yield from precision_notes(model, setup.dtypes, setup.stack.device)
    if setup.longest_tokens > model.max_tokens:
        yield Note(
            "setting",
            f"max_model_len={setup.longest_tokens:,} is past the {model.max_tokens:,} positions in the "
            "config, so the server needs RoPE scaling. Its effect on quality is not estimated.",
            "warning",
        )
    if setup.widens_cache:
        yield Note(
            "setting",
            f"On {setup.stack.device.name}, {title}'s default attention backend converts the whole FP8 KV "
            "cache to 16 bits in each layer of each decode step. A 16-bit KV cache avoids that time.",
            "warning",
        )
    if setup.as_measured:
        yield Note(
            "evidence",
            f"{title} runs that slow kernel for checkpoints with static FP8 scales, after tuning it at "
            "start-up. The intervals reach its untuned times. Dynamic or block scales use other kernels.",
        )


def _on_exchange(setup: Setup, split: Split) -> Iterator[Note]:
    framework, device = setup.framework, setup.stack.device
    if can_exchange(split) and framework.default_exchange and setup.stack.lacks(framework.default_exchange):
        yield Note(
            "stand-in",
            f"By default {framework.title} sends tokens to their experts by an all-to-all over NVLink, which "
            f"no table times on {device.name}. The collectives listed stand in.",
        )
    elif can_exchange(split) and not setup.exchange and split.gpus > device.node_gpus:
        yield Note(
            "setting",
            "Every GPU gathers the tokens of all nodes, which is slow. Give all_to_all if you use it.",
            "warning",
        )
    if setup.server.all_to_all and not can_exchange(split):
        yield Note(
            "setting", "all_to_all has no effect on this split: it takes dp > 1, and an ep of all the GPUs."
        )


def _on_traffic(row: Any) -> Iterator[Note]:
    if row.osl == 1:
        yield Note("assumption", "An output of one token has no TPOT.")
    if row.requests > row.batch > 1 and not row.length_spread:
        yield Note(
            "assumption",
            "With equal lengths, users who start together stay together, and wait for each other's prompts. "
            "A length_spread lets them drift apart, as they have in a steady state.",
        )


def _on_scheduler(setup: Setup, row: Any) -> Iterator[Note]:
    title = setup.framework.title
    if row.batch > row.workers * row.max_running:
        yield Note(
            "setting",
            f"A worker runs at most {row.max_running:,} requests at once, and the others queue. "
            "Raise max_running if your server does.",
        )
    if row.chunks > 1 and not setup.framework.chunks_prompts:
        yield Note(
            "setting", f"{title} takes a prompt past chunk_tokens only with chunked prefill on.", "warning"
        )
    if row.chunks > 1 and row.rank_tokens < setup.chunk_tokens:
        yield Note(
            "setting",
            f"{title} divides chunk_tokens among the ranks, so a prompt takes {row.chunks} "
            f"steps of up to {row.rank_tokens:,} tokens. Raise chunk_tokens if your server does.",
        )
    if row.hold_steps and row.dp > 1 and not row.prefill_workers:
        yield Note(
            "setting",
            f"A prompt waits up to {row.hold_steps} steps for one on every other rank, as with "
            "TensorRT-LLM's enable_balance. With hold_steps=0, each prompt stalls all ranks alone.",
        )


def _on_launches(row: Any) -> Iterator[Note]:
    if row.launches_ms > _HOST_BOUND * row.prefill_ms / row.chunks:
        yield Note(
            "evidence",
            f"Steps with prompts have no CUDA graph here, and take {row.launches_ms:,.0f} ms to launch, "
            "which is longer than their kernels. That rests on launch_ms, which varies much between models.",
        )
    if row.is_host_bound:
        yield Note(
            "setting",
            "This decode batch has no CUDA graph, so the GPU waits for the host to launch each kernel. "
            "Give pad_graphs and a larger max_graph_batch if your server has them.",
            "warning",
        )


def _on_features(row: Any) -> Iterator[Note]:
    if row.prefix_tokens:
        yield Note(
            "assumption",
            "Each request's prefix counts in full towards the cache, as if no two requests shared it.",
        )
    if row.draft_tokens:
        yield Note("assumption", "The drafter is one more block of this model, and shares its output head.")
    if row.is_accepted_guessed:
        yield Note(
            "assumption",
            f"accepted_tokens={row.accepted_tokens:.2f} is a guess: that each draft has a chance of "
            f"{ACCEPTANCE:.0%}. Give the figure that your server logs.",
        )


def _on_evidence(row: Any, unchecked: list[str], calibration: Calibration | None) -> Iterator[Note]:
    if unchecked:
        features = ", or ".join(unchecked)
        yield Note("evidence", f"No run behind the constants had {features}, so the intervals are wider.")
    if calibration:
        yield from calibration.notes
    if calibration and calibration.is_current and not row.is_calibrated:
        yield Note(
            "evidence",
            "The calibration's runs had another model, GPU, dtype or split. Its constants are used, but the "
            "intervals are no narrower than without it.",
        )
