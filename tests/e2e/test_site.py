"""Check what `make book` left behind."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup

pytestmark = pytest.mark.e2e

PROGRAMS = Path(sys.executable).parent
OTHER_HOST = r"(?:https?:)?//"


@pytest.fixture
def site(checkout):
    site = checkout / "_build/html"
    assert (site / "index.html").is_file(), "Run `make book` first."
    return site


def outputs(path, kind):
    cells = nbformat.read(path, as_version=4).cells
    bundles = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    return [bundle[kind] for bundle in bundles if kind in bundle]


def test_the_site_loads_nothing_from_other_hosts(site):
    loaded = []
    for path in site.rglob("*.html"):
        page = BeautifulSoup(path.read_text(), "html.parser")
        loaded += [tag["src"] for tag in page.select("[src]")]
        loaded += [tag["href"] for tag in page.select("link[href]:not([rel=canonical])")]
        loaded += [url for tag in page.select("script") for url in re.findall(r"https?://\S+", tag.text)]
    for path in site.rglob("*.css"):
        loaded += re.findall(r"""(?:url\(|@import\s+["'])["']?([^"')]+)""", path.read_text())
    assert any(url.endswith(".woff2") for url in loaded)
    assert [url for url in loaded if re.match(OTHER_HOST, url)] == []


def test_no_page_or_download_holds_a_local_path(site, checkout):
    downloads = list(site.rglob("*.ipynb"))
    assert downloads
    for path in [*downloads, *site.rglob("*.html")]:
        content = path.read_text()
        assert f"{checkout}/" not in content, path
        assert f"{sys.prefix}/" not in content, path


@pytest.mark.usefixtures("site")
def test_a_rebuild_reruns_nothing(shell, checkout):
    def written():
        return {path: path.stat().st_mtime_ns for path in (checkout / "notebooks").glob("*.ipynb")}

    before = written()
    shell(sys.executable, "book/_ext/build_book.py", cwd=checkout)
    assert before
    assert written() == before


@pytest.mark.usefixtures("site")
def test_plain_jupyter_book_works_after_a_build(shell, checkout, tmp_path):
    shell(PROGRAMS / "jupyter-book", "build", ".", "-W", "--path-output", tmp_path, cwd=checkout)
    assert (tmp_path / "_build/html/notebooks/moe.html").is_file()


@pytest.mark.usefixtures("site")
@pytest.mark.parametrize("program", ["kernelscale", "papermill"])
def test_a_changed_parameter_changes_figures_and_prose(shell, checkout, tmp_path, program):
    built, rerun = checkout / "notebooks/moe.ipynb", tmp_path / "out.ipynb"
    arguments = ["run", "moe", "-o", rerun] if program == "kernelscale" else [built, rerun]
    shell(PROGRAMS / program, *arguments, "-p", "num_tokens", "777")
    assert "777" in "".join(outputs(rerun, "text/markdown"))
    for kind in ("text/markdown", "image/png"):
        assert set(outputs(rerun, kind)) - set(outputs(built, kind))
