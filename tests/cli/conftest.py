import pytest

from kernelscale.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder. Returns its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def invoke(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return stop.value.code, *capsys.readouterr()

    return invoke
