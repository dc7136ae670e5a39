"""``kernelscale tables``: the tables that can be loaded by name."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelscale.cli import common
from kernelscale.errors import KernelscaleError, choices

if TYPE_CHECKING:
    import pandas as pd


def tables(
    gpu: Annotated[
        str | None, typer.Option("--gpu", metavar="NAME", help="Only this GPU, such as h200_sxm.")
    ] = None,
    framework: Annotated[
        str | None, typer.Option("--framework", metavar="NAME", help="Only this framework, such as vllm.")
    ] = None,
    family: Annotated[
        str | None, typer.Option("--family", metavar="NAME", help="Only this kernel family, such as gemm.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--folder", help="A copy of the collection, in place of the installed one.")
    ] = None,
    form: common.FormatOption = None,
) -> None:
    """List the bundled tables and those of the public collection.

    Other commands take a name from this list in place of a path. To use the names of a --folder with them,
    set KERNELSCALE_UPSTREAM to that folder.

    Example: kernelscale tables --gpu h200_sxm --family gemm
    """
    import pandas as pd

    from kernelscale.tables import collection

    found = _bundled()
    if folder is not None or collection.has_collection():
        found = pd.concat([found, collection.catalogue(folder)], ignore_index=True)
    else:
        common.tell(f"Only the bundled tables are here; the collection has hundreds. {collection.WAY_OUT}")
    family = family and collection.KINDS.get(family.lower(), family)
    found = _narrowed(found, {"gpu": gpu, "framework": framework, "family": family})
    common.emit(common.render(found, form or common.Format.TABLE))


def _bundled() -> "pd.DataFrame":
    import pandas as pd

    from kernelscale.devices import find_device
    from kernelscale.tables import BUNDLED, load

    rows = []
    for name in BUNDLED:
        table = load(name)
        first = table.iloc[0]
        device = find_device(first.device)
        gpu = device.name if device else first.device
        rows.append((gpu, first.framework.lower(), first.version, name, len(table), name))
    return pd.DataFrame(rows, columns=["gpu", "framework", "version", "family", "rows", "name"])


def _narrowed(found: "pd.DataFrame", wanted: dict[str, str | None]) -> "pd.DataFrame":
    settled: list[str] = []
    for column, value in wanted.items():
        if value is None:
            continue
        present, spelling = found[column].str.lower(), value.lower()
        if not (present == spelling).any():
            context = f" for {', '.join(settled)}" if settled else ""
            raise KernelscaleError(
                f"No table has the {column} {value!r}{context}. {choices(spelling, sorted(set(present)))}"
            )
        found = found[present == spelling]
        settled.append(spelling)
    return found
