import pandas as pd
import pytest

import kernelscale as ks


@pytest.fixture
def work():
    def flops_and_bytes(family, **shape):
        found = ks.work(pd.DataFrame([shape]), family)
        return found["flops"].item(), found["bytes"].item()

    return flops_and_bytes
