"""Execute a notebook under papermill, and clean the result of all that belongs to this machine."""

import re
import sys
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import papermill
import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

import kernelscale
from kernelscale.errors import KernelscaleError
from kernelscale.publish.parameters import convert, injected_source, read_defaults

_KERNELSPEC = {"display_name": "Python 3", "language": "python", "name": "python3"}
_QUOTED_LINES = 6


class _ThisPython(AsyncKernelManager):
    """Starts this interpreter, even if the user has registered another one as ``python3``."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)
        if self.has_trait("transport_encryption") and zmq.has("curve"):
            self.transport_encryption = "auto"  # a recent kernel warns on every start without it

    async def _async_interrupt_kernel(self) -> None:
        # Shutting down starts with an interrupt, which an idle kernel sometimes reports as an error.
        if not self.shutting_down:
            await super()._async_interrupt_kernel()


def execute(
    source: Path, parameters: Mapping[str, object], *, progress: bool = False, cwd: Path | None = None
) -> NotebookNode:
    """Return the executed notebook, or refuse with the cell that failed and the cause."""
    notebook = _read(source)
    _inject(notebook, parameters)
    bar = {"desc": source.stem, "leave": False} if progress and sys.stderr.isatty() else False
    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "notebook.ipynb")  # papermill cannot read a .py
        nbformat.write(notebook, prepared)
        try:
            executed: NotebookNode = papermill.execute_notebook(
                prepared, None, progress_bar=bar, cwd=cwd, kernel_manager_class=_ThisPython
            )
        except papermill.PapermillExecutionError as error:
            raise KernelscaleError(_describe_failure(source, notebook, error)) from error
        except DeadKernelError as error:
            raise KernelscaleError(
                f"The Python process running {source.name} died. It may have run out of memory."
            ) from error
    _clean(executed)
    return executed


def _read(source: Path) -> NotebookNode:
    try:
        notebook: NotebookNode = jupytext.read(source)
    except Exception as error:  # JSON, YAML, schema and encoding errors share no base class
        raise KernelscaleError(f"Cannot read {source} as a notebook: {error}") from error
    notebook = nbformat.v4.upgrade(notebook)
    notebook.metadata = NotebookNode(kernelspec=NotebookNode(_KERNELSPEC))
    return notebook


def _inject(notebook: NotebookNode, parameters: Mapping[str, object]) -> None:
    def tagged(tag: str) -> list[NotebookNode]:
        return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]

    if not parameters:
        return
    declared, earlier = tagged("parameters"), tagged("injected-parameters")
    values = convert(parameters, read_defaults(declared[0].source) if declared else {})
    cell = nbformat.v4.new_code_cell(injected_source(values), metadata={"tags": ["injected-parameters"]})
    notebook.cells = [kept for kept in notebook.cells if kept not in earlier]
    notebook.cells.insert(notebook.cells.index(declared[0]) + 1, cell)


def _describe_failure(source: Path, notebook: NotebookNode, error: Any) -> str:
    before = notebook.cells[: error.cell_index]
    position = 1 + sum("injected-parameters" not in cell.metadata.get("tags", []) for cell in before)
    cause = error.evalue if error.ename == "KernelscaleError" else f"{error.ename}: {error.evalue}"
    lines = error.source.strip().splitlines()
    quoted = "\n".join(lines[:_QUOTED_LINES] + ["..."] * (len(lines) > _QUOTED_LINES))
    trace = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback))
    line = re.search(r"Cell In\[\d+\](, line \d+)", trace)
    place = f"cell {position}{line[1] if line else ''}"
    return f"{source.name} failed in {place}: {cause}\n\n{textwrap.indent(quoted, '    ')}"


def _clean(notebook: NotebookNode) -> None:
    """Drop paths, clock times and random ids, so that two runs give the same file."""
    notebook.metadata.pop("papermill", None)
    for position, cell in enumerate(notebook.cells):
        cell.id = f"cell-{position}"
        cell.metadata.pop("papermill", None)
        cell.metadata.pop("execution", None)
        if not cell.metadata.get("tags"):  # Jupytext would write an empty list into the source
            cell.metadata.pop("tags", None)
        for output in cell.get("outputs", []):
            if output.output_type == "stream":
                output.text = _without_local_folders(output.text)


def _without_local_folders(printed: str) -> str:
    """Shorten the file names that Python's warnings print."""
    printed = re.sub(r"\S*ipykernel_\d+[/\\]\d+\.py", "<cell>", printed)
    folders = {str(Path(kernelscale.__file__).parents[1]), sys.prefix, sys.base_prefix}
    for folder in sorted(folders, key=len, reverse=True):
        printed = printed.replace(f"{folder}/", "")
    return printed
