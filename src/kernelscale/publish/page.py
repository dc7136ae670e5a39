"""Lay an executed notebook out for reading. The book and the exported page share this layout."""

import ast
from copy import deepcopy

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

_PROSE_CALLS = {"say", "folded"}
_PARAMETER_TAGS = {"parameters", "injected-parameters"}


def as_page(notebook: NotebookNode) -> NotebookNode:
    """Return a copy in which computed prose is Markdown cells, the title leads, and code is folded.

    A code cell of the result holds source or one output, never both. Cells that only say something lose their
    source; the tag ``show-input`` keeps it open.
    """
    blocks = [_split(cell) for cell in deepcopy(notebook.cells)]
    # A computed title follows the cells that compute it, but the page must open with it.
    title = next((i for i, block in enumerate(blocks) if any(map(_is_title, block))), None)
    if title is not None:
        opening = blocks.pop(title)
        start = next(i for i, cell in enumerate(opening) if _is_title(cell))
        # Its source keeps its place among the other code.
        end = len(opening) - 1 if is_folded(opening[-1]) else len(opening)
        blocks = [opening[start:end], *blocks[:title], opening[:start], opening[end:], *blocks[title:]]

    cells: list[NotebookNode] = []
    for cell in (cell for block in blocks for cell in block):
        if cells and is_folded(cell) and cell.metadata == cells[-1].metadata:
            cells[-1].source += f"\n\n{cell.source}"  # one toggle rather than a stack of them
        else:
            cells.append(cell)
    kept = {
        key: notebook.metadata[key] for key in ("kernelspec", "language_info") if key in notebook.metadata
    }
    page: NotebookNode = new_notebook(cells=cells, metadata=kept)
    return page


def needs_collection(notebook: NotebookNode) -> bool:
    """Tell whether a notebook says, by a cell tag, that it cannot run without the collection of tables."""
    return any("needs-collection" in cell.metadata.get("tags", []) for cell in notebook.cells)


def is_folded(cell: NotebookNode) -> bool:
    """Tell whether a cell of a page is source code behind a toggle."""
    return "hide-input" in cell.metadata.get("tags", [])


def _split(cell: NotebookNode) -> list[NotebookNode]:
    tags = set(cell.metadata.get("tags", []))
    if "remove-cell" in tags or not cell.source.strip():
        return []
    if cell.cell_type != "code":
        return [cell]
    outputs = [] if "remove-output" in tags else [_output_cell(output) for output in cell.outputs]
    if "show-input" in tags:
        return [new_code_cell(cell.source), *outputs]
    if "remove-input" in tags or _only_says(cell.source):
        return outputs
    what = "parameters" if tags & _PARAMETER_TAGS else "code"
    prompts = {"code_prompt_show": f"Show {what}", "code_prompt_hide": f"Hide {what}"}
    source = new_code_cell(cell.source, metadata={"tags": ["hide-input"], "mystnb": prompts})
    return [*outputs, source]  # after its results, so that it never parts a heading from its text


def _output_cell(output: NotebookNode) -> NotebookNode:
    data = output.get("data", {})
    cell: NotebookNode
    if "text/markdown" in data:
        cell = new_markdown_cell(data["text/markdown"])
        return cell
    metadata: dict[str, object] = {"tags": ["remove-input"]}
    if figure := output.get("metadata", {}).get("figure"):
        output.data = NotebookNode({"image/png": data["image/png"]})
        metadata["mystnb"] = {
            "image": {"alt": figure["alt"], "width": f"{figure['width']}px"},
            "figure": {"caption": figure["caption"]},
        }
    cell = new_code_cell("# output", metadata=metadata, outputs=[output])  # MyST-NB skips empty cells
    return cell


def _is_title(cell: NotebookNode) -> bool:
    if cell.cell_type != "markdown":
        return False
    lines = (line for line in cell.source.splitlines() if line.strip() and not line.endswith(")="))
    return next(lines, "").startswith("# ")


def _only_says(source: str) -> bool:
    def says(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
                return name in _PROSE_CALLS
            case ast.If(body=body, orelse=otherwise):
                return all(map(says, body + otherwise))
        return False

    try:
        return all(map(says, ast.parse(source).body))
    except SyntaxError:  # IPython's magics
        return False
