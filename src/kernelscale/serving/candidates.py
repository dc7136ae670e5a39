"""Many candidates of one `Setup` as the rows of a frame, with a column for each option that may differ."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import pandas as pd

from kernelscale.errors import KernelscaleError
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.step import Split
from kernelscale.serving.option import Options, check_needs, is_many
from kernelscale.serving.options import OPTIONS, PER_ROW

Values = int | Iterable[int]
MAX_CANDIDATES = 200_000
ACCEPTANCE = 0.7  # a guess at the chance of a drafted token, once those before it were accepted
PREFILL_SPLIT = tuple(f"prefill_{name}" for name in Split._fields)
_DEFAULTS = {name: OPTIONS[name].default for name in PER_ROW if OPTIONS[name].default is not None}


def as_list(name: str, value: Any) -> list[Any]:
    """One value or several, as a list that is not empty."""
    values = list(value) if is_many(value) else [value]
    if not values:
        raise KernelscaleError(f"{name} is empty. Give at least one value.")
    return values


def check_count(candidates: int) -> None:
    """Refuse a sweep that would not end in minutes."""
    if candidates > MAX_CANDIDATES:
        raise KernelscaleError(
            f"{candidates:,} candidates are more than {MAX_CANDIDATES:,}. Sweep them in parts."
        )


def combinations(**given: Any) -> pd.DataFrame:
    """Every combination of the values given for some options. An option that is None is left out.

    >>> combinations(tp=[1, 2], batch=8, rate=None).to_dict("list")
    {'tp': [1, 2], 'batch': [8, 8]}
    """
    lists = {
        name: as_list(name, value)
        for name, value in given.items()
        if value is not None or OPTIONS[name].is_required
    }
    check_count(math.prod(map(len, lists.values())))
    values = {name: [OPTIONS[name].checked(name, one) for one in some] for name, some in lists.items()}
    check_needs(OPTIONS, values)
    return pd.MultiIndex.from_product(list(values.values()), names=list(values)).to_frame(index=False)


def one_row(*groups: Options) -> pd.DataFrame:
    """The single candidate that some groups of options describe."""
    given = {name: value for group in groups for name, value in vars(group).items() if value is not None}
    return pd.DataFrame([given]).filter(PER_ROW)


def complete(model: Model, rows: pd.DataFrame) -> pd.DataFrame:
    """Fill in the defaults, and add each row's `gpus` and the `reason` if nothing could run it.

    `batch`, `rate`, `requests` and the framework's own settings stay NaN where they were not given.
    """
    rows = rows.reindex(columns=[*dict.fromkeys([*rows, *PER_ROW])])
    rows = rows.astype({"arrivals": object}).fillna(_DEFAULTS)
    if (rows.batch.isna() == rows.rate.isna()).any():
        raise KernelscaleError(
            "The load is either a batch of users who each ask again at once, or a rate of requests a second. "
            "Give one of the two."
        )
    for name in Split._fields:
        rows[f"prefill_{name}"] = rows[f"prefill_{name}"].where(rows.prefill_workers > 0)
    # Experts that were dealt out to all of a decoder's GPUs are dealt out to all of a prefill worker's.
    rows = rows.fillna({"prefill_tp": rows.tp, "prefill_dp": rows.dp})
    prefill_gpus = rows.prefill_tp * rows.prefill_dp
    rows = rows.fillna({"prefill_ep": rows.ep.where(prefill_gpus % rows.ep == 0, prefill_gpus)})
    guess = ACCEPTANCE * (1 - ACCEPTANCE**rows.draft_tokens) / (1 - ACCEPTANCE)
    rows["is_accepted_guessed"] = rows.accepted_tokens.isna() & (rows.draft_tokens > 0)
    rows["accepted_tokens"] = rows.accepted_tokens.fillna(guess).where(rows.draft_tokens > 0, 0)
    whole = [*Split._fields, *PREFILL_SPLIT, "isl", "osl", "prefix_tokens", "draft_tokens"]
    rows = rows.astype(dict.fromkeys([*whole, "workers", "prefill_workers", "hold_steps"], int))
    rows["gpus"] = rows.workers * rows.tp * rows.dp + rows.prefill_workers * rows.prefill_tp * rows.prefill_dp
    keys = [*Split._fields, *PREFILL_SPLIT, "isl", "prefix_tokens", "draft_tokens", "accepted_tokens"]
    objection = cache(model.objection)
    rows["reason"] = [_objection(objection, row) for row in rows[keys].itertuples()]
    return rows


def _objection(on_split: Callable[[Split], str], row: Any) -> str:
    if reason := on_split(Split(row.tp, row.ep, row.dp)):
        return reason
    if reason := on_split(Split(row.prefill_tp, row.prefill_ep, row.prefill_dp)):
        return f"On the prefill workers, {reason}"
    if row.prefix_tokens >= row.isl:
        return (
            f"prefix_tokens={row.prefix_tokens:,} leaves nothing of isl={row.isl:,}, which includes it. "
            "A server computes at least the last token, so use fewer."
        )
    if row.accepted_tokens > row.draft_tokens:
        return (
            f"accepted_tokens={row.accepted_tokens:g} is more than the {row.draft_tokens} drafted. Count "
            "only drafted tokens: an acceptance length is one more than that."
        )
    return ""


def split_of(rows: pd.DataFrame, prefix: str = "") -> Split:
    """The split of each row, from the columns with this prefix."""
    return Split(*(rows[prefix + column].to_numpy() for column in Split._fields))
