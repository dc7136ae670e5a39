import hashlib
import os
import stat

import pytest

from kernelscale.errors import KernelscaleError
from kernelscale.files import check_output, read_bytes, replacing, resource


def test_every_table_has_its_published_checksum():
    data = resource("data")
    listed = dict(line.split()[::-1] for line in (data / "SHA256SUMS").read_text().splitlines())
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in data.glob("*.txt")}
    assert len(found) == 5
    assert found == listed


def test_a_missing_resource_is_refused():
    with pytest.raises(KernelscaleError, match="no 'pictures' folder"):
        resource("pictures")


def test_a_file_is_read_up_to_its_limit_and_no_further(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(b"x" * 2000)
    assert read_bytes(path, 2000, "a config") == b"x" * 2000
    with pytest.raises(KernelscaleError, match=r"limit of 0\.001999 MB for a config"):
        read_bytes(path, 1999, "a config")


def test_an_endless_device_is_refused():
    with pytest.raises(KernelscaleError, match="limit of 1 MB"):
        read_bytes("/dev/zero", 1_000_000, "a config")


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "directory"), ("\0", "null")])
def test_an_unreadable_file_is_refused(tmp_path, name, cause):
    with pytest.raises(KernelscaleError, match=f"{cause}.*Give the path of a config"):
        read_bytes(tmp_path / name, 100, "a config")


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_behind(tmp_path):
    target = tmp_path / "out.csv"
    target.write_text("good")

    def write_half():
        with replacing(target) as draft:
            draft.write_text("half")
            raise OSError(28, "No space left on device")

    with pytest.raises(KernelscaleError, match=r"out\.csv: No space left"):
        write_half()
    assert target.read_text() == "good"
    assert list(tmp_path.iterdir()) == [target]


def test_a_new_file_gets_ordinary_permissions_and_an_old_one_keeps_its_own(tmp_path):
    ordinary, target = tmp_path / "ordinary", tmp_path / "out.csv"
    ordinary.touch()
    with replacing(target) as draft:
        assert draft.suffix == ".csv"
    assert target.stat().st_mode == ordinary.stat().st_mode
    target.chmod(0o600)
    with replacing(target) as draft:
        draft.write_text("new")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_link_is_written_through(tmp_path):
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "real")
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink()
    assert (tmp_path / "real").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "cause"), [("missing/out.csv", "does not exist"), (".", "is a folder"), ("x" * 300, "too long")]
)
def test_an_impossible_output_is_refused(tmp_path, name, cause):
    with pytest.raises(KernelscaleError, match=cause), replacing(tmp_path / name):
        pass


def test_an_output_without_permission_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # chmod does not stop root, who runs CI
    with pytest.raises(KernelscaleError, match="no permission"):
        check_output(tmp_path / "out.csv")


@pytest.mark.parametrize("name", ["table.csv", "link.csv"])
def test_an_output_never_replaces_an_input(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("measurements")
    (tmp_path / "link.csv").symlink_to("table.csv")
    with pytest.raises(KernelscaleError, match="also an input"):
        check_output(tmp_path / name, inputs=["moe", "table.csv"])
