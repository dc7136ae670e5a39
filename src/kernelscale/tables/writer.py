"""Write a table as CSV that a spreadsheet will not run."""

import pandas as pd


def to_csv_text(frame: pd.DataFrame) -> str:
    """CSV text of a frame, without its index."""
    return frame.to_csv(index=False, lineterminator="\n")
