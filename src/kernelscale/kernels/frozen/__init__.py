"""Superseded revisions of families. Saved estimators take their formulas from here, so these never change.

Before a law changes, copy its module here as `NAME_REVISION.py`, with the helpers that set its answers, and
list its family below. Then raise the `revision` of the family in `kernels/`.
"""

from kernelscale.kernels.base import Family

FROZEN: tuple[Family, ...] = ()
