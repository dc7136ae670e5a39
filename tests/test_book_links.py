import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_link_needs_a_heading_of_a_chapter_that_may_be_left_out():
    """Without the collection such a chapter is a stub, and a link to its heading fails the build."""
    sources = [*ROOT.glob("notebooks/*.py"), *ROOT.glob("book/**/*.md")]
    texts = {path: path.read_text(encoding="utf-8") for path in sources}
    optional = {path.stem for path, text in texts.items() if '"needs-collection"' in text}
    linked = {name for text in texts.values() for name in re.findall(r"(\w+)\.ipynb#", text)}
    assert optional
    assert linked
    assert optional & linked == set()
