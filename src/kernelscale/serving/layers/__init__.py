"""The kinds of layer. A class holds all that is known of one: kernel calls, weights, cache and splits."""

from kernelscale.serving.layers.attention import Attention, LatentAttention
from kernelscale.serving.layers.base import Deployment, Layer, Matrix
from kernelscale.serving.layers.feedforward import MLP, Head, MoE
from kernelscale.serving.layers.recurrent import Mamba2

__all__ = ["MLP", "Attention", "Deployment", "Head", "LatentAttention", "Layer", "Mamba2", "Matrix", "MoE"]
