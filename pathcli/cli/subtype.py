"""pathcli subtype"""

from typing import Annotated, Any

from typer import Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import announcer, conclude, print_line, printable, showing_progress


def subtype(
    inputs: options.Inputs,
    out: Annotated[
        str | None,
        Option(
            metavar="PATH", help="One .csv, .parquet or .geojson file for all inputs, or a folder."
        ),
    ] = None,
    roi: options.Roi = None,
    preview: Annotated[
        bool, Option("--preview", help="Also draw STEM.subtype.preview.png.")
    ] = False,
    model: Annotated[str | None, Option(help=options.MODEL_HELP, show_default="ivit-prcc")] = None,
    mpp: options.Mpp = None,
    no_mask: options.NoMask = False,
    force: options.Force = False,
    unchecked: options.Unchecked = False,
    device: options.Device = "auto",
    scheduler: options.Scheduler = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Call regions of papillary renal carcinoma type 1 or type 2."""
    with showing_progress(quiet) as progress:
        reports = pathcli.subtype_to_files(
            inputs,
            out,
            roi=roi,
            preview=preview,
            model=model,
            mpp=mpp,
            mask=not no_mask,
            force=force,
            unchecked=unchecked,
            device=device,
            scheduler=scheduler,
            all_gpus=True,
            progress=progress,
            on_report=announcer(json, quiet),
        )
    conclude(reports, json, _print_calls)


def _print_calls(reports: list[dict[str, Any]]) -> None:
    """The model's limits are on the line itself, so that they travel with it."""
    for report in reports:
        print_line(printable(f"{report['input']}: {_call(report)} [{report['note']}]"))
        for region in report.get("regions", ()):
            aside = "" if region["in_slide_call"] else "; left out of the slide's call"
            print_line(printable(f"  {region['region']}: {_call(region)}{aside}"))


def _call(call: dict[str, Any]) -> str:
    if call["reason"]:
        return f"{call['label']} ({call['reason']})"
    chance = call["probabilities"][call["label"]]
    return f"{call['label']} (probability {chance:.2f}, from {call['nuclei']:,} nuclei)"
