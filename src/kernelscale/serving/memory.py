"""What one GPU must hold: its share of the weights, and a cache for each request."""

from kernelscale.dtypes import precision
from kernelscale.kernels.base import Number
from kernelscale.serving.architecture import KV_LATENT, ROPE_WIDTH, Model, Split
from kernelscale.serving.dtypes import WIDE, Dtypes, weight_bytes

GIB = 2**30


def weights_gib(model: Model, split: Split, dtypes: Dtypes) -> Number:
    """The weights on one GPU. The embedding, the output head and routers stay in 16 bits."""
    dense = sum(
        one.layers * one.n * one.k * weight_bytes(dtypes.dense if one.quantised else WIDE)
        for one in model.matrices(split.tp)
    )
    embedding = (not model.is_tied) * 2 * model.vocabulary * model.hidden / split.tp
    experts = model.moe_layers * model.experts * model.expert_weights * weight_bytes(dtypes.experts)
    return (dense + embedding + experts / split.gpus) / GIB


def request_gib(model: Model, split: Split, dtypes: Dtypes, tokens: Number) -> Number:
    """The cache of one request on one GPU: keys and values for its `tokens`, and any Mamba2 state."""
    # Every head reads the same latent, so slicing the heads does not shrink it.
    width = KV_LATENT + ROPE_WIDTH if model.is_latent else 2 * model.local_kv_heads(split.tp) * model.head_dim
    cache = model.attention_layers * width * precision(dtypes.cache).stored_bytes * tokens
    state = model.mamba_heads // split.tp * model.mamba_head_dim * model.d_state * model.state_bytes
    convolution = 2 * model.mamba_channels(split.tp) * (model.d_conv - 1)
    return (cache + model.mamba_layers * (state + convolution)) / GIB
