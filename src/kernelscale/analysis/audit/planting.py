"""A released address of `kernelscale.experiments.planting`."""

from kernelscale.experiments.planting import planted_errors

__all__ = ["planted_errors"]
