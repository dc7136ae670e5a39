"""The fewest workers, and the highest rate, at which many deployments meet their latency targets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernelscale.kernels.base import Array, Number
from kernelscale.serving.closed_form.scheduler import load_of, serve
from kernelscale.serving.closed_form.step_times import StepTimes, join, take
from kernelscale.serving.closed_form.workers import Load
from kernelscale.serving.constants import Constants
from kernelscale.serving.estimate.evaluation import with_widths
from kernelscale.serving.estimate.intervals import shifted_times
from kernelscale.serving.sizing.space import Offer

MAX_WORKERS = 4096  # in each pool
FAST, ESTIMATE, SLOW = -1, 0, 1
_PRECISION = 1e-4  # of a search, relative; counts up to MAX_WORKERS come out exact
_ROWS_A_SOLVE = 256  # fewer cost as much, so a search tries several counts at once
_MOST_SPARE = 2**16  # goodput over the rate


class Fleets(NamedTuple):
    """Deployments with their targets, whose counts of workers are open. Each array has a row for each.

    Attributes:
        traffic: One with `prefill_workers` keeps some.
        widths: Those of TPOT and TTFT with one worker, and then with several.
        gpus_each: Those of a worker. A prefill worker has `prefill_gpus_each`.
        end: Where in their intervals the times must meet the targets: `FAST`, `ESTIMATE` or `SLOW`.
    """

    times: StepTimes
    traffic: Load
    constants: Constants
    widths: Array
    gpus_each: Array
    prefill_gpus_each: Array
    ttft_ms: Array
    tpot_ms: Array
    end: Array

    @property
    def is_disaggregated(self) -> Array:
        """Whether each has prefill workers."""
        return self.traffic.prefill_workers > 0

    def with_traffic(self, **values: Number) -> "Fleets":
        """With another `rate`, or other counts of `workers` and `prefill_workers`."""
        return self._replace(traffic=self.traffic._replace(**self._for_each(values)))

    def with_targets(self, **values: Number) -> "Fleets":
        """With another `ttft_ms`, `tpot_ms` or `end`."""
        return self._replace(**self._for_each(values))

    def _for_each(self, values: dict[str, Number]) -> dict[str, Number]:
        return {name: np.broadcast_to(value, len(self.end)) for name, value in values.items()}

    def latencies_ms(self) -> tuple[Array, Array]:
        """TTFT and TPOT at each one's `end`."""
        outcome = serve(self.times, self.traffic, self.constants)
        if not self.end.any():
            return outcome.ttft_ms, outcome.tpot_ms
        widths = np.where(self.traffic.workers > 1, self.widths[:, 2:].T, self.widths[:, :2].T)
        return shifted_times(self.times, self.traffic, self.constants, outcome, *self.end * widths)

    def meets(self) -> Array:
        """Whether each keeps up with its rate, within both targets."""
        ttft_ms, tpot_ms = self.latencies_ms()
        is_slow = tpot_ms > self.tpot_ms  # one token has no TPOT, which is no miss
        return np.asarray(np.isfinite(ttft_ms) & (ttft_ms <= self.ttft_ms) & ~is_slow)

    def least(
        self, pool: str, too_few: Number = 0, most: Number = MAX_WORKERS, precision: float = _PRECISION
    ) -> Array:
        """The fewest "workers" or "prefill_workers" that meet the targets; NaN if `most` do not."""
        return _least(
            self, lambda some, counts: some.with_traffic(**{pool: counts}), too_few, most, precision
        )

    def goodput(self) -> Array:
        """The highest rate within the targets, for counts that meet them at their own rate."""
        steps = round(1 / _PRECISION)

        def slowed(some: Fleets, divisor: Array) -> Fleets:
            return some.with_traffic(rate=some.traffic.rate * (_MOST_SPARE * steps / divisor))

        return slowed(self, _least(self, slowed, steps, _MOST_SPARE * steps, _PRECISION)).traffic.rate

    def gpus(self, workers: Number, prefill_workers: Number) -> Array:
        """Those of both pools."""
        return np.asarray(workers * self.gpus_each + prefill_workers * self.prefill_gpus_each)

    def fewest(self, rivals: Array) -> pd.DataFrame:
        """The `workers`, `prefill_workers` and `gpus` of the smallest of those with one number in `rivals`.

        The others have NaN or more GPUs. So has every one for which no count will do.
        """
        plenty = np.where(self.is_disaggregated, MAX_WORKERS, 0)
        workers = self.with_traffic(prefill_workers=plenty).least("workers")
        best = np.where(self.is_disaggregated, np.nan, [workers, 0 * workers])
        is_open = self.is_disaggregated & ~np.isnan(workers)
        floor = np.full(len(workers), np.nan)
        floor[is_open] = take(self, is_open).with_traffic(workers=MAX_WORKERS).least("prefill_workers")
        # Neither pool can be smaller than beside plenty of the other, so few rivals need a closer look.
        is_open &= self.gpus(workers, floor) == _least_of(self.gpus(workers, floor), rivals)
        while is_open.any():
            tried = np.array([workers, np.full(len(workers), np.nan)])
            some = take(self, is_open).with_traffic(workers=workers[is_open])
            tried[1, is_open] = some.least("prefill_workers", floor[is_open] - 1)
            best = np.where(self.gpus(*tried) < np.nan_to_num(self.gpus(*best), nan=np.inf), tried, best)
            workers = np.where(is_open, workers + 1, workers)  # one more may spare a prefill worker
            is_open = (self.gpus(workers, floor) < _least_of(self.gpus(*best), rivals)) & (
                workers <= MAX_WORKERS
            )
        return pd.DataFrame({"workers": best[0], "prefill_workers": best[1], "gpus": self.gpus(*best)})


def list_fleets(servers: Sequence[Offer], ttft_ms: float, tpot_ms: float) -> tuple[pd.DataFrame, Fleets]:
    """The deployments that start, each with the number of its `server` and its `place` among that one's."""
    parts = []
    for number, server in enumerate(servers):
        rows, _ = with_widths(server.setup, server.rows, server.tuning)
        several, _ = with_widths(server.setup, server.rows.assign(workers=2), server.tuning)
        rows = rows.join(several[["tpot_width", "ttft_width"]].add_prefix("several_"))
        parts.append(rows.assign(server=number, place=rows.index, **server.tuning.constants._asdict()))
    rows = pd.concat(parts, ignore_index=True)
    fleets = Fleets(
        times=join([server.times for server in servers]),
        traffic=load_of(rows),
        constants=Constants(*rows[list(Constants._fields)].to_numpy(float).T),
        widths=rows[["tpot_width", "ttft_width", "several_tpot_width", "several_ttft_width"]].to_numpy(),
        gpus_each=(rows.tp * rows.dp).to_numpy(),
        prefill_gpus_each=(rows.prefill_tp * rows.prefill_dp).to_numpy(),
        ttft_ms=np.full(len(rows), ttft_ms),
        tpot_ms=np.full(len(rows), tpot_ms),
        end=np.full(len(rows), ESTIMATE),
    )
    return rows[rows.starts].reset_index(drop=True), take(fleets, rows.starts.to_numpy())


def _least_of(values: Array, groups: Array) -> Array:
    """For each value, the least of its group. NaN counts as infinite."""
    least = np.full(groups.max(initial=0) + 1, np.inf)
    np.fmin.at(least, groups, values)
    return least[groups]


def _least(
    fleets: Fleets, at: Callable[[Fleets, Array], Fleets], too_few: Number, most: Number, precision: float
) -> Array:
    """The least whole number, up to `most`, `at` which each meets its targets; NaN if there is none."""
    too_few = np.broadcast_to(too_few, len(fleets.end)).astype(float)
    enough = np.where(at(fleets, np.asarray(most)).meets(), most, np.nan)
    while (is_open := enough - too_few > np.maximum(1, precision * enough)).any():
        low, high = too_few[is_open, None] + 1, enough[is_open, None] - 1
        tries = max(_ROWS_A_SOLVE // is_open.sum(), 1)
        numbers = np.round(low * (high / low) ** np.linspace(0, 1, tries + 2)[1:-1])
        some = take(fleets, np.flatnonzero(is_open).repeat(tries))
        is_met = at(some, numbers.ravel()).meets().reshape(numbers.shape)
        enough[is_open] = np.where(is_met, numbers, high + 1).min(axis=1)
        too_few[is_open] = np.where(numbers < enough[is_open, None], numbers, low - 1).max(axis=1)
    return enough
