import pytest

from kernelscale.tables import load


@pytest.fixture(scope="session")
def moe():
    return load("moe")


@pytest.fixture
def clean(moe):
    return moe.sample(12, random_state=0).reset_index(drop=True)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
