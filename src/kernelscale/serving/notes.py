"""What a reader should know about one estimate: what stands in, what is in doubt and what is unchecked."""

from collections.abc import Iterator

from kernelscale.serving.doubts import doubts
from kernelscale.serving.frameworks import precision_notes
from kernelscale.serving.layers.exchange import can_exchange
from kernelscale.serving.setup import Setup
from kernelscale.serving.step import Split
from kernelscale.serving.timing import Timed

_CALIBRATED_KINDS = ("attention", "MLP", "MoE")  # the layers of the runs behind the constants and intervals
_NOTABLE_SHARE = 0.1  # of a phase's time; the rows behind a lesser call are not examined


def list_notes(setup: Setup, split: Split, phases: list[list[Timed]], tokens: int) -> tuple[str, ...]:
    """The notes on the steps of a prefill and a decode, for requests of so many `tokens`."""
    timed = [one for phase in phases for one in phase]
    notes = [
        *_on_tables(setup, timed),
        *_on_rows(setup, phases),
        *_on_server(setup, split),
        *setup.model.notes,
        *precision_notes(setup.model, setup.dtypes, setup.stack.device),
        *setup.budget.notes(split),
    ]
    if tokens > setup.model.max_tokens:
        notes.append(f"isl + osl is {tokens:,}, past the {setup.model.max_tokens:,} positions in the config.")
    return tuple(dict.fromkeys(filter(None, notes)))


def _on_tables(setup: Setup, timed: list[Timed]) -> Iterator[str]:
    stack = setup.stack
    for call, source, *_ in timed:
        if not source:
            continue
        yield call.stand_in
        yield source.stand_in
        if source.fused_ms:
            yield (
                f"Each quantised product counts {1000 * source.fused_ms:.1f} µs less than in its table. That "
                "is its extra launch time over 16 bits, for work that a server can fuse with other kernels."
            )
        if call.family != "nccl" and not source.table.startswith(f"{stack.name}/"):
            yield f"{stack.name} has no {call.family} table, so {source.table} stands in."
    # Small kernels that only move bytes have no table on any stack.
    untimed = [one.call for one in timed if not one.source and set(one.call.shape) != {"kernels", "bytes"}]
    if untimed:
        names = ", ".join(dict.fromkeys(call.name for call in untimed))
        yield f"{stack.name} has no timings of: {names}. Each is a lower bound from peak rates."


def _on_rows(setup: Setup, phases: list[list[Timed]]) -> Iterator[str]:
    doubted: dict[tuple[str, str], dict[str, None]] = {}
    for phase in phases:
        phase_ms = sum(one.total_ms.item() for one in phase)
        for call, source, *_, total_ms in phase:
            if source and total_ms.item() >= _NOTABLE_SHARE * phase_ms:
                for doubt in doubts(setup.stack, source, call):
                    doubted.setdefault((source.table, doubt), {})[call.name] = None
    for (table, doubt), names in doubted.items():
        yield f"Doubt the time of {', '.join(names)}: the nearest rows of {table} {doubt}."


def _on_server(setup: Setup, split: Split) -> Iterator[str]:
    framework = setup.budget.framework
    if framework.separate_prefill:
        yield "This framework's measured runs disagree on burst_share, so set it if you know your traffic."
    if can_exchange(split) and framework.default_exchange and setup.stack.lacks(framework.default_exchange):
        yield (
            f"By default {framework.title} sends tokens to their experts by an all-to-all over NVLink, which "
            f"no table times on {setup.stack.device.name}. The collectives listed stand in."
        )
    if setup.exchange not in ("", framework.default_exchange) and not can_exchange(split):
        yield "all_to_all has no effect on this split: it takes dp > 1, and an ep of all the GPUs."
    if others := [kind for kind in setup.model.kinds if kind not in _CALIBRATED_KINDS]:
        yield f"No serving run behind the constants and the intervals had {' or '.join(others)}."
