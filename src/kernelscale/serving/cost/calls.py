"""The kernel calls that one GPU makes in one step of a model. All numbers may be arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelscale.kernels.base import Number
from kernelscale.serving.model.layers import Layer, Placement
from kernelscale.serving.model.step import ELEMENTWISE, Call, Step

GROUPS = ("projections", "attention", "Mamba2", "MLP", "MoE", "collectives", "output head", "element-wise")


def step_calls(layers: Iterable[tuple[Number, Layer]], step: Step, on: Placement) -> list[Call]:
    """Every call that some (count, layer) make in a step. Equal calls of different layers are one."""
    calls: dict[Any, Call] = {}
    kernels, values = 0, 0
    for count, layer in layers:
        for call in layer.calls(step, on):
            bound = tuple(part.family for part in call.bound)
            key = call.name, call.rows, bound, *(np.asarray(value).tobytes() for value in call.shape.values())
            earlier = calls[key].calls if key in calls else 0
            calls[key] = call._replace(calls=earlier + count * call.calls)
        widths = layer.elementwise(on)
        kernels += count * len(widths)
        values += count * sum(widths)
    shape = {"kernels": kernels, "bytes": 2.0 * values * step.busiest(on.split.dp).tokens}
    small = Call("norms and activations", "element-wise", ELEMENTWISE, np.where(kernels > 0, 1, 0), shape)
    made = [call for call in calls.values() if np.any(call.calls)]
    made.sort(key=lambda call: GROUPS.index(call.group))
    return [*made, small]
