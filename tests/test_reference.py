"""The reference pages against the code that they describe."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer.main

import kernelscale as ks
from kernelscale import plots, publish, serving
from kernelscale.cli import app

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(app).commands


def page(name):
    return (ROOT / f"book/reference/{name}.md").read_text(encoding="utf-8")


def blocks(name, kind):
    return re.findall(rf"```{re.escape(kind)}\n(.*?)```", page(name), re.DOTALL)


@pytest.fixture(scope="module")
def hooks():
    return runpy.run_path(str(ROOT / "book/_ext/reference.py"))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_options_and_examples_that_parse(hooks, name):
    assert f"```{{command-help}} {name}\n" in page("commands")
    described = hooks["command_markdown"](name)
    options = [word for parameter in COMMANDS[name].params for word in parameter.opts if word[0] == "-"]
    assert [word for word in options if word not in described] == []
    examples = re.findall(rf"^kernelscale {name} (.*)", page("commands"), re.MULTILINE)
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(example))


@pytest.mark.parametrize("example", blocks("commands", "{command-example}"), ids=lambda text: text.split()[1])
def test_an_example_with_output_runs(hooks, example):
    lines = example.splitlines()
    last = hooks["transcript"](lines).splitlines()[-1]
    assert last.strip("$ ") not in lines[-1], "the command printed nothing"


def test_an_example_that_fails_stops_the_build(hooks):
    with pytest.raises(RuntimeError, match=r"exited 2.*no_such_table"):
        hooks["transcript"](["kernelscale audit no_such_table"])


def test_every_make_target_is_listed(hooks):
    targets = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    listed = hooks["targets_markdown"](ROOT / "Makefile")
    assert [target for target in targets if f"`make {target}`" not in listed] == []


def test_every_environment_variable_is_listed():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    used = set(re.findall(r"KERNELSCALE_[A-Z_]+", sources))
    assert used
    assert used <= set(re.findall(r"^\| `(\w+)`", page("commands"), re.MULTILINE))


def test_every_exported_function_and_class_is_on_the_api_page():
    listed = set(re.findall(r"\.\. auto\w+:: (\w+)", page("api")))
    exported = {
        name for one in (ks, plots, publish, serving) for name in one.__all__ if callable(getattr(one, name))
    }
    assert exported - listed == set()


def test_the_examples_of_the_api_page_run(capsys):
    import matplotlib.pyplot as plt

    names = {}
    exec("\n".join(blocks("api", "python")), names)
    plt.close(names["left"].figure)
    assert "interpolated" in capsys.readouterr().out


def test_every_saved_field_is_described_and_can_be_read_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, fields = ks.cached_fit("mla_bmm"), set()
    model.save("moe.json")
    json.loads(Path("moe.json").read_text(), object_hook=fields.update)
    assert fields - set(model.family.labels) - set(re.findall(r"`(\w+)`", page("saved_format"))) == set()
    names = {}
    exec(blocks("saved_format", "python")[0], names)
    assert names["latency_ms"].tolist() == model.kernels[0].support.latency_ms.tolist()
