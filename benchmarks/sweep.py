"""Audit and score every table of the collection: `make sweep`, or `python -m benchmarks.sweep --help`.

An interrupted run resumes. For a cluster, install dask[distributed] and pass the scheduler's address.
"""

from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer
from joblib import parallel_config

import kernelscale as ks
from benchmarks.scoring import CACHE, RESULTS, write
from kernelscale.analysis.survey import Record, survey
from kernelscale.cli import plain_messages
from kernelscale.kernels import FAMILIES, find_family

# The tables whose residuals were looked at while the laws were written.
GUIDED = Path(__file__).with_name("guided.txt").read_text().split()


def main(
    jobs: Annotated[int, typer.Option(help="Tables at a time; -1 is one for each core.")] = -1,
    dask: Annotated[str | None, typer.Option(help="A Dask scheduler's address, or 'local'.")] = None,
    match: Annotated[str, typer.Option(help="Only names with this text. Nothing is published then.")] = "",
    family: Annotated[
        list[str] | None,
        typer.Option(help="Only this family, whose published rows are replaced. Repeatable."),
    ] = None,
) -> None:
    """Write benchmarks/results/sweep.csv."""
    catalogue = ks.catalogue()
    chosen = [find_family(name).name for name in family or FAMILIES]
    tables = catalogue[catalogue.family.isin(chosen) & catalogue.name.str.contains(match, regex=False)]
    if tables.empty:
        raise ks.KernelscaleError(f"No table's name holds {match!r}. `kernelscale tables` lists them.")
    done = count(1)

    def report(record: Record) -> None:
        errors = "gaps {gaps_median:.1f}%, beyond {beyond_median:.1f}%"
        print(f"[{next(done)}] {record['name']}: {record['refusal'] or errors.format(**record)}", flush=True)

    print(f"{len(tables)} tables, {tables.rows.sum():,} rows. Finished ones are skipped.", flush=True)
    with ExitStack() as stack:
        if dask:
            from dask.distributed import Client

            local = {"threads_per_worker": 1, "dashboard_address": None}
            stack.enter_context(Client(**local) if dask == "local" else Client(dask))
            stack.enter_context(parallel_config(backend="dask"))
        found = survey(tables.name.tolist(), keep_in=CACHE / "sweep", n_jobs=jobs, report=report)
    print(found.groupby("family")[["gaps_median", "beyond_median"]].median().round(1).to_string())
    if match:
        return
    results = found.assign(guided=found.name.isin(GUIDED)).round(2)
    if family:
        published = pd.read_csv(RESULTS / "sweep.csv")
        results = pd.concat([published[~published.name.isin(results.name)], results])[published.columns]
    write("sweep", catalogue[["name"]].merge(results))  # in the catalogue's order


if __name__ == "__main__":
    with plain_messages():
        typer.run(main)
