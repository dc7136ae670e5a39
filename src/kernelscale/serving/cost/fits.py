"""The fits that time a model's kernels. Each is made when it is first needed, and kept in the cache."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kernelscale.cache import cached_table, is_remembered, remembered_fit
from kernelscale.estimator import Estimator
from kernelscale.kernels.base import Array
from kernelscale.labels import select
from kernelscale.measurements import check_measurements
from kernelscale.tables import Source, checksum

if TYPE_CHECKING:
    from kernelscale.estimator.fitting import Laws

# A GEMM table has some 500 weight shapes, and a model needs a handful. So its correction is fitted in blocks.
BLOCK_COLUMNS = {"gemm": ("n", "k")}
BLOCK_GAPS = 3  # between the measured values of a column. A block's rows reach one value further each way

Block = tuple[tuple[str, int, int], ...]  # columns with their lowest and highest value; none for all rows


@dataclass(eq=False)
class LazyFit:
    """Fits without intervals of the rows that `only` selects.

    Attributes:
        grid: The sorted values of each column that the rows are cut into blocks by.
    """

    table: Source
    only: dict[str, Any]
    family: str | None = None
    grid: Mapping[str, list[int]] = field(default_factory=dict)
    fitted: dict[Block, Estimator] = field(default_factory=dict)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The rows as the table has them."""
        return select(cached_table(self.table, self.family).frame, self.only)

    def __call__(self, block: Block = ()) -> Estimator:
        """The laws of all rows, with the correction of one block's."""
        if block not in self.fitted:
            self.fitted[block] = remembered_fit(self._key(block), lambda: self._laws.corrected(block))
        return self.fitted[block]

    def blocks(self, shape: Mapping[str, Any]) -> Iterator[tuple[Block, Array | slice]]:
        """The blocks that some shapes lie in, each with the positions of its shapes.

        >>> fit = LazyFit("gemm", {}, grid={"n": [2**power for power in range(5, 17)]})
        >>> list(fit.blocks({"n": np.array([64, 3000, 4096])}))
        [((('n', 32, 512),), array([0])), ((('n', 1024, 32768),), array([1, 2]))]
        """
        if not self.grid:
            yield (), slice(None)
            return
        numbers = [_block_numbers(values, shape[column]) for column, values in self.grid.items()]
        distinct, which = np.unique(
            np.column_stack(np.broadcast_arrays(*numbers)), axis=0, return_inverse=True
        )
        for position, row in enumerate(distinct.tolist()):
            ends = zip(self.grid, map(_block_ends, self.grid.values(), row), strict=True)
            yield tuple((column, *both) for column, both in ends), np.flatnonzero(which == position)

    def is_cached(self, block: Block) -> bool:
        """Whether a block needs no fitting."""
        return block in self.fitted or is_remembered(self._key(block))

    @cached_property
    def _laws(self) -> "Laws":
        from kernelscale.estimator.fitting import Laws

        return Laws.fit(check_measurements(cached_table(self.table, self.family), self.only))

    @cached_property
    def _checksum(self) -> str:
        return checksum(self.table)

    def _key(self, block: Block) -> str:
        return repr((self._checksum, self.family, sorted(self.only.items()), block))


def find_grid(family: str, rows: pd.DataFrame) -> dict[str, list[int]]:
    """The `grid` of a fit. It is empty unless the rows fill most of one, so that no block lacks rows."""
    grid = {column: sorted(rows[column].unique().tolist()) for column in BLOCK_COLUMNS.get(family, ())}
    cells = np.prod([len(values) for values in grid.values()])
    return grid if grid and rows.groupby(list(grid)).ngroups > 0.9 * cells else {}


def fit_together(wanted: Iterable[tuple[LazyFit, Block]]) -> None:
    """Make the missing fits side by side: in threads, or on the backend of `joblib.parallel_config`."""
    missing: dict[LazyFit, list[Block]] = {}
    for fit, block in dict.fromkeys(wanted):
        if not fit.is_cached(block):
            missing.setdefault(fit, []).append(block)
    if len(missing) < 2:
        return
    from joblib import Parallel, delayed

    from kernelscale.estimator.fitting import THREAD_POOLS

    # The limit holds for the whole process, so the first fit to end must not lift it for the others.
    with THREAD_POOLS.limit(limits=1):
        pool = Parallel(n_jobs=-1, prefer="threads", batch_size=1)
        results = pool(delayed(_fit_blocks)(fit, blocks) for fit, blocks in missing.items())
    for fit, fitted in zip(missing, results, strict=True):
        fit.fitted.update(fitted)


def _fit_blocks(fit: LazyFit, blocks: list[Block]) -> dict[Block, Estimator]:
    return {block: fit(block) for block in blocks}


def _block_numbers(values: list[int], asked: Array) -> Array:
    gap = np.clip(np.searchsorted(values, asked) - 1, 0, max(len(values) - 2, 0))
    return np.asarray(gap // BLOCK_GAPS)


def _block_ends(values: list[int], number: int) -> tuple[int, int]:
    first, last = number * BLOCK_GAPS - 1, (number + 1) * BLOCK_GAPS + 1
    return values[max(first, 0)], values[min(last, len(values) - 1)]
