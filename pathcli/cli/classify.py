"""pathcli classify"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import announcer, conclude, print_counts, showing_progress


def classify(
    input: Annotated[Path, Argument(help="A slide or an image.", readable=False)],
    cells: Annotated[
        Path | None,
        Option(help="Its nuclei, as GeoJSON, CSV or Parquet.", show_default="detect them first"),
    ] = None,
    out: options.Out = None,
    format: options.Format = None,
    preview: options.Preview = False,
    model: options.Model = None,
    mpp: options.Mpp = None,
    no_mask: options.NoMask = False,
    force: options.Force = False,
    unchecked: options.Unchecked = False,
    device: options.Device = "auto",
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Type the nuclei that another tool found."""
    with showing_progress(quiet) as progress:
        reports = pathcli.classify_to_files(
            input,
            cells,
            out,
            format=format,
            preview=preview,
            model=model,
            mpp=mpp,
            mask=not no_mask,
            force=force,
            unchecked=unchecked,
            device=device,
            progress=progress,
            on_report=announcer(json, quiet),
        )
    conclude(reports, json, print_counts)
