"""A released address of `kernelscale.experiments.plan_replay`."""

from kernelscale.experiments.plan_replay import STRATEGIES, replay

__all__ = ["STRATEGIES", "replay"]
