"""Give the tests and doctests their own cache of fits, which lasts while the fitting code is unchanged."""

import os
import shutil

import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Point the cache into `.pytest_cache`. Parallel workers and subprocesses inherit it."""
    if hasattr(config, "workerinput"):
        return
    import numpy as np
    import pandas as pd
    import scipy

    from kernelscale.cache import code_version

    name = "-".join([code_version()[:16], np.__version__, pd.__version__, scipy.__version__])
    folder = config.cache.mkdir("fits") / name
    for outdated in set(folder.parent.iterdir()) - {folder}:
        shutil.rmtree(outdated)
    os.environ["KERNELSCALE_CACHE"] = str(folder)
    os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(scope="session")
def collection() -> None:
    """Skip a test without the upstream collection, or fail it where the collection is required, as in CI."""
    from kernelscale.tables import has_collection

    if has_collection():
        return
    if os.environ.get("KERNELSCALE_REQUIRE_COLLECTION"):
        pytest.fail("KERNELSCALE_REQUIRE_COLLECTION is set, but the upstream collection is not installed.")
    pytest.skip("needs the upstream collection")


@pytest.fixture(scope="session")
def catalogue(collection: None) -> object:  # noqa: ARG001
    """The list of all tables, which takes a while to make."""
    from kernelscale.tables import catalogue

    return catalogue()
