"""Why a framework would not start a candidate, hold its requests or keep up with them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.serving.candidates import split_of
from kernelscale.serving.closed_form.steps import with_limits
from kernelscale.serving.frameworks import refusal
from kernelscale.serving.model.step import Split
from kernelscale.serving.setup import Setup

_SHORT_CHUNK_TOKENS = 1024


def start_up_reasons(setup: Setup, rows: pd.DataFrame) -> Iterator[str]:
    """For each of the rows that `with_limits` returns, why it could serve no request; empty if it could."""
    refuse = cache(partial(refusal, setup.framework, setup.model, dtypes=setup.dtypes))
    # A prefill worker holds no output, and has a limit on running requests of its own.
    prompts = rows.assign(**split_of(rows, "prefill_")._asdict(), osl=1, max_running=1)
    pools = [_with_longest(setup, pool).itertuples() for pool in (rows, with_limits(setup, prompts))]
    for row, prompt in zip(*pools, strict=True):
        reasons = [
            _too_long(setup, row),
            refuse(Split(row.tp, row.ep, row.dp)),
            _no_room(setup, row) or _too_many_states(setup, row),
        ]
        if row.prefill_workers:
            theirs = refuse(Split(prompt.tp, prompt.ep, prompt.dp)) or _no_room(setup, prompt)
            if theirs and theirs not in reasons:
                reasons.append(f"On the prefill workers: {theirs}")
        yield " ".join(filter(None, reasons))


def _with_longest(setup: Setup, rows: pd.DataFrame) -> pd.DataFrame:
    """Add the `longest` request that must fit for the server to start, and whether it does."""
    longest = (rows.isl + rows.osl).to_numpy()
    if setup.framework.length_option and setup.server.max_model_len:
        longest = np.maximum(longest, setup.server.max_model_len)
    room = setup.memory.capacity(split_of(rows), longest, rows.draft_tokens.to_numpy())
    return rows.assign(longest=longest, has_room=(room.requests > 0) & (rows.max_batch > 0))


def _too_long(setup: Setup, row: Any) -> str:
    tokens = row.isl + row.osl
    if tokens <= setup.longest_tokens:
        return ""
    rejects = f"{setup.framework.title} rejects these requests: isl + osl is {tokens:,} tokens"
    if setup.server.max_model_len:
        return (
            f"{rejects}, and max_model_len is {setup.longest_tokens:,}. Raise it, or use shorter sequences."
        )
    return (
        f"{rejects}, and the config has {setup.longest_tokens:,} positions. If you serve the model with RoPE "
        f"scaling, give max_model_len={tokens} or more."
    )


def _no_room(setup: Setup, row: Any) -> str:
    if row.has_room:
        return ""
    if row.weights_gib >= row.usable_gib:
        lack = (
            f"The weights take {row.weights_gib:,.1f} GiB on each GPU, and {row.usable_gib:.1f} are usable."
        )
        # Under DP the experts see every group's tokens, so more GPUs can leave less room.
        short = replace(setup.memory, server=replace(setup.server, chunk_tokens=_SHORT_CHUNK_TOKENS))
        if row.weights_gib < short.usable_gib(Split(row.tp, row.ep, row.dp)):
            return f"{lack} Use a smaller chunk_tokens, whose activations leave more."
        return f"{lack} Use more GPUs or a narrower dtype."
    return (
        f"{setup.framework.title} does not start: the weights leave {row.usable_gib - row.weights_gib:.1f} "
        f"GiB on each GPU, which is no room for even one request of {row.longest:,} tokens. "
        "Use shorter sequences, more GPUs or a narrower dtype."
    )


def _too_many_states(setup: Setup, row: Any) -> str:
    if row.max_running <= row.state_slots:
        return ""
    framework = setup.framework
    requests = row.max_batch // row.dp
    return (
        f"{framework.title} does not start: it needs a recurrent state for each of "
        f"{row.max_running // row.dp:,} sequences, and about {row.state_slots // row.dp:,.0f} fit. Start it "
        f"with {framework.running_option} {requests}, which is all that fit at these lengths, and give "
        f"max_running={requests * row.dp}."
    )


def load_reason(row: Any) -> str:
    """Why a server that starts cannot take its load; empty if it can."""
    if row.rate >= row.max_rate:
        return (
            f"It is overloaded: {row.rate:,.4g} requests arrive in a second and at most {row.max_rate:,.4g} "
            "finish, so the queue grows. The TPOT is that of a full server. Use a lower rate or more workers."
        )
    if row.batch > row.max_batch and row.held > row.max_batch > 0:
        return (
            f"The cache takes {row.cache_gib:,.1f} GiB on each GPU, and the weights leave "
            f"{row.usable_gib - row.weights_gib:.1f}: room for {row.max_batch:,} of the {row.batch:,.0f} "
            "requests. Use a smaller batch, shorter sequences or more GPUs."
        )
    return ""
