"""The hold-out of a GEMM's sizes that lie one token past a full tile, where its time steps up."""

from dataclasses import replace

import numpy as np
import pandas as pd

from kernelscale.estimator.fitting import fit_measurements
from kernelscale.kernels import find_revision
from kernelscale.kernels.base import Array
from kernelscale.kernels.gemm import TILE
from kernelscale.measurements import read_measurements


def edge_folds(table: pd.DataFrame) -> dict[str, list[Array]]:
    """Masks of the hidden rows. `edges` hides every other such size in turn, and `all edges` all at once.

    >>> folds = edge_folds(pd.DataFrame({"m": [1, 64, 65, 128, 129]}))
    >>> [np.flatnonzero(hidden).tolist() for hidden in folds["edges"] + folds["all edges"]]
    [[2], [4], [2, 4]]
    """
    is_past_edge = ((table.m % TILE == 1) & (table.m > TILE)).to_numpy()
    sizes = np.unique(table.m[is_past_edge])
    return {
        "edges": [table.m.isin(sizes[first::2]).to_numpy() for first in range(2)],
        "all edges": [is_past_edge],
    }


def without_steps(train: pd.DataFrame, shapes: pd.DataFrame) -> pd.DataFrame:
    """The answers of a law that has tiles of 64 only and no waves: revision 1 of the GEMM family."""
    measurements = replace(read_measurements(train), family=find_revision("gemm", 1))
    estimator = fit_measurements(measurements, calibrate=False)
    return estimator.predict(shapes.filter(estimator.family.columns), warn=False)
