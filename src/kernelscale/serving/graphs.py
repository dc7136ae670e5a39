"""Which steps of a server run as CUDA graphs. The host launches every kernel of the others."""

from typing import NamedTuple

import numpy as np

from kernelscale.devices import Device
from kernelscale.kernels.base import Number
from kernelscale.serving.frameworks import Framework
from kernelscale.serving.model.architecture import Model
from kernelscale.serving.model.step import Split
from kernelscale.serving.server import Server

_EVERY_BATCH_UP_TO = 32  # without padding, TensorRT-LLM captures these batches and then powers of two
_PLAIN_KINDS = {"attention", "windowed attention", "MLP", "MoE"}


class Graphs(NamedTuple):
    """The graphs of one model on one server. Batches are those of one rank, and may be arrays."""

    model: Model
    framework: Framework
    device: Device
    server: Server

    @property
    def is_padded(self) -> bool:
        """Whether a decode batch between two graphs runs in the larger one."""
        return self.framework.pads_graphs if self.server.pad_graphs is None else self.server.pad_graphs

    def largest(self, split: Split) -> Number:
        """The size of the largest decode graph."""
        if self.server.max_graph_batch:
            return self.server.max_graph_batch
        if self.framework.graphs_count_tokens and self.model.model_type == "gpt_oss":
            return 1024  # vLLM raises its limit for this model
        on_few_gpus, on_more = self.framework.limits_on(self.device).graph_batches
        return np.where(split.gpus < 4, on_few_gpus, on_more)

    def count(self, split: Split) -> Number:
        """How many sizes are captured."""
        return np.searchsorted(self.framework.graph_sizes, self.largest(split), side="right")

    def graphed_up_to(self, split: Split, draft_tokens: Number, users: Number = np.nan) -> Number:
        """The batch past which decode steps have no graph. A fixed number of `users` may meet a size."""
        largest = self.largest(split)
        if self.framework.graphs_count_tokens:
            largest = largest // (1 + draft_tokens)
        if self.is_padded:
            return largest
        # Unpadded ranks share a graph only when their batches are equal, as they are with one request each.
        always = np.where(split.dp > 1, 1, _EVERY_BATCH_UP_TO)
        is_captured = np.isin(users, [*range(1, _EVERY_BATCH_UP_TO), *2 ** np.arange(5, 14)])
        return np.minimum(np.where(is_captured, np.maximum(users, always), always), largest)

    def padded(self, sequences: Number, split: Split, draft_tokens: Number) -> Number:
        """The batch that the kernels see in a step that decodes so many sequences."""
        if not self.is_padded:
            return sequences
        sizes = np.array([0, *self.framework.graph_sizes])
        next_size = sizes[np.minimum(np.searchsorted(sizes, sequences), len(sizes) - 1)]
        largest = self.graphed_up_to(split, draft_tokens)
        return np.where(sequences > largest, sequences, np.minimum(next_size, largest))

    def prompt_tokens(self, chunk_tokens: int, is_plain_server: Number) -> Number:
        """The most tokens of a step with prompts that runs as graphs."""
        is_plain_model = set(self.model.kinds) <= _PLAIN_KINDS and not self.model.vision
        if self.framework.graphs_plain_models and is_plain_model:
            return np.where(is_plain_server, chunk_tokens, self.framework.graph_tokens)
        return self.framework.graph_tokens
