"""Keep the tests, doctests included, out of the user's cache of fits. One run shares one cache."""

import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    """Point the cache at a fresh folder, which parallel workers and subprocesses inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="kernelscale-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["KERNELSCALE_CACHE"] = folder.name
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
