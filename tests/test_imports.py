import subprocess
import sys

import kernelscale as ks

HEAVY = {"IPython", "jupytext", "matplotlib", "papermill", "scipy", "seaborn", "statsmodels"}


def imported_by(program):
    command = [sys.executable, "-c", f"import sys, kernelscale as ks; {program}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_importing_the_package_loads_no_plotting_notebook_or_fitting_library():
    assert not imported_by("pass") & HEAVY


def test_nor_does_a_cached_estimate():
    ks.cached_fit("mla_bmm")
    modules = imported_by(
        "ks.estimate('mla_bmm', op_name='mla_gen_pre', bmm_dtype='fp8', num_tokens=3, num_heads=8)"
    )
    assert "kernelscale.estimator" in modules
    assert not modules & HEAVY


def test_every_public_name_resolves():
    assert all(callable(getattr(ks, name)) for name in ks.__all__)
