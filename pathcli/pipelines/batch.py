"""Detecting the nuclei of many inputs, into files."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import PathcliError
from pathcli.files import PathLike, as_paths
from pathcli.model import Model, load_model
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.destination import SUMMARY, Destination, expand_inputs
from pathcli.pipelines.detection import Detection, check_threshold, open_detection
from pathcli.pipelines.summary import Summary
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp

Report = dict[str, Any]


def detect_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    format: str | None = None,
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
    summary = Summary(None if destination.file else destination.folder / SUMMARY)
    check_mpp(mpp)
    check_threshold(threshold)
    loaded = load_model(model, device)

    def process(slide: Path) -> Report:
        started = time.monotonic()
        outputs = destination.outputs_for(slide)
        with open_detection(
            slide, loaded, mpp, threshold, progress, in_batch=len(slides) > 1
        ) as run:
            places = _write(run, outputs.result, keep_places=preview)
            report = run.report() | {"status": "ok", "output": str(outputs.result)}
            report["seconds"] = round(time.monotonic() - started, 2)
            destination.record(slide, outputs, report)
            if preview:
                from pathcli.pipelines.preview import draw_preview

                draw_preview(
                    outputs.preview, run.view, run.tissue, pd.concat(places), loaded.palette
                )
                report["preview"] = str(outputs.preview)
        return report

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


def _write(run: Detection, path: Path, keep_places: bool) -> list[pd.DataFrame]:
    places = []

    def tables() -> Iterator[pd.DataFrame]:
        for table in run:
            if keep_places:
                places.append(table[["x", "y", "class"]].copy())
            yield table

    write_nuclei(path, tables(), run.model.palette, run.provenance())
    return places
