"""From the candidates of one stack to their results, reasons and notes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelscale.serving.calibration.saved import Calibration, CalibrationSource, open_calibration
from kernelscale.serving.calibration.upgrade import up_to_date
from kernelscale.serving.candidates import complete
from kernelscale.serving.closed_form.scheduler import load_of
from kernelscale.serving.closed_form.step_times import StepTimes
from kernelscale.serving.closed_form.steps import (
    list_steps,
    most_running,
    time_calls,
    time_steps,
    with_limits,
)
from kernelscale.serving.constants import Constants, Widths, built_in, with_given
from kernelscale.serving.cost.timing import ANALYTIC, Timed
from kernelscale.serving.estimate.intervals import count_unchecked, unchecked, widths_of, with_intervals
from kernelscale.serving.estimate.notes import list_notes
from kernelscale.serving.estimate.reasons import load_reason, start_up_reasons
from kernelscale.serving.notes import lines, warning_lines
from kernelscale.serving.setup import Setup

TIMES = ["ttft_ms", "ttft_low_ms", "ttft_high_ms", "tpot_ms", "tpot_low_ms", "tpot_high_ms"]
RATES = ["tokens_per_s_per_gpu", "requests_per_s", "max_rate", "running"]
RESULTS = [
    *TIMES, *RATES, "prefill_ms", "decode_step_ms", "weights_gib", "cache_gib", "usable_gib", "max_batch",
    "analytic_share",
]  # fmt: skip


class Tuning(NamedTuple):
    """The constants of an estimate, the framework's `widths`, and the user's calibration if there is one."""

    constants: Constants
    widths: Widths
    calibration: Calibration | None = None


class Evaluation(NamedTuple):
    """Complete candidates with their `RESULTS`, and the calls of two steps of each that could be timed.

    The steps alternate: one chunk of a prompt on an idle server, and then one that only decodes.
    """

    rows: pd.DataFrame
    timed: list[Timed]


def choose_tuning(
    setup: Setup, given: Mapping[str, float] | None, source: CalibrationSource | None
) -> Tuning:
    """The framework's constants, or else a calibration's, with those `given` in their place."""
    constants, widths = built_in(setup.stack.framework)
    calibration = None if source is None else up_to_date(open_calibration(source, setup.stack.framework))
    if calibration:
        constants = calibration.constants
    return Tuning(with_given(constants, {} if given is None else given), widths, calibration)


def evaluate(setup: Setup, asked: pd.DataFrame, tuning: Tuning, times: StepTimes | None = None) -> Evaluation:
    """Complete the candidates, and add whether each is `feasible`, its `RESULTS`, `reason` and `notes`.

    A search that has timed their steps already gives those `times`.
    """
    candidates = complete(setup.model, asked).assign(notes=pd.Series([()] * len(asked), asked.index))
    rows = candidates[candidates.reason == ""]
    if rows.empty:
        return Evaluation(candidates.assign(feasible=False, **dict.fromkeys(RESULTS, np.nan)), [])
    rows, features = with_widths(setup, with_limits(setup, rows), tuning)
    start_up = list(start_up_reasons(setup, rows))
    rows = _with_times(rows, times or time_steps(setup, rows), tuning.constants)
    rows, timed = _with_steps(setup, rows)
    reasons = zip(start_up, map(load_reason, rows.itertuples()), strict=True)
    rows["reason"] = [" ".join(filter(None, both)) for both in reasons]
    rows["is_overloaded"] = (rows.rate >= rows.max_rate) & (np.array(start_up) == "")
    rows["notes"] = pd.Series(list_notes(setup, rows, features, timed, tuning.calibration), rows.index)
    rows = pd.concat([rows, candidates.drop(rows.index)]).loc[candidates.index]
    return Evaluation(rows.astype(dict.fromkeys(RESULTS, float)).assign(feasible=rows.reason == ""), timed)


def with_widths(setup: Setup, rows: pd.DataFrame, tuning: Tuning) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Add each row's `tpot_width` and `ttft_width`. Also returns the unchecked features that widened them."""
    features, calibration = unchecked(setup, rows), tuning.calibration
    if calibration:
        features = features.drop(columns=list(calibration.features), errors="ignore")
    rows = rows.assign(
        unchecked=count_unchecked(features),
        has_experts=setup.model.has_experts,
        is_calibrated=calibration.covers(setup, rows) if calibration else False,
    )
    widths = widths_of(rows, tuning.widths)
    if calibration:
        own = widths_of(rows, tuning.widths, calibration.widths(tuning.widths))
        widths = np.where(rows.is_calibrated, own, np.maximum(own, widths))
    return rows.assign(tpot_width=widths[0], ttft_width=widths[1]), features


def _with_times(rows: pd.DataFrame, times: StepTimes, constants: Constants) -> pd.DataFrame:
    widths = rows.tpot_width.to_numpy(), rows.ttft_width.to_numpy()
    rows = rows.assign(**with_intervals(times, load_of(rows), constants, *widths))
    sequences = (1 + rows.running / rows.workers).clip(upper=rows.batch / rows.workers).to_numpy()
    with_graphs_ms = times.decode_ms(sequences, constants._replace(decode_launch_ms=0))
    return rows.assign(
        is_host_bound=times.decode_ms(sequences, constants) > 1.05 * with_graphs_ms,
        tokens_per_s_per_gpu=rows.requests_per_s * rows.osl / rows.gpus,
        launches_ms=times.launches_ms(constants),
    )


def _with_steps(setup: Setup, rows: pd.DataFrame) -> tuple[pd.DataFrame, list[Timed]]:
    """Add the kernel times of a typical prefill and decode, and the cache that the load fills."""
    wanted = np.ceil(rows.batch.fillna(rows.running.round().clip(lower=1)) / rows.workers).to_numpy(int)
    decoding = np.minimum(wanted, most_running(rows))
    timed = time_calls(setup, list_steps(setup, rows, np.outer(decoding, [0, 1]), np.array([1, 0])))
    total_ms = np.sum([one.total_ms for one in timed], axis=0).reshape(-1, 2)
    analytic_ms = np.sum([one.total_ms * (one.basis == ANALYTIC) for one in timed], axis=0).reshape(-1, 2)
    # In the life of one request, the server takes a prompt for each that runs, and decodes its output.
    repeats = np.column_stack([rows.chunks * decoding, rows.osl / (1 + rows.accepted_tokens)])
    held = np.minimum(wanted, rows.max_running)
    rows = rows.assign(
        prefill_ms=rows.chunks * total_ms[:, 0],
        decode_step_ms=total_ms[:, 1],
        analytic_share=(repeats * analytic_ms).sum(axis=1) / (repeats * total_ms).sum(axis=1),
        held=held * rows.workers,
        cache_gib=rows.passing_gib + rows.request_gib * -(-held // rows.dp),
        max_batch=rows.max_batch * rows.workers,
    )
    rows.loc[rows.max_batch == 0, [*TIMES, *RATES]] = np.nan
    return rows, timed


def with_note_texts(rows: pd.DataFrame) -> pd.DataFrame:
    """Replace each row's `notes` by their text, one a line, and add that of the `warnings` among them."""
    return rows.assign(notes=rows.notes.map(lines), warnings=rows.notes.map(warning_lines))
