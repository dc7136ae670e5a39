"""Match the labels of a shape to the kernels that a table measured."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelscale.dtypes import canonical
from kernelscale.errors import KernelscaleError, choices
from kernelscale.model.kernel import KernelModel


class Choice(NamedTuple):
    """The kernels that could answer, and what a shape for them may leave out.

    There are several kernels only where the framework picks one by shape; the nearest then answers.
    """

    kernels: list[KernelModel]
    condition: int
    text: dict[str, str]
    usual: dict[str, float]


def choose(kernels: Sequence[KernelModel], given: Mapping[str, object]) -> Choice:
    """Find the kernel that these labels name. A label may be left out if the others settle it."""
    family, conditions = kernels[0].layout.family, kernels[0].layout.conditions
    options = [
        (kernel, number, {**kernel.layout.labels, **dict(zip(family.conditions, values, strict=True))})
        for kernel in kernels
        for number, values in enumerate(conditions)
    ]
    settled: list[str] = []
    for column in (column for column in reversed(family.text_columns) if column in given):
        present = sorted({text[column] for *_, text in options})
        wanted = _spelling(given[column], present)
        if wanted is None:
            context = f" with {' and '.join(settled)}" if settled else ""
            raise KernelscaleError(
                f"The table has no {column}={given[column]!r}{context}, and no other label stands in for it. "
                + choices(given[column], present)
            )
        if len(present) > 1:
            settled.append(f"{column}={wanted!r}")
        options = [option for option in options if option[2][column] == wanted]
    for column in reversed(family.text_columns):
        present = sorted({text[column] for *_, text in options})
        if len(present) > 1 and not (
            column == "kernel_source" and _picked_by_shape([k for k, *_ in options])
        ):
            raise KernelscaleError(
                f"The shape lacks {column}, which has several values in this table. "
                f"Choose from: {', '.join(present)}."
            )
    chosen = [kernel for kernel, *_ in options]
    return Choice(chosen, options[0][1], options[0][2], _usual(chosen))


def _spelling(value: object, present: list[str]) -> str | None:
    if value in present:
        return str(value)
    return next((label for label in present if canonical(label) == canonical(str(value))), None)


def _picked_by_shape(kernels: list[KernelModel]) -> bool:
    """Whether no shape was measured under two of these kernels."""
    if len({kernel.layout.swept for kernel in kernels}) > 1:
        return False
    shapes = np.concatenate(
        [
            np.column_stack([s.models[s.curve], s.batches[s.curve], s.size])
            for s in (k.support for k in kernels)
        ]
    )
    return len(np.unique(shapes, axis=0)) == len(shapes)


def _usual(kernels: list[KernelModel]) -> dict[str, float]:
    """The settings' defaults, and every number for which these kernels have one value."""
    layout = kernels[0].layout
    fixed = np.concatenate([np.column_stack([k.support.models[:, 1:], k.support.batches]) for k in kernels])
    single = {c: float(v[0]) for c, v in zip(layout.fixed, fixed.T, strict=True) if np.ptp(v) == 0}
    return {**layout.family.settings, **single}
