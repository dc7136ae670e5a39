"""A released address of `kernelscale.analysis.plan.candidates`."""

from kernelscale.analysis.plan.candidates import candidates

__all__ = ["candidates"]
