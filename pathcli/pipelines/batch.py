"""Running many inputs, and writing their nuclei to files."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import PathcliError
from pathcli.files import PathLike, as_paths
from pathcli.model import Model, load_stage
from pathcli.nuclei.table import Colour
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.destination import SUMMARY, Destination, Outputs, expand_inputs
from pathcli.pipelines.detection import Run, check_threshold, detecting
from pathcli.pipelines.scale import open_view
from pathcli.pipelines.summary import Summary
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp

COLUMNS = ["input", "status", "error", "output", "nuclei", "tissue_mm2", "mpp"]

Report = dict[str, Any]
Writer = Callable[[Path, Iterable[pd.DataFrame], Mapping[str, Colour], Mapping[str, Any]], None]


def detect_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    format: str | None = None,
    outlines: PathLike | bool = False,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli detect` does, and return what its `--json` prints: a report per input.

    An input that fails gets `status` "failed" and an `error`, and the rest go on.
    """
    slides = expand_inputs(as_paths(inputs))
    destination = Destination.choose(None if out is None else Path(out), format, slides)
    summary = summary_of_nuclei(destination)
    check_mpp(mpp)
    check_threshold(threshold)
    stage = load_stage(model, device, outlines)

    def process(slide: Path) -> Report:
        started, outputs = time.monotonic(), destination.outputs_for(slide)
        with (
            open_view(slide, mpp, stage.detector, in_batch=len(slides) > 1) as view,
            detecting(view, stage, threshold, progress, outlines=bool(outlines)) as run,
        ):
            return save_run(run, destination, outputs, started, preview)

    return run_batch(slides, process, summary, on_report)


def run_batch(
    slides: list[Path],
    process: Callable[[Path], Report],
    summary: Summary,
    on_report: Callable[[Report], object] | None,
) -> list[Report]:
    reports = []
    with summary:
        for slide in slides:
            failed = {"input": str(slide), "status": "failed"}
            try:
                report = process(slide)
            except PathcliError as error:
                report = failed | {"error": str(error)}
            except OSError as error:
                report = failed | {"error": f"cannot write the result of {slide}: {error}"}
            reports.append(report)
            summary.add(report)
            if on_report:
                on_report(report)
    return reports


def summary_of_nuclei(destination: Destination) -> Summary:
    def row_of(report: Report) -> dict[str, Any]:
        row = {name: report.get(name) for name in COLUMNS}
        for prefix, field in (("count", "counts"), ("per_mm2", "densities_per_mm2")):
            row |= {f"{prefix}_{name}": value for name, value in report.get(field, {}).items()}
        return row

    return Summary(None if destination.file else destination.folder / SUMMARY, COLUMNS, row_of)


def save_run(
    run: Run,
    destination: Destination,
    outputs: Outputs,
    started: float,
    preview: bool,
    write: Writer = write_nuclei,
) -> Report:
    places = []

    def tables() -> Iterator[pd.DataFrame]:
        for table in run:
            if preview:
                places.append(table[["x", "y", "class"]].copy())
            yield table

    write(outputs.result, tables(), run.model.palette, run.provenance)
    report = run.report() | {"status": "ok", "output": str(outputs.result)}
    report["seconds"] = round(time.monotonic() - started, 2)
    destination.record(run.view.slide.path, outputs, report)
    if preview:
        from pathcli.pipelines.preview import draw_preview

        draw_preview(outputs.preview, run, pd.concat(places))
        report["preview"] = str(outputs.preview)
    return report
