"""Four ways to hide part of a table, and the score of an estimator on the hidden rows.

- `gaps`: every third interior size is hidden, on all curves at once.
- `sparse`: only a random tenth of the shapes is kept.
- `beyond`: training stops at an eighth of the largest size (a quarter, for attention).
- `unseen`: each architecture is hidden in turn; for the generic family, each fifth of the curves.

All dtype and backend variants of a shape fall on the same side, so none gives away its twin.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.checks import check_whole
from kernelscale.errors import KernelscaleError, choices, warn
from kernelscale.kernels import Family, recognise
from kernelscale.kernels.base import Array
from kernelscale.labels import select
from kernelscale.measurements import is_usable, read_measurements, work
from kernelscale.measurements.carried import STACK_COLUMNS
from kernelscale.tables import Source, load

HOLDOUTS = ("gaps", "sparse", "beyond", "unseen")
GENERIC_FOLDS = 5
# Shapes are numbered by these columns in this order, which fixes the random draw of `sparse`.
_SHAPE_COLUMNS = (
    "num_tokens", "batch_size", "isl", "seq_len", "step", "hidden_size", "inter_size", "topk",
    "num_experts", "moe_tp_size", "moe_ep_size", "num_heads", "num_key_value_heads", "head_dim",
    "nheads", "d_state", "n_groups", "chunk_size", "m", "n", "k", "message_size", "num_gpus",
)  # fmt: skip

Method = Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


def holdouts(table: pd.DataFrame, seed: int = 0) -> dict[str, list[Any]]:
    """For each hold-out, its folds: masks that are true for the hidden rows.

    >>> {name: len(folds) for name, folds in holdouts(load("mla_decode")).items()}
    {'gaps': 1, 'sparse': 1, 'beyond': 1, 'unseen': 4}
    """
    family = recognise(table)
    size = work(table)["size"].reset_index(drop=True)
    kernel = [table[c].to_numpy() for c in ("op_name", "kernel_source") if c in table] or np.zeros(len(table))
    by_kernel = size.groupby(kernel, dropna=False)
    rank = by_kernel.rank(method="dense")
    largest = by_kernel.transform("max")
    columns = [column for column in dict.fromkeys(_SHAPE_COLUMNS + family.dimensions) if column in table]
    shape = table.groupby(columns).ngroup().to_numpy()
    kept = np.random.default_rng(seed).random(shape.max() + 1) < 0.1
    architecture = table.groupby(list(family.architecture) or np.zeros(len(table))).ngroup().to_numpy()
    if family.is_generic:  # every row may be an architecture of its own
        architecture = architecture % GENERIC_FOLDS
    return {
        "gaps": [((rank % 3 == (2 + seed) % 3) & (rank > 1) & (size < largest)).to_numpy()],
        "sparse": [~kept[shape]],
        "beyond": [(size > largest / family.beyond_factor).to_numpy()],
        "unseen": [architecture == group for group in np.unique(architecture)],
    }


def fit_and_predict(
    train: pd.DataFrame, shapes: pd.DataFrame, *, correction: bool = True, calibrate: bool = True, **only: Any
) -> pd.DataFrame:
    """The package's own method: `fit` with these options, then `predict` and `details`.

    Args:
        train: The rows to fit.
        shapes: The rows to predict.
        correction: As in `fit`, and so are `calibrate` and `only`.

    >>> rows = load("mla_bmm").query("bmm_dtype == 'fp8' and num_heads == 8")
    >>> is_hidden = rows.num_tokens == 256
    >>> fit_and_predict(rows[~is_hidden], rows[is_hidden], calibrate=False).basis.tolist()
    ['interpolated', 'interpolated']
    """
    from kernelscale.estimator.fitting import fit_measurements

    measurements = read_measurements(train, only.pop("family", None), only)
    estimator = fit_measurements(measurements, correction=correction, calibrate=calibrate)
    shapes = shapes.filter(estimator.family.columns)
    return estimator.predict(shapes, warn=False).join(estimator.details(shapes).drop(columns="latency_ms"))


def held_out(
    table: Source,
    holdout: str,
    *,
    method: Method | None = None,
    seed: int = 0,
    max_folds: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Predict the rows of one hold-out, each from a fit that never saw it.

    The result has the table's index labels, the measurement as `true_ms`, the relative `error`, and what
    `method` returns. A hidden row whose labels never occur in training cannot be asked for, and keeps NaN.

    Args:
        table: Whatever `load` takes.
        holdout: "gaps", "sparse", "beyond" or "unseen".
        method: Takes the training rows and the hidden shapes, and returns a frame with `latency_ms`. The
            default is `fit_and_predict`.
        seed: Seeds whatever the hold-out draws at random.
        max_folds: Saves time on `unseen`, by hiding only that many architectures.
        **options: Those of `fit`.

    >>> bool(held_out("mla_bmm", "beyond", calibrate=False).error.abs().median() < 0.1)
    True
    """
    frame = load(table, family=options.pop("family", None))
    warn(*_unused(method, options))
    return predict_hidden(frame, holdout, method=method, seed=seed, max_folds=max_folds, **options)


def predict_hidden(
    table: pd.DataFrame,
    holdout: str,
    *,
    method: Method | None = None,
    seed: int = 0,
    max_folds: int | None = None,
    **options: Any,
) -> pd.DataFrame:
    """`held_out` for a table that is loaded already. It gives no warning."""
    if holdout not in HOLDOUTS:
        raise KernelscaleError(f"There is no hold-out {holdout!r}. {choices(holdout, HOLDOUTS)}")
    if max_folds is not None:
        max_folds = check_whole("max_folds", max_folds)
    family = recognise(table)
    # A fit cannot answer for the kernels or stacks that its options leave out, so they are not scored.
    chosen = options.keys() & {*family.text_columns, *STACK_COLUMNS}
    table = select(table[is_usable(table)], {} if method else {column: options[column] for column in chosen})
    frame = table.reset_index(drop=True)
    frame.attrs["family"] = family.key
    folds = holdouts(frame, seed)[holdout]
    parts = []
    for fold in sorted(np.random.default_rng(seed).permutation(len(folds))[:max_folds]):
        hidden = folds[fold]
        if hidden.all() or not hidden.any():
            raise KernelscaleError(
                f"The {holdout} hold-out would hide {'every' if hidden.any() else 'no'} row of this table. "
                "Measure more sizes and architectures, or use another hold-out."
            )
        parts.append(predict_fold(frame, hidden, method or partial(fit_and_predict, **options)))
    answers = pd.concat(parts)
    return answers.set_axis(table.index[answers.index])


def predict_fold(table: pd.DataFrame, hidden: Array, method: Method = fit_and_predict) -> pd.DataFrame:
    """A method's answers for the hidden rows of a table with distinct index labels, with their `error`."""
    asked = table[hidden & _has_seen_labels(table, ~hidden, recognise(table))]
    answers = method(table[~hidden], asked.drop(columns="latency")).reindex(table.index[hidden])
    true_ms = table.latency[hidden]
    return answers.assign(true_ms=true_ms, error=answers.latency_ms / true_ms - 1)


def _unused(method: Method | None, options: Iterable[str]) -> list[str]:
    names = sorted(options) if method else []
    return [
        f"{name} has no effect: it is an option of `fit`, and your method runs in its place."
        for name in names
    ]


def _has_seen_labels(table: pd.DataFrame, seen: Array, family: Family) -> Array:
    known = np.ones(len(table), bool)
    for columns in (family.labels, family.conditions):
        if present := [column for column in columns if column in table]:
            group = table.groupby(present, dropna=False).ngroup().to_numpy()
            known &= np.isin(group, group[seen])
    return known


def metrics(found: pd.DataFrame) -> dict[str, float]:
    """Summarise what `held_out` returns. All but `rows` are percentages, over the rows that were answered.

    `mean`, `median` and `p90` are of the absolute error. `coverage` is the share of measurements inside
    their interval, and `width` the median of the interval's length over the estimate.

    Args:
        found: Rows with `true_ms`, `latency_ms` and `error`, and with `low_ms` and `high_ms` if there are
            intervals.

    >>> found = pd.DataFrame({"true_ms": [1.0, 2.0], "latency_ms": [1.5, 2.0], "error": [0.5, 0.0]})
    >>> float(metrics(found)["mean"])
    25.0
    """
    columns = ["error", "true_ms", "latency_ms", "low_ms", "high_ms"]
    answered = found.dropna(subset="latency_ms").reindex(columns=columns)
    error = 100 * answered.error.abs()
    bounded = answered.dropna(subset="low_ms")
    return {
        "rows": len(found),
        "answered": 100 * len(answered) / len(found),
        "mean": error.mean(),
        "median": error.median(),
        "p90": error.quantile(0.9),
        "coverage": 100 * bounded.true_ms.between(bounded.low_ms, bounded.high_ms).mean(),
        "width": 100 * ((bounded.high_ms - bounded.low_ms) / bounded.latency_ms).median(),
    }


def score(table: Source, names: Iterable[str] = HOLDOUTS, **options: Any) -> pd.DataFrame:
    """The `metrics` of each named hold-out, one row each.

    Args:
        table: Whatever `load` takes.
        names: The hold-outs; by default, all four.
        **options: Those of `held_out`.

    >>> score("mla_bmm", ["gaps"]).columns.tolist()
    ['rows', 'answered', 'mean', 'median', 'p90', 'coverage', 'width']
    """
    frame = load(table, family=options.pop("family", None))
    warn(*_unused(options.get("method"), options.keys() - {"method", "seed", "max_folds"}))
    names = [names] if isinstance(names, str) else names
    scores = {name: metrics(predict_hidden(frame, name, **options)) for name in names}
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis("holdout")
