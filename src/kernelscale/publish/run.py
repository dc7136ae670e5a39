"""Run one notebook with parameters, into a notebook or a web page."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from kernelscale.errors import KernelscaleError, choices
from kernelscale.files import PathLike, check_output, replacing, resource


def require_book_extra(*modules: str) -> None:
    """Refuse, with the way to install them, if any of these modules is missing."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise KernelscaleError(
            f"Notebooks need the 'book' extra, and {', '.join(missing)} cannot be imported. "
            "Install it with pip install '.[book]' in a checkout, or pip install 'kernelscale[book] @ URL' "
            "with the URL that you installed from."
        )


def find_notebook(notebook: PathLike) -> Path:
    """Return the source of a bundled chapter, or the path of a ``.py`` or ``.ipynb`` file."""
    bundled = {path.stem: path for path in sorted(resource("notebooks").glob("*.py"))}
    if isinstance(notebook, str) and notebook in bundled:
        return bundled[notebook]
    path = Path(notebook)
    if path.suffix in {".py", ".ipynb"} and path.is_file():
        return path
    raise KernelscaleError(
        f"{str(notebook)!r} is neither a chapter nor an existing .py or .ipynb file. "
        + choices(path.stem, bundled)
    )


def run_notebook(
    notebook: PathLike,
    output: PathLike,
    parameters: Mapping[str, object] | None = None,
    *,
    progress: bool = False,
    cwd: Path | None = None,
) -> Path:
    """Run a chapter or a notebook file, and write an ``.ipynb`` or a self-contained ``.html``.

    A parameter given as text takes the type of its default. The notebook runs in ``cwd``, by default the
    current folder, so relative paths mean what they do here. If it fails, ``output`` is left as it was.
    """
    require_book_extra("ipykernel", "jupytext", "papermill", "sphinx-mathjax-offline")
    import nbformat

    from kernelscale.publish.execute import execute
    from kernelscale.publish.export import to_html

    source, suffix = find_notebook(notebook), Path(output).suffix.lower()
    if suffix not in {".ipynb", ".html"}:
        raise KernelscaleError(f"Cannot tell what to write to {output}. End its name in .ipynb or .html.")
    parameters = parameters or {}
    inputs = [source, *(value for value in parameters.values() if isinstance(value, str | Path))]
    check_output(output, inputs=inputs)

    executed = execute(source, parameters, progress=progress, cwd=cwd)
    content = to_html(executed) if suffix == ".html" else nbformat.writes(executed) + "\n"
    with replacing(output, inputs=inputs) as draft:
        draft.write_text(content, encoding="utf-8")
    return Path(output)
