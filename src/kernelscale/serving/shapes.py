"""The kernel calls that one GPU makes in one step of a model. All numbers may be arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import Model
from kernelscale.serving.layers import MLP, Deployment, DraftInput, Layer, MoE
from kernelscale.serving.step import ELEMENTWISE, Call, Split, Step

GROUPS = ("projections", "attention", "Mamba2", "MLP", "MoE", "collectives", "output head", "element-wise")


def draft_layers(model: Model) -> list[tuple[int, Layer]]:
    """The (count, layer) that draft one token, as MTP and EAGLE do: one more block, and the output head.

    The block is the model's last one, with attention even where most layers are recurrent.
    """
    *body, head = model.all_layers
    attention = [layer for layer in body if layer.token_bytes(Split(), model.precision)]
    mixers = attention or [layer for layer in body if not isinstance(layer, MLP | MoE)]
    feedforward = [layer for layer in body if isinstance(layer, MLP | MoE)]
    return [(1, layer) for layer in (DraftInput(hidden=model.hidden), *mixers[-1:], *feedforward[-1:], head)]


def step_calls(layers: Iterable[tuple[Number, Layer]], step: Step, on: Deployment) -> list[Call]:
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
    made = [call for call in calls.values() if np.any(call.calls)]
    made.sort(key=lambda call: GROUPS.index(call.group))
    return [*made, Call("norms and activations", "element-wise", ELEMENTWISE, 1, shape)]
