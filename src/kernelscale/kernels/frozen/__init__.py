"""Superseded revisions of families. Saved estimators take their formulas from here, so these never change.

Before a law changes, copy its module here as `NAME_REVISION.py`, with the helpers that set its answers, and
list its family below. Then raise the `revision` of the family in `kernels/`.
"""

from kernelscale.kernels.base import Family
from kernelscale.kernels.frozen.gemm_1 import GEMM_1
from kernelscale.kernels.frozen.mla_prefill_kernel_1 import MLA_PREFILL_KERNEL_1

FROZEN: tuple[Family, ...] = (GEMM_1, MLA_PREFILL_KERNEL_1)
