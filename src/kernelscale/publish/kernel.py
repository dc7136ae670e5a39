"""Run a prepared notebook under papermill in this interpreter, and leave no process behind."""

import logging
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any

import papermill
import zmq
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import ensure_event_loop, run_sync
from nbformat import NotebookNode

# It would print a line of its own about a dead kernel, beside the refusal or the interruption.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def run_papermill(notebook: Path, output: Path, **options: Any) -> NotebookNode:
    """Return the executed notebook. A cell that opens `output` fails, and Ctrl-C kills the kernel."""
    managers: list[AsyncKernelManager] = []

    class ThisPython(AsyncKernelManager):
        """Starts this interpreter, even if the user has registered another one as ``python3``."""

        def __init__(self, **settings: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **settings)
            if self.has_trait("transport_encryption") and zmq.has("curve"):
                self.transport_encryption = "auto"  # a recent kernel warns on every start without it
            managers.append(self)

        async def _async_interrupt_kernel(self) -> None:
            # Shutting down starts with an interrupt, which an idle kernel sometimes reports as an error.
            if not self.shutting_down:
                await super()._async_interrupt_kernel()

    def run() -> NotebookNode:
        with closing(ensure_event_loop()):
            executed: NotebookNode = papermill.execute_notebook(
                notebook, None, kernel_manager_class=ThisPython, extra_arguments=[_guard(output)], **options
            )
        return executed

    # Ctrl-C inside papermill's event loop leaves tasks and the kernel behind, so that loop gets a thread.
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            return running.result()
        finally:
            while not running.done():
                if managers and managers[0].provisioner:
                    run_sync(managers[0].provisioner.kill)()
                wait([running], timeout=0.1)


def _guard(output: Path) -> str:
    """The kernel's argument that makes it watch `output` from before the first cell."""
    literal = ascii(str(output)).replace("{", r"\x7b")  # Jupyter fills in {names} in a kernel's arguments
    code = f"from kernelscale.files import forbid_opening; forbid_opening({literal}); del forbid_opening"
    return f"--IPKernelApp.code_to_run={code}"
