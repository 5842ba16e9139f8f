"""Detecting the nuclei of many inputs, into files."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import PathcliError
from pathcli.files import PathLike, as_paths, write_json
from pathcli.model import Model, load_model
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.destination import SUMMARY, Destination, Outputs, expand_inputs
from pathcli.pipelines.detection import Detection, check_threshold, open_detection
from pathcli.pipelines.summary import add_to_summary, read_summary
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
    summary = None if destination.file else destination.folder / SUMMARY
    check_mpp(mpp)
    check_threshold(threshold)
    if summary:
        read_summary(summary)  # a file that is not ours stops the run before it starts
    loaded = load_model(model, device)

    reports = []
    for slide in slides:
        started = time.monotonic()
        try:
            outputs = destination.claim(slide)
            with open_detection(
                slide, loaded, mpp, threshold, progress, in_batch=len(slides) > 1
            ) as run:
                report = _write(run, outputs, preview, started)
        except PathcliError as error:
            report = {"input": str(slide), "status": "failed", "error": str(error)}
        except OSError as error:
            message = f"cannot write {slide}'s result in {destination.folder}: {error}"
            report = {"input": str(slide), "status": "failed", "error": message}
        reports.append(report)
        if on_report:
            on_report(report)
        if summary:
            add_to_summary(summary, report)
    return reports


def _write(run: Detection, outputs: Outputs, preview: bool, started: float) -> Report:
    to_draw: list[pd.DataFrame] = []

    def noting_places() -> Iterator[pd.DataFrame]:
        for table in run:
            to_draw.append(table[["x", "y", "class"]].copy())
            yield table

    write_nuclei(
        outputs.result, noting_places() if preview else run, run.model.palette, run.provenance()
    )
    report = run.report() | {"status": "ok", "output": str(outputs.result)}
    report["seconds"] = round(time.monotonic() - started, 2)
    write_json(outputs.record, report | {"input_path": str(run.view.slide.path.resolve())})
    if preview:
        from pathcli.pipelines.preview import draw_preview

        draw_preview(outputs.preview, run.view, run.tissue, pd.concat(to_draw), run.model.palette)
        report["preview"] = str(outputs.preview)
    return report
