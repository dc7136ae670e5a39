"""The ``kernelscale`` command.

Each subcommand is one module here and one line below. A module imports the numerical package inside its
function, so that ``--help`` stays fast.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from kernelscale.cli import audit, compare, estimate, fit, model, plan, report, run, tables
from kernelscale.cli.common import tell
from kernelscale.errors import KernelscaleError

__all__ = ["app", "main", "plain_messages", "tell"]

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.command()(tables.tables)
app.command()(estimate.estimate)
app.command()(fit.fit)
app.command()(audit.audit)
app.command()(compare.compare)
app.command()(plan.plan)
app.command()(model.model)
app.command()(report.report)
app.command(cls=run.RunCommand)(run.run)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"kernelscale {version('kernelscale')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Estimate how long LLM inference kernels take on real GPUs."""


def _tell_warning(message: Warning | str, *_: object, **__: object) -> None:
    tell("Warning: " + " ".join(str(message).split()))


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print each warning as one line, and turn a refusal into one message and exit status 2."""
    with warnings.catch_warnings():
        warnings.showwarning = _tell_warning
        try:
            yield
        except KernelscaleError as error:
            tell(f"Error: {error}")
            sys.exit(2)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line and exit."""
    with plain_messages():
        app(arguments, prog_name="kernelscale")
