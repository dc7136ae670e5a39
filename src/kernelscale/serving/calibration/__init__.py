"""Hold the estimates against measured serving runs, and fit the constants to them."""

import pandas as pd

TIMES = ("ttft", "tpot")


def errors(scored: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Each run's error in TTFT and TPOT as a share of the measurement, for the columns with this prefix.

    >>> run = {"ttft_ms": [50], "measured_ttft_ms": 100, "tpot_ms": 12.5, "measured_tpot_ms": 10}
    >>> errors(pd.DataFrame(run)).loc[0].to_dict()
    {'ttft': 0.5, 'tpot': 0.25}
    """
    times = [time for time in TIMES if f"{prefix}{time}_ms" in scored]
    ratios = {time: scored[f"{prefix}{time}_ms"] / scored[f"measured_{time}_ms"] for time in times}
    return (pd.DataFrame(ratios) - 1).abs()
