"""The hold-out that no fit can make for itself: measure one value of a column, and ask for the others."""

import numpy as np
import pandas as pd

from kernelscale.errors import KernelscaleError, choices
from kernelscale.estimator.fitting import MIN_ROWS
from kernelscale.holdouts import Method, fit_and_predict, predict_fold
from kernelscale.measurements import Measurements
from kernelscale.measurements.shapes import whole_curves

MAX_FITTED = 1500
MAX_HIDDEN = 500


def hide_column(
    measurements: Measurements, column: str, *, seed: int = 0, method: Method = fit_and_predict
) -> pd.DataFrame:
    """Fit one kernel at one value of a column, and predict its rows at the others, as `held_out` does.

    The `seed` draws a row, whose labels and value are kept, and cuts both sides of a large table. The result
    is empty where that kernel has too few rows at the value, or none at another.

    >>> from kernelscale.measurements import prepare
    >>> answers = hide_column(prepare("mla_decode"), "batch_size")
    >>> set(answers.basis)
    {'extrapolated'}
    """
    family, table = measurements.family, measurements.table
    if column not in family.number_columns:
        raise KernelscaleError(f"{column!r} is no numeric column. {choices(column, family.number_columns)}")
    generator = np.random.default_rng(seed)
    drawn = table.iloc[generator.integers(len(table))]
    text = list(family.text_columns)
    kernel = table[(table[text] == drawn[text]).all(axis=1)]
    fitted = kernel[kernel[column] == drawn[column]]
    hidden = kernel.drop(index=fitted.index)
    if len(fitted) < MIN_ROWS or hidden.empty:
        return pd.DataFrame()
    fitted = whole_curves(fitted, family, MAX_FITTED, generator)
    hidden = hidden.sample(min(len(hidden), MAX_HIDDEN), random_state=generator)
    rows = pd.concat([fitted, hidden])
    return predict_fold(rows, rows.index.isin(hidden.index), method)
