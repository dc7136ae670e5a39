"""Sphinx hooks that give the explorer its scripts and curves. A build without that page pays nothing."""

import json
from pathlib import Path

from explorer_views import VIEWS
from sphinx.application import Sphinx

PAGE = "book/explorer"


def add_scripts(app: Sphinx, page: str, *_: object) -> None:
    """Load the explorer on its own page only."""
    if page == PAGE:
        titles = json.dumps({name: view.title for name, view in VIEWS.items()})
        app.add_css_file("explorer/explorer.css", priority=900)
        for name in ("dom", "choice", "chart", "reading"):
            app.add_js_file(f"explorer/{name}.js", loading_method="defer")
        app.add_js_file("explorer/page.js", loading_method="defer", **{"data-kernels": titles})


def add_curves(app: Sphinx, error: Exception | None) -> None:
    """Write the curves at every build, so that they never lag behind the package."""
    if error is None and app.builder.format == "html" and PAGE in app.env.found_docs:
        from explorer_curves import write_curves

        write_curves(Path(app.outdir) / "_static/explorer/curves")


def setup(app: Sphinx) -> dict[str, bool]:
    """Connect the hooks."""
    app.connect("html-page-context", add_scripts)
    app.connect("build-finished", add_curves)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
