"""pathcli detect"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import print_json, print_table, say, showing_progress


def detect(
    inputs: Annotated[
        list[Path], Argument(help="Slides, images, or folders of them.", readable=False)
    ],
    out: Annotated[
        Path | None,
        Option(
            help="A .geojson, .geojson.gz, .csv or .parquet file, or a folder.",
            show_default="the current folder",
        ),
    ] = None,
    format: Annotated[
        str | None,
        Option(help="For a folder: geojson, geojson.gz, csv or parquet.", show_default="geojson"),
    ] = None,
    preview: Annotated[bool, Option("--preview", help="Also draw STEM.preview.png.")] = False,
    model: options.Model = None,
    mpp: options.Mpp = None,
    threshold: options.Threshold = None,
    device: options.Device = "auto",
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Find and type every nucleus on H&E slides or images."""

    def announce(report: dict[str, Any]) -> None:
        if "error" in report:
            say(f"error: {report['error']}")
        elif not report["tissue_mm2"] and not quiet:
            say(f"{report['input']}: found no H&E tissue")
        if json:
            print_json(report)

    with showing_progress(quiet) as progress:
        reports = pathcli.detect_to_files(
            inputs,
            out,
            format=format,
            preview=preview,
            model=model,
            mpp=mpp,
            threshold=threshold,
            device=device,
            progress=progress,
            on_report=announce,
        )
    done = [report for report in reports if report["status"] == "ok"]
    if done and not json:
        print_table(
            ["input", "nuclei", *done[0]["counts"], "tissue mm²", "output"], map(_row, done)
        )
    if len(done) < len(reports):
        raise Exit(1)


def _row(report: dict[str, Any]) -> list[str]:
    counts = (f"{count:,}" for count in (report["nuclei"], *report["counts"].values()))
    return [report["input"], *counts, f"{report['tissue_mm2']:.3f}", report["output"]]
