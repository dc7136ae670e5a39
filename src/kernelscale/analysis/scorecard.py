"""A released address of `kernelscale.experiments.scorecard`."""

from kernelscale.experiments.scorecard import (
    DISTANCE_BINS,
    OURS,
    PEER,
    by_distance,
    error_ratios,
    geometric_mean,
    published,
)

__all__ = ["DISTANCE_BINS", "OURS", "PEER", "by_distance", "error_ratios", "geometric_mean", "published"]
