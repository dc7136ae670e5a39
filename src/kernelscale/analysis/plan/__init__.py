"""Choose the shapes that are most worth measuring."""

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from kernelscale.analysis.plan.belief import beliefs
from kernelscale.analysis.plan.search import greedy_search
from kernelscale.checks import check_whole
from kernelscale.errors import KernelscaleError, warn
from kernelscale.kernels import Family, recognise
from kernelscale.kernels.base import Array
from kernelscale.labels import UNSPECIFIED, find_label
from kernelscale.measurements import Measurements, read_measurements
from kernelscale.shapes import shape_columns
from kernelscale.tables import Source, load, read_shapes
from kernelscale.tables.collection import is_name
from kernelscale.tables.names import LATENCY_EXPONENTS


def plan(
    shapes: Source,
    budget: int = 200,
    *,
    measured: Source | None = None,
    family: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """The rows of `shapes` that are most worth measuring, best first, with their index.

    Each row is the one expected to cut the error of `fit` most, averaged over all of `shapes`, given the
    rows before it. No shape is chosen twice, so a budget above the candidates returns each of them once.

    Args:
        shapes: The candidates: a DataFrame, a path or a table's name. Latencies in it play no part.
        budget: How many rows to choose.
        measured: The table so far. Its shapes are not chosen again, and its latencies show where the
            estimator is weak.
        family: The kernel family, where the columns do not settle it.
        seed: Another seed gives another plan, about as good.

    >>> chosen = plan("mla_bmm", budget=40)
    >>> len(chosen), chosen.index.is_unique, chosen.bmm_dtype.nunique()
    (40, True, 2)
    """
    budget = check_whole("budget", budget)
    seed = check_whole("seed", seed, least=0)
    given, typed = _read(shapes, family)
    known = None
    if measured is not None and not (isinstance(measured, pd.DataFrame) and len(measured) == 0):
        known = read_measurements(measured, family)
        warn(*known.warnings)
    kind = known.family if known else recognise(typed, family)
    if missing := [c for c in kind.dimensions if c not in typed and c not in kind.derived]:
        raise KernelscaleError(
            f"The candidates lack {', '.join(missing)}, which a {kind.name} shape needs. Add what is missing."
        )
    if known and not family and _other_family(typed, kind):
        raise KernelscaleError(
            f"The candidates are {recognise(typed).name} shapes, but the measurements are of {kind.name}. "
            "Plan each family on its own."
        )
    offered = shape_columns(_spelt_as(known.rows, typed, kind) if known else typed, kind)
    chosen = choose_shapes(kind, offered, known, budget, seed)

    labels = list(kind.labels)
    measured_kernels = [known.rows[labels]] if known else []
    kernels = len(pd.concat([offered[labels], *measured_kernels]).drop_duplicates())
    reached = len(pd.concat([offered[labels].iloc[chosen], *measured_kernels]).drop_duplicates())
    if reached < kernels:
        warn(
            f"A budget of {budget:,} leaves {kernels - reached:,} of {kernels:,} kernels without a "
            "measurement, so a fit cannot answer for them. Raise the budget, or plan for fewer dtypes and "
            "backends."
        )
    return given.iloc[chosen]


def choose_shapes(
    family: Family, shapes: pd.DataFrame, known: Measurements | None, budget: int, seed: int
) -> Array:
    """`plan` for what `shape_columns` returns: the positions of the chosen rows. It gives no warning."""
    rows = shapes.assign(latency=np.nan, place=np.arange(len(shapes)))
    if known:
        rows = pd.concat([known.rows.assign(place=-1), rows])
    # Sorting makes the choice independent of the order of the rows.
    rows = rows.drop_duplicates(family.columns).sort_values(list(family.columns), ignore_index=True)
    if not (rows.place >= 0).any():
        return np.empty(0, np.intp)
    with threadpool_limits(1):
        kernels = beliefs(family, rows, known.device if known else None)
        chosen = greedy_search(kernels, budget, np.random.default_rng(seed))
    return np.asarray(rows.place.to_numpy()[chosen])


def _read(shapes: Source, family: str | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The candidates as they will be returned, and their typed columns without any latency."""
    if isinstance(shapes, pd.DataFrame):
        given = shapes
    else:
        given = load(shapes, family=family) if is_name(shapes) else read_shapes(shapes)
    return given, read_shapes(given.drop(columns=list(LATENCY_EXPONENTS), errors="ignore"))


def _other_family(shapes: pd.DataFrame, family: Family) -> bool:
    try:
        return recognise(shapes) is not family
    except KernelscaleError:  # the columns alone do not say, so the measurements do
        return False


def _spelt_as(measured: pd.DataFrame, shapes: pd.DataFrame, family: Family) -> pd.DataFrame:
    """Give the candidates the measurements' labels, so that a measured shape is known as one."""
    for column in family.text_columns:
        present = sorted(measured[column].unique())
        if column not in shapes:
            if len(present) > 1:
                raise KernelscaleError(
                    f"The candidates lack {column}, for which the measurements have {', '.join(present)}. "
                    "Add the column, or keep the measurements of one value."
                )
            shapes = shapes.assign(**{column: present[0]})
        elif present == [UNSPECIFIED]:
            if shapes[column].nunique() > 1:
                raise KernelscaleError(
                    f"The measurements lack {column}, for which the candidates have several values. "
                    "Add the column to the measurements."
                )
            shapes = shapes.drop(columns=column)
        else:
            renamed = {label: find_label(label, present) or label for label in shapes[column].unique()}
            shapes = shapes.assign(**{column: shapes[column].replace(renamed)})
    return shapes
