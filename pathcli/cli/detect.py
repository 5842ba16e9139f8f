"""pathcli detect"""

from typing import Annotated

from typer import Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import announcer, conclude, print_counts, showing_progress


def detect(
    inputs: options.Inputs,
    out: options.Out = None,
    format: options.Format = None,
    roi: options.Roi = None,
    outlines: Annotated[
        bool, Option("--outlines", help="Give each nucleus a polygon and measurements.")
    ] = False,
    preview: options.Preview = False,
    model: options.Model = None,
    outliner: options.Outliner = None,
    mpp: options.Mpp = None,
    threshold: options.Threshold = None,
    no_mask: options.NoMask = False,
    force: options.Force = False,
    unchecked: options.Unchecked = False,
    device: options.Device = "auto",
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Find and type every nucleus on H&E slides or images."""
    with showing_progress(quiet) as progress:
        reports = pathcli.detect_to_files(
            inputs,
            out,
            format=format,
            roi=roi,
            outlines=outliner or outlines,
            preview=preview,
            model=model,
            mpp=mpp,
            threshold=threshold,
            mask=not no_mask,
            force=force,
            unchecked=unchecked,
            device=device,
            scheduler=scheduler,
            all_gpus=True,
            progress=progress,
            on_report=announcer(json, quiet),
        )
    conclude(reports, json, print_counts)
