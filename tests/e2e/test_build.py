import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pytest
from build_book import build_book, refresh_notebooks

from kernelscale.errors import KernelscaleError

CHECKOUT = Path(__file__).parents[2]
SAMPLE = CHECKOUT / "tests/publish/sample.py"

pytestmark = pytest.mark.e2e


def ignore(_):
    pass


def make_book(root):
    """The project's own configuration around one tiny chapter."""
    for name in ("_ext", "_static"):
        shutil.copytree(CHECKOUT / "book" / name, root / "book" / name)
    (root / "notebooks").mkdir()
    shutil.copy(CHECKOUT / "_config.yml", root)
    shutil.copy(CHECKOUT / "notebooks/jupytext.toml", root / "notebooks")
    shutil.copy(SAMPLE, root / "notebooks")
    (root / "book/intro.md").write_text("# Intro\n")
    (root / "stray.md").write_text("Not a page of the book.\n")
    (root / "_toc.yml").write_text("format: jb-book\nroot: book/intro\nchapters:\n- file: notebooks/sample\n")
    return root


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = make_book(tmp_path_factory.mktemp("book"))
    build_book(root, report=ignore)
    return root


def test_a_chapter_has_computed_headings_folded_code_and_described_figures(built):
    page = (built / "_build/html/notebooks/sample.html").read_text()
    assert "<title>A sample" in page
    assert "300 tokens take 150 µs" in page
    assert "<h2>Computed heading" in page
    assert 'alt="A straight line for fp8."' in page
    assert page.count("Show code<") == 2
    assert "thebe" not in page.partition("<body")[0].replace("sphinx-thebe.css", "")


def test_the_download_is_the_runnable_notebook_without_local_paths(built):
    download = (built / "_build/html/_sources/notebooks/sample.ipynb").read_text()
    assert "say(rf" in download
    assert not any(word in download for word in (str(built), sys.prefix, "papermill"))


def test_syncing_the_pair_would_not_change_the_source(built):
    config = jupytext.config.load_jupytext_config(str(built / "notebooks/sample.py"))
    executed = nbformat.read(built / "notebooks/sample.ipynb", as_version=4)
    assert jupytext.writes(executed, "py:percent", config=config) == SAMPLE.read_text()


def test_a_second_build_does_nothing(built):
    messages = []
    build_book(built, report=messages.append)
    assert messages == ["1 of 1 notebooks are up to date.", "The site is up to date."]


def test_the_program_reruns_a_changed_chapter_and_renders_it(built, tmp_path):
    root = shutil.copytree(built, tmp_path / "copy")
    (root / "notebooks/sample.py").write_text("# %% [markdown]\n# # Another title\n")
    subprocess.run([sys.executable, "book/_ext/build_book.py", "sample"], cwd=root, check=True)
    assert "Another title" in (root / "_build/preview/sample/_build/html/notebooks/sample.html").read_text()


def test_plain_papermill_stops_at_a_misspelt_parameter(built, tmp_path):
    arguments = [built / "notebooks/sample.ipynb", tmp_path / "out.ipynb", "-p", "num_token", "8"]
    result = subprocess.run(
        [sys.executable, "-m", "papermill", *arguments], capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert "Did you mean 'num_tokens'" in result.stderr


def test_a_warning_fails_every_build_until_it_is_fixed(built, tmp_path):
    root = shutil.copytree(built, tmp_path / "copy")
    (root / "book/intro.md").write_text("# Intro\n\n[Broken](nowhere.md)\n")
    for _ in range(2):
        with pytest.raises(KernelscaleError, match=r"(?s)count as errors.*nowhere"):
            build_book(root, report=ignore)


def test_only_stale_notebooks_rerun(tmp_path):
    (tmp_path / "notebooks").mkdir()
    first, second = sources = [tmp_path / "notebooks/first.py", tmp_path / "notebooks/second.py"]
    first.write_text("# %%\nimport os\nprint(os.environ['OPENBLAS_NUM_THREADS'], 'thread')\n")
    second.write_text("# %%\n1 / 0\n")

    def refresh(sources=sources):
        return refresh_notebooks(tmp_path, sources, report=ignore)

    with pytest.raises(KernelscaleError, match=r"second\.py failed in cell 1"):
        refresh()
    assert "1 thread" in first.with_suffix(".ipynb").read_text()
    second.write_text("# %%\n1 / 1\n")
    assert refresh() == [second]
    assert refresh() == []
    first.with_suffix(".ipynb").write_text("{}")
    assert refresh() == [first]
    for name in ("src/new.py", "data/new.txt", "benchmarks/results/new.csv", "book/_ext/build_book.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("changed")
        assert refresh([first]) == [first]


def test_without_the_collection_its_chapters_are_left_out_and_named(tmp_path, monkeypatch):
    root, said = make_book(tmp_path), []
    source = root / "notebooks/sample.py"
    needy = SAMPLE.read_text().replace('["parameters"]', '["parameters", "needs-collection"]')
    source.write_text(needy + "\n# %% [markdown]\n# ## A section\n")
    monkeypatch.setattr("build_book.has_collection", lambda: False)
    build_book(root, report=said.append)
    assert "not installed: sample." in said[0]
    page = (root / "_build/html/notebooks/sample.html").read_text()
    assert "Left out:" in page
    assert "KERNELSCALE_UPSTREAM" in page
    assert 'id="a-section"' in page  # links to its headings hold
    # The pair still holds the chapter, so syncing it cannot lose the source.
    assert "say(rf" in source.with_suffix(".ipynb").read_text()
    build_book(root, report=said.append)
    assert said[-1] == "The site is up to date."
