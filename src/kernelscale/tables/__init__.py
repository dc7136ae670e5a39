"""Read latency tables and lists of shapes as people save them, and write them back."""

from kernelscale.tables.collection import catalogue, has_collection
from kernelscale.tables.reader import load, read_shapes
from kernelscale.tables.sources import BUNDLED, Source, checksum
from kernelscale.tables.writer import to_csv_text

__all__ = [
    "BUNDLED",
    "Source",
    "catalogue",
    "checksum",
    "has_collection",
    "load",
    "read_shapes",
    "to_csv_text",
]
