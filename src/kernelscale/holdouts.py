"""Four ways to hide part of a table, and the score of an estimator on the hidden rows.

- `gaps`: every third interior size is hidden, on all curves at once.
- `sparse`: only a random tenth of the shapes is kept.
- `beyond`: training stops at an eighth of the largest size (a quarter, for attention).
- `unseen`: each architecture is hidden in turn.

All dtype and backend variants of a shape fall on the same side, so none gives away its twin.
"""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kernelscale.errors import KernelscaleError, KernelscaleWarning, choices
from kernelscale.kernels import recognise
from kernelscale.measurements import is_usable, work
from kernelscale.tables import Source, load

HOLDOUTS = ("gaps", "sparse", "beyond", "unseen")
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
    family, size = recognise(table), work(table)["size"].reset_index(drop=True)
    kernel = [table[c].to_numpy() for c in ("op_name", "kernel_source") if c in table] or np.zeros(len(table))
    by_kernel = size.groupby(kernel, dropna=False)
    rank, largest = by_kernel.rank(method="dense"), by_kernel.transform("max")
    columns = [column for column in dict.fromkeys(_SHAPE_COLUMNS + family.dimensions) if column in table]
    shape = table.groupby(columns).ngroup().to_numpy()
    kept = np.random.default_rng(seed).random(shape.max() + 1) < 0.1
    architecture = table.groupby(list(family.architecture)).ngroup().to_numpy()
    return {
        "gaps": [((rank % 3 == (2 + seed) % 3) & (rank > 1) & (size < largest)).to_numpy()],
        "sparse": [~kept[shape]],
        "beyond": [(size > largest / family.beyond_factor).to_numpy()],
        "unseen": [architecture == group for group in np.unique(architecture)],
    }


def fit_and_predict(train: pd.DataFrame, shapes: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """The package's own method: `fit` with these options, then `predict` and `details`."""
    from kernelscale.fitting import fit

    model = fit(train, **options)
    return model.predict(shapes, warn=False).join(model.details(shapes).drop(columns="latency_ms"))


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
    `method(train, shapes)` returns; by default that is `fit_and_predict` with the `options` of `fit`. A
    hidden row whose labels never occur in training cannot be asked for, and keeps NaN. `max_folds` saves
    time on `unseen`, by hiding only that many architectures, drawn by the `seed`.

    >>> bool(held_out("mla_bmm", "beyond", calibrate=False).error.abs().median() < 0.1)
    True
    """
    if holdout not in HOLDOUTS:
        raise KernelscaleError(f"There is no hold-out {holdout!r}. {choices(holdout, HOLDOUTS)}")
    if max_folds is not None and not (isinstance(max_folds, int | np.integer) and max_folds > 0):
        raise KernelscaleError(f"max_folds={max_folds!r} is not a count. Use 1 or more, or None for all.")
    frame = load(table, family=options.pop("family", None))
    family, frame = recognise(frame), frame[is_usable(frame)]
    predict: Method = method or partial(fit_and_predict, **options)
    index, frame = frame.index, frame.reset_index(drop=True)
    frame.attrs["family"] = family.name
    folds, parts = holdouts(frame, seed)[holdout], []
    for fold in sorted(np.random.default_rng(seed).permutation(len(folds))[:max_folds]):
        hidden = folds[fold]
        if hidden.all() or not hidden.any():
            raise KernelscaleError(
                f"The {holdout} hold-out would hide {'every' if hidden.any() else 'no'} row of this table. "
                "Measure more sizes and architectures, or use another hold-out."
            )
        known = np.ones(len(frame), bool)
        for columns in (family.labels, family.conditions):
            if present := [column for column in columns if column in frame]:
                group = frame.groupby(present, dropna=False).ngroup().to_numpy()
                known &= np.isin(group, group[~hidden])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernelscaleWarning)  # each fold would repeat the table's
            answers = predict(frame[~hidden], frame[hidden & known].drop(columns="latency"))
        parts.append(answers.reindex(frame.index[hidden]))
    found = pd.concat(parts).assign(true_ms=lambda rows: frame.latency[rows.index])
    return found.assign(error=found.latency_ms / found.true_ms - 1).set_axis(index[found.index])


def metrics(found: pd.DataFrame) -> dict[str, float]:
    """Summarise what `held_out` returns. All but `rows` are percentages, over the rows that were answered.

    `mean`, `median` and `p90` are of the absolute error. `coverage` is the share of measurements inside
    their interval, and `width` the median of the interval's length over the estimate.

    >>> found = pd.DataFrame({"true_ms": [1.0, 2.0], "latency_ms": [1.5, 2.0], "error": [0.5, 0.0]})
    >>> float(metrics(found)["mean"])
    25.0
    """
    answered = found.dropna(subset="latency_ms").reindex(
        columns=["error", "true_ms", "latency_ms", "low_ms", "high_ms"]
    )
    error, bounded = answered.error.abs() * 100, answered.dropna(subset="low_ms")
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
    """The `metrics` of each named hold-out, one row each. Takes the options of `held_out`.

    >>> score("mla_bmm", ["gaps"]).columns.tolist()
    ['rows', 'answered', 'mean', 'median', 'p90', 'coverage', 'width']
    """
    frame = load(table, family=options.pop("family", None))
    names = [names] if isinstance(names, str) else names
    scores = {name: metrics(held_out(frame, name, **options)) for name in names}
    return pd.DataFrame.from_dict(scores, orient="index").rename_axis("holdout")
