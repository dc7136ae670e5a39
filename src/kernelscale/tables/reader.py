"""Join the steps of reading."""

import io

import pandas as pd

from kernelscale.kernels import Family, recognise
from kernelscale.tables.sources import Source, parts, stored_bytes, unpacked


def read_shapes(source: Source) -> pd.DataFrame:
    """Read a list of shapes."""
    frames = [
        part.copy()
        if isinstance(part, pd.DataFrame)
        else pd.read_csv(
            io.BytesIO(unpacked(stored_bytes(part), str(part))),
            dtype={"version": str},
            float_precision="round_trip",
        )
        for part in parts(source)
    ]
    return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)


def load(source: Source, *, family: str | Family | None = None) -> pd.DataFrame:
    """Read a latency table."""
    frame = read_shapes(source)
    found = recognise(frame, family)
    if family:
        frame.attrs["family"] = found.name
    return frame
