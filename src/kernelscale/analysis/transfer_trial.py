"""A released address of `kernelscale.experiments.transfer_trial`."""

from kernelscale.experiments.transfer_trial import MAX_ROWS, trial

__all__ = ["MAX_ROWS", "trial"]
