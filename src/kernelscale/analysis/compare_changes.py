"""A released address of `kernelscale.analysis.compare.changes`."""

from kernelscale.analysis.compare.changes import mean_ratio, mean_ratios

__all__ = ["mean_ratio", "mean_ratios"]
