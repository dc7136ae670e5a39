"""The kinds of layer. A class holds all that is known of one: kernel calls, weights, cache and splits."""

from kernelscale.serving.layers.attention import Attention, LatentAttention
from kernelscale.serving.layers.base import Deployment, Layer, Matrix, Omissions
from kernelscale.serving.layers.feedforward import MLP, DraftInput, Head, MoE
from kernelscale.serving.layers.recurrent import KDA, DeltaNet, Mamba2
from kernelscale.serving.layers.sparse import BlockSparseAttention, CompressedAttention, IndexedAttention

__all__ = [
    "KDA", "MLP", "Attention", "BlockSparseAttention", "CompressedAttention", "DeltaNet", "Deployment",
    "DraftInput", "Head", "IndexedAttention", "LatentAttention", "Layer", "Mamba2", "Matrix", "MoE",
    "Omissions",
]  # fmt: skip
