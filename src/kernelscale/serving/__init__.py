"""From a model's `config.json` to time per token: a small layer on top of the estimators.

`config` reads one of the `model_types` into an `architecture`, which is a list of `layers`; `shapes` lists
their kernel calls in a `step`; `timing` times them with a `stack`'s estimators; `setup` joins these with
`memory`; `steady` turns steps into TTFT and TPOT; `sweep` and `estimate` present the results, with `notes`
and `doubts`. `calibration` fits and scores the three constants in `steady`.
"""

from kernelscale.serving.architecture import Model
from kernelscale.serving.bundled import bundled_estimates, kernel_shapes
from kernelscale.serving.config import read_model
from kernelscale.serving.estimate import Serving, estimate_serving
from kernelscale.serving.steady import Constants
from kernelscale.serving.sweep import sweep_serving

__all__ = [
    "Constants", "Model", "Serving", "bundled_estimates", "estimate_serving", "kernel_shapes", "read_model",
    "sweep_serving",
]  # fmt: skip
