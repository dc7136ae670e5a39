"""A server's scheduler, played step by step. It is the reference for the closed form in `serving`."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd


class Replay(NamedTuple):
    """What happened, in milliseconds from the start.

    Attributes:
        requests: Each one's `arrival_ms`, `ttft_ms` and `tpot_ms`.
        steps: Each one's `start_ms` and `step_ms`, its decoding `sequences` and its `prompt_tokens`.
    """

    requests: pd.DataFrame
    steps: pd.DataFrame


def replay(
    step_ms: Callable[[int, int], float], *, requests: int, isl: int, osl: int, batch: int | None = None,
    rate: float | None = None, arrivals: str = "poisson", length_spread: float = 0, chunk_tokens: int = 8192,
    max_running: int = 1024, is_separate: bool = False, dp: int = 1, hold_steps: int = 0,
    request_ms: float = 0, seed: int = 0,
) -> Replay:  # fmt: skip
    """Serve so many requests with steps that take `step_ms(sequences, prompt_tokens)`.

    Running requests decode, and waiting prompts fill what is left of `chunk_tokens` in their order. If
    prompts are `is_separate`, nobody decodes while any wait. A step is planned when the one before it
    starts, so it holds only what had arrived by then. With `dp` ranks, prompts are held for up to
    `hold_steps` until each rank has one. The traffic is as in `estimate_serving`.

    >>> run = replay(lambda sequences, tokens: 10 + tokens / 100, requests=2, batch=1, isl=1000, osl=5)
    >>> run.requests[["ttft_ms", "tpot_ms"]].mean().round(3).tolist()
    [20.0, 10.0]
    """
    random = np.random.default_rng(seed)
    scales = random.uniform(1 - length_spread, 1 + length_spread, (2, requests))
    prompt_left, outputs = np.rint(scales * [[isl], [osl]]).clip(1).astype(int)
    if rate is None:
        arrival_ms = [0.0] * min(batch or 1, requests)
    else:
        gaps = np.ones(requests) if arrivals == "even" else random.exponential(size=requests)
        arrival_ms = list(np.cumsum(gaps) * 1000 * requests / rate / gaps.sum())
    first_ms, last_ms = np.zeros((2, requests))
    waiting: deque[int] = deque()
    ending: dict[int, list[int]] = {}  # by the count of decoding steps
    steps = []
    now_ms = planned_ms = 0.0
    seen = running = decoded = finished = held = 0

    while finished < requests:
        if not running and not waiting:
            now_ms = planned_ms = max(now_ms, arrival_ms[seen] + request_ms)
        while seen < len(arrival_ms) and arrival_ms[seen] + request_ms <= planned_ms:
            waiting.append(seen)
            seen += 1
        budget = chunk_tokens if is_separate else chunk_tokens - running
        is_held = 0 < len(waiting) < dp <= running and held < hold_steps
        held = held + 1 if is_held else 0
        if is_held:
            budget = 0
        tokens = 0
        started: list[int] = []
        while waiting and tokens < budget and running + len(started) < max_running:
            taken = min(prompt_left[waiting[0]], budget - tokens)
            tokens += taken
            prompt_left[waiting[0]] -= taken
            if not prompt_left[waiting[0]]:
                started.append(waiting.popleft())
        sequences = 0 if is_separate and tokens else running
        steps.append((now_ms, step_ms(sequences, tokens), sequences, tokens))
        planned_ms = now_ms
        now_ms += steps[-1][1]
        if sequences:
            decoded += 1
        for request in started:
            first_ms[request] = now_ms
            ending.setdefault(decoded + outputs[request] - 1, []).append(request)
        done = ending.pop(decoded, [])
        last_ms[done] = now_ms
        running += len(started) - len(done)
        finished += len(done)
        # The user's next request is a moment too late for the plan that is made now.
        arrival_ms += [now_ms + 1e-9] * min(len(done), requests - len(arrival_ms))

    times = {"arrival_ms": arrival_ms, "ttft_ms": first_ms - arrival_ms}
    times["tpot_ms"] = (last_ms - first_ms) / np.where(outputs > 1, outputs - 1, np.nan)
    return Replay(
        pd.DataFrame(times),
        pd.DataFrame(steps, columns=["start_ms", "step_ms", "sequences", "prompt_tokens"]),
    )
