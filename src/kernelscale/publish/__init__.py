"""Turn notebooks into things to read: one executed notebook, one web page, or the whole book.

Chapters import their helpers from :mod:`kernelscale.publish.prose`. Running them needs the ``book`` extra.
"""

from kernelscale.publish.run import run_notebook

__all__ = ["run_notebook"]
