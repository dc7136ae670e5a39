"""Find the files that ship with the package, and write outputs without losing anything."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelscale.errors import KernelscaleError

PathLike = str | os.PathLike[str]


def resource(name: str) -> Path:
    """Return a bundled folder: ``data``, ``notebooks`` or ``benchmarks``.

    A wheel carries these inside the package; a checkout keeps them at its top level.

    >>> (resource("data") / "moe_perf.txt").is_file()
    True
    """
    package = Path(__file__).resolve().parent
    for folder in (package / f"_{name}", package.parents[1] / name):
        if folder.is_dir():
            return folder
    raise KernelscaleError(f"This installation has no {name!r} folder. Reinstall kernelscale.")


def read_bytes(path: PathLike, limit_bytes: int, what: str) -> bytes:
    """The content of a file, pipe or device, which is refused past ``limit_bytes``.

    ``what`` is the kind of file that was expected, with its article, for the refusal.

    >>> read_bytes(resource("data") / "moe_perf.txt", 1_000_000, "a config.json")
    Traceback (most recent call last):
    kernelscale.errors.KernelscaleError: ...moe_perf.txt is past the limit of 1 MB for a config.json...
    """
    name = os.fspath(path)
    try:
        with _expanded(path).open("rb") as stream:
            size_bytes = os.fstat(stream.fileno()).st_size  # 0 for a pipe or a device
            content = stream.read(limit_bytes + 1) if size_bytes <= limit_bytes else b""
    except (OSError, ValueError) as error:  # a ValueError is a null byte in the name
        cause = getattr(error, "strerror", None) or error
        raise KernelscaleError(f"Cannot read {name}: {cause}. Give the path of {what}.") from error
    if max(size_bytes, len(content)) > limit_bytes:
        raise KernelscaleError(
            f"{name} is past the limit of {limit_bytes / 1e6:,g} MB for {what}. Check that it is one."
        )
    return content


def check_output(path: PathLike, *, inputs: Iterable[PathLike] = ()) -> Path:
    """Refuse an output that cannot be written or is one of ``inputs``; return where it will land.

    Call this before slow work, so that a mistyped path does not cost the result.

    >>> check_output("no-such-folder/out.csv")
    Traceback (most recent call last):
    kernelscale.errors.KernelscaleError: Cannot write no-such-folder/out.csv: the folder ... does not exist...
    """
    # realpath writes through a symbolic link, where a rename would replace the link.
    target = Path(os.path.realpath(_expanded(path)))
    try:
        obstacle = _obstacle(target, inputs)
    except OSError as error:
        raise _write_error(path, error) from error
    if obstacle:
        raise KernelscaleError(f"Cannot write {os.fspath(path)}: {obstacle}")
    return target


@contextmanager
def replacing(path: PathLike, *, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary path, and move it onto ``path`` only if the block succeeds.

    The temporary path has the same suffix as ``path``. An output that is one of ``inputs`` is refused.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     with replacing(f"{folder}/out.txt") as draft:
    ...         _ = draft.write_text("done")
    ...     Path(folder, "out.txt").read_text()
    'done'
    """
    target = check_output(path, inputs=inputs)
    draft = target.with_name(f".draft-{secrets.token_hex(6)}{Path(path).suffix}")
    try:
        draft.touch(exist_ok=False)  # unlike mkstemp, this gives the umask's usual permissions
    except OSError as error:
        raise _write_error(path, error) from error
    try:
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise _write_error(path, error) from error
    finally:
        draft.unlink(missing_ok=True)


def _expanded(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's version raises on "~x")


def _obstacle(target: Path, inputs: Iterable[PathLike]) -> str | None:
    if target.is_dir():
        return "it is a folder. Give a file name."
    if not target.parent.is_dir():
        return f"the folder {target.parent} does not exist. Create it, or choose another path."
    if target.exists():
        if not target.is_file():
            return "it is not a regular file. Give a file name."
        if any(_same_file(target, source) for source in inputs):
            return "it is also an input, which would be lost. Choose another name."
    if not os.access(target.parent, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        return "you have no permission to write there. Choose another path."
    return None


def _same_file(target: Path, source: PathLike) -> bool:
    try:
        return target.samefile(Path(source).expanduser())
    except (OSError, RuntimeError, ValueError):  # an input may be a bundled name rather than a file
        return False


def _write_error(path: PathLike, error: OSError) -> KernelscaleError:
    cause = error.strerror or str(error)
    return KernelscaleError(f"Cannot write {os.fspath(path)}: {cause}. Fix that, or choose another path.")
