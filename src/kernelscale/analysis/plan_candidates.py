"""The address of `candidates` on the API page."""

from kernelscale.analysis.plan.candidates import candidates

__all__ = ["candidates"]
