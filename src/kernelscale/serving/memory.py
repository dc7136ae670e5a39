"""What one GPU must hold, as its framework counts it: weights, activations, buffers and the cache."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelscale.checks import as_number
from kernelscale.devices import Device
from kernelscale.errors import KernelscaleError
from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import Model
from kernelscale.serving.config_keys import MAX_VALUE
from kernelscale.serving.frameworks import FRAMEWORKS, Framework
from kernelscale.serving.layers import LatentAttention, Layer, MoE
from kernelscale.serving.precision import Dtypes
from kernelscale.serving.step import Split

GIB = 2**30
_RESIDUAL_COPIES = 4  # the embeddings, the residual stream, and a layer's input and output
_LATENT_CONTEXT_TOKENS = 2**16  # vLLM expands so many cached latents at a time
_PAGE_TOKENS = 16


class Overheads(NamedTuple):
    """The terms that no source states. They were set from vLLM's logs on H100, by benchmarks/memory.py.

    Attributes:
        logit_bytes: The sampler's copies of a logit: one in 16 bits, three in 32, and a mask.
        library_gib: What CUDA's libraries allocate outside PyTorch.
        collective_gib: The buffers of the collectives, with more than one GPU.
    """

    logit_bytes: float = 15
    library_gib: float = 0.25
    collective_gib: float = 1.85


def weights_gib(model: Model, split: Split, dtypes: Dtypes) -> Number:
    """The weights on one GPU, with their scales."""
    total: Number = 0
    for count, layer in model.groups(dtypes):
        for matrix in layer.matrices(split):
            weight_bytes = dtypes.weight_bytes(layer.dtype(matrix, dtypes))
            total = total + weight_bytes * count * matrix.copies * matrix.n * matrix.k
    return total / GIB


@dataclass(frozen=True)
class Memory:
    """The memory of one GPU of a server. Splits and tokens may be arrays.

    `gpu_memory_utilization` is the framework's own option, and defaults as it does there. `memory_share`
    instead gives weights and cache a plain part of the GPU's nominal size.
    """

    model: Model
    dtypes: Dtypes
    framework: Framework
    device: Device
    chunk_tokens: int = 8192
    gpu_memory_utilization: float | None = None
    memory_share: float | None = None
    overheads: Overheads = field(default_factory=Overheads)

    def __post_init__(self) -> None:
        given = [
            name for name in ("gpu_memory_utilization", "memory_share") if getattr(self, name) is not None
        ]
        if len(given) > 1:
            raise KernelscaleError(
                "gpu_memory_utilization and memory_share both set the room for the cache. Give only one."
            )
        for name in given:
            share = as_number(name, getattr(self, name))
            if not 0 < share <= 1:
                raise KernelscaleError(f"{name}={share:g} is no share. Use a number above 0, up to 1.")
            object.__setattr__(self, name, share)

    def utilization(self, split: Split) -> Number:
        """The value of the framework's option."""
        if share := self.gpu_memory_utilization or self.framework.utilization:
            return share
        # SGLang holds back MiB for metadata, a step's tokens, its graphs and the collectives.
        graph_batch = np.where((split.gpus < 4) & (self.device.total_gib < 160), 256, 512)
        graphs = graph_batch * (2 + np.where(split.dp > 1, 4.5 * split.dp, 0))
        prefill_graphs = 1536 if self._layers(LatentAttention) else 464
        held_mib = 512 + 1.5 * max(self.chunk_tokens, 2048) + graphs + prefill_graphs + 128 * split.gpus
        least_mib = 10 * 1024 if self.device.total_gib > 60 else 0
        return np.maximum(1 - np.maximum(held_mib, least_mib) / 1024 / self.device.total_gib, 0).round(3)

    def settings(self, split: Split) -> dict[str, float | None]:
        """Both options for one split, with the default filled in, and the plain share that it comes to."""
        if self.memory_share:
            return {"gpu_memory_utilization": None, "memory_share": self.memory_share}
        return {
            "gpu_memory_utilization": float(self.utilization(split)),
            "memory_share": float(self.usable_gib(split) / self.device.memory_gib),
        }

    def activations_gib(self, split: Split) -> Number:
        """The peak of a full step or of sampling for a full batch, beside the experts' lasting workspace."""
        tokens, hidden = self.chunk_tokens, self.model.hidden
        workspace: Number = 0
        widest: Number = 0
        for layer in self._layers():
            values = tokens * layer.activation_width(split)
            if isinstance(layer, MoE):
                values = values * split.dp  # the experts see every group's tokens
                if self.device.float_bits > 4:  # FlashInfer's kernels for Blackwell keep no workspace
                    workspace = np.maximum(workspace, values)
                    continue
            if isinstance(layer, LatentAttention):
                expanded = layer.heads // split.tp * (layer.nope_dim + layer.value_dim)
                values = values + _LATENT_CONTEXT_TOKENS * expanded
            widest = np.maximum(widest, values)
        step = 2 * (widest + _RESIDUAL_COPIES * tokens * hidden)
        # The logs behind this term are vLLM's. Every GPU gathers the whole vocabulary.
        sequences = FRAMEWORKS["vllm"].limits_on(self.device).max_running
        logits = min(sequences, tokens) * self.model.vocabulary
        sampling = 2 * tokens * hidden + self.overheads.logit_bytes * logits
        return (2 * workspace + np.maximum(step, sampling)) / GIB

    def buffers_gib(self, split: Split) -> Number:
        """What is allocated outside PyTorch."""
        return self.overheads.library_gib + np.where(split.gpus > 1, self.overheads.collective_gib, 0)

    def usable_gib(self, split: Split) -> Number:
        """The room for weights and cache."""
        if self.memory_share:
            return self.memory_share * self.device.memory_gib
        total, share = self.device.total_gib, self.utilization(split)
        activations, buffers = self.activations_gib(split), self.buffers_gib(split)
        if self.framework.share_holds == "everything":
            usable = share * total - activations - buffers
        elif self.framework.share_holds == "weights and cache":
            usable = share * (total - buffers)
        else:
            weights = weights_gib(self.model, split, self.dtypes)
            usable = weights + share * (total - activations - buffers - weights)
        return np.maximum(np.minimum(usable, total - activations - buffers), 0)

    def request_gib(self, split: Split, tokens: Number) -> Number:
        """The cache of one request of so many tokens: its keys and values, and any recurrent state."""
        paged = self._paged(split, tokens)
        total: Number = 0
        for count, layer in self._cached_layers():
            kept_bytes = count * self._kept(layer, paged) * layer.token_bytes(split, self.dtypes)
            total = total + kept_bytes + count * layer.state_bytes(split, self.dtypes)
        return total / GIB

    def prefill_gib(self, split: Split, tokens: Number) -> Number:
        """What windowed layers hold beyond their window while a prompt's chunk passes, once for the GPU."""
        total: Number = 0
        for count, layer in self._cached_layers():
            beyond = np.minimum(tokens - self._kept(layer, tokens), self.chunk_tokens)
            total = total + count * beyond * layer.token_bytes(split, self.dtypes)
        return total / GIB

    def notes(self, split: Split) -> Iterator[str]:
        """What the count of one split assumes."""
        title, option = self.framework.title, self.framework.memory_option
        if not self.memory_share:
            yield (
                f"Memory is counted as {title} does with {option} {self.utilization(split):g}, and with "
                f"{self.activations_gib(split):.1f} GiB of activations and {self.buffers_gib(split):.1f} of "
                "buffers. Those two were checked only against vLLM's logs on H100, and leave out CUDA graphs."
            )
        longest = self.model.max_tokens
        room = self.usable_gib(split) - weights_gib(self.model, split, self.dtypes)
        if (
            self.framework.length_option
            and longest < MAX_VALUE
            and 0 < room < self.request_gib(split, longest)
        ):
            yield (
                f"{title} starts only if {self.framework.length_option} is lowered: there is no room for a "
                f"request of all the {longest:,} positions in the model's config."
            )
        if self.framework.window_pool and any(map(self._is_recurrent, self._layers())):
            yield (
                f"Each request counts one recurrent state, which in {title} takes --disable-radix-cache and "
                "--max-running-requests. By default it keeps 3 to 5, in a pool of under half the cache."
            )

    def _layers(self, kind: type[Layer] = Layer) -> list[Layer]:
        return [layer for _, layer in self.model.layer_groups if isinstance(layer, kind)]

    def _is_recurrent(self, layer: Layer) -> bool:
        return bool(layer.state_bytes(Split(), self.dtypes) and not layer.token_bytes(Split(), self.dtypes))

    def _cached_layers(self) -> list[tuple[float, Layer]]:
        """The layers with a cache, counted with those that pad each kind to whole groups."""
        layers = [
            (n, layer) for n, layer in self.model.layer_groups if layer.cache_bytes(1, Split(), self.dtypes)
        ]
        kinds: Counter[tuple[int | None, bool]] = Counter()
        for count, layer in layers:
            kinds[layer.window, self._is_recurrent(layer)] += count
        group = 1
        if self.framework.pads_layers and kinds:
            fewest, most = min(kinds.values()), max(kinds.values())
            group = most if most < 1.5 * fewest else fewest
        growth = {kind: -(-count // group) * group / count for kind, count in kinds.items()}
        return [(count * growth[layer.window, self._is_recurrent(layer)], layer) for count, layer in layers]

    def _paged(self, split: Split, tokens: Number) -> Number:
        """Where they share a pool with recurrent states, tokens come in pages as large as a state."""
        states = [
            layer.state_bytes(split, self.dtypes) for layer in self._layers() if self._is_recurrent(layer)
        ]
        attention = [layer for layer in self._layers() if layer.token_bytes(Split(), self.dtypes)]
        if not (self.framework.pads_layers and states and attention):
            return tokens
        page = _PAGE_TOKENS * np.ceil(states[0] / attention[0].token_bytes(split, self.dtypes) / _PAGE_TOKENS)
        return page * np.ceil(tokens / page)

    def _kept(self, layer: Layer, tokens: Number) -> Number:
        """The places that a request uses up in one layer."""
        if layer.window is None or not self.model.model_type.startswith(self.framework.window_types):
            return tokens
        return np.maximum(np.minimum(tokens, layer.window), self.framework.window_pool * tokens)
