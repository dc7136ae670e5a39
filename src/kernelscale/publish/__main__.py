"""``python -m kernelscale.publish`` builds the book in the current folder."""

from pathlib import Path
from typing import Annotated

import typer

from kernelscale.cli import plain_messages, tell
from kernelscale.publish.book import build_book, preview_page


def build(page: Annotated[str | None, typer.Argument(help="Preview only this notebook.")] = None) -> None:
    """Run the stale notebooks and build the site."""
    root = Path.cwd()
    index = build_book(root, report=tell) if page is None else preview_page(root, page, report=tell)
    tell(f"Open {index.relative_to(root)}")


if __name__ == "__main__":
    with plain_messages():
        app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
        app.command()(build)
        app()
