"""What one GPU must hold: its share of the weights, and a cache for each request."""

from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import Model
from kernelscale.serving.dtypes import Dtypes, weight_bytes
from kernelscale.serving.step import Split

GIB = 2**30


def weights_gib(model: Model, split: Split, dtypes: Dtypes) -> Number:
    """The weights on one GPU. The embedding, the output head and routers stay in 16 bits."""
    total = sum(
        count * weight_bytes(layer.dtype(matrix, dtypes)) * matrix.copies * matrix.n * matrix.k
        for count, layer in model.groups(dtypes)
        for matrix in layer.matrices(split)
    )
    return total / GIB


def request_gib(model: Model, split: Split, dtypes: Dtypes, tokens: Number) -> Number:
    """The cache of one request on one GPU: keys and values for its `tokens`, and any recurrent state."""
    return sum(count * layer.cache_bytes(tokens, split, dtypes) for count, layer in model.layer_groups) / GIB
