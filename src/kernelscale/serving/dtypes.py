"""The precisions in which a model is served."""

from typing import Any, NamedTuple

from kernelscale.dtypes import precision
from kernelscale.errors import KernelscaleError, choices
from kernelscale.labels import find_label

WIDE = "bfloat16"
_WEIGHTS = (WIDE, "fp8", "fp8_block", "nvfp4")
_EXPERTS = (*_WEIGHTS, "int4_wo", "w4afp8", "w4a16_mxfp4", "w4a8_mxfp4_mxfp8")


class Dtypes(NamedTuple):
    """The precision of the dense matrices, of the routed experts and of the KV cache."""

    dense: str
    experts: str
    cache: str

    @property
    def state(self) -> str:
        """The precision of a recurrent state, where the config names none."""
        return WIDE

    def of(self, module: str, role: str) -> str:  # noqa: ARG002
        """The precision of the matrix with this Hugging Face name and role."""
        return {"dense": self.dense, "experts": self.experts}.get(role, WIDE)


def choose_dtypes(
    model: Any, dtype: str | None = None, moe_dtype: str | None = None, kv_dtype: str | None = None
) -> Dtypes:
    """Fill in what was not named.

    Weights default to the checkpoint's precision, and "fp8" means block scales if the checkpoint has them.
    The cache defaults to FP8 with quantised weights, and to 16 bits otherwise.
    """
    if dtype is None and model.dtype not in _WEIGHTS:
        raise KernelscaleError(
            f"{model.name} is quantised as {model.dtype!r}, which is not supported. "
            f"Name a dtype to estimate in its place: {', '.join(_WEIGHTS)}."
        )
    dense = _known("dtype", dtype or model.dtype, _WEIGHTS)
    experts = _known("moe_dtype", moe_dtype or dense, _EXPERTS)
    cache = _known("kv_dtype", kv_dtype or (WIDE if dense == WIDE else "fp8"), (WIDE, "fp8"))
    if model.dtype == "fp8_block":
        dense, experts = (model.dtype if one == "fp8" else one for one in (dense, experts))
    return Dtypes(dense, experts, cache)


def weight_bytes(dtype: str) -> float:
    """Bytes per weight. The 4-bit formats also store an 8-bit scale for every 16 or 32 weights.

    >>> weight_bytes("fp8"), weight_bytes("nvfp4")
    (1, 0.5625)
    """
    return precision(dtype).stored_bytes + (1 / 16 if dtype == "nvfp4" else 1 / 32 if "mxfp4" in dtype else 0)


def _known(name: str, value: str, valid: tuple[str, ...]) -> str:
    label = find_label(value, valid)
    if label is None:
        raise KernelscaleError(f"{name}={value!r} is not supported. {choices(value, valid)}")
    return str(label)
