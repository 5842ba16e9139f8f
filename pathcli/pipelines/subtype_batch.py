"""Calling the subtypes of many inputs, into files."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from pathcli.errors import UsageError
from pathcli.files import PathLike, as_paths, write_json
from pathcli.model import Model
from pathcli.nuclei.table import Colour
from pathcli.nuclei.write import CALLS, format_of, write_features, write_table
from pathcli.pipelines.batch import Report, run_batch
from pathcli.pipelines.destination import SUMMARY, Destination, expand_inputs
from pathcli.pipelines.scale import open_view
from pathcli.pipelines.subtyping import Call, call_slide, load_subtyper
from pathcli.pipelines.summary import Summary
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp

COLUMNS = ["input", "region", "status", "error", "label", "reason", "nuclei", "nuclei_found"]
LAST_COLUMNS = ["in_slide_call", "mpp", "mpp_source", "model", "note"]
GREY = (128, 128, 128)


def subtype_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    roi: PathLike | None = None,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli subtype` does, and return what its `--json` prints: a report per input.

    An input that fails gets `status` "failed" and an `error`, and the rest go on.
    """
    slides = expand_inputs(as_paths(inputs))
    if roi and len(slides) > 1 and not Path(roi).is_dir():
        raise UsageError("--roi is one slide's file; for many inputs give a folder of STEM.geojson")
    destination = Destination.choose(Path(out) if out else None, None, slides, CALLS)
    one_file = destination.file
    if roi and one_file:
        destination.spare(Path(roi, one_file.name) if Path(roi).is_dir() else Path(roi))
    to_folder = bool(out) and not one_file
    summary = Summary(destination.folder / SUMMARY if to_folder else None, COLUMNS, _row)
    check_mpp(mpp)
    loaded = load_subtyper(model, device)
    features: list[str] = []
    stems: Counter[str] = Counter()

    def process(slide: Path) -> Report:
        started = time.monotonic()
        outputs = destination.outputs_for(slide) if to_folder else None
        with open_view(slide, mpp, loaded.stage.detector, in_batch=len(slides) > 1) as view:
            call = call_slide(view, loaded, roi, progress)
            report = call.report | {"status": "ok", "seconds": round(time.monotonic() - started, 2)}
            if preview:
                from pathcli.pipelines.subtype_preview import draw_call

                stems[slide.stem.casefold()] += 1
                twin = f"-{count}" if (count := stems[slide.stem.casefold()]) > 1 else ""
                path = destination.folder / f"{slide.stem}{twin}.subtype.preview.png"
                draw_call(path, view.at(loaded.config.mpp), call)
                report["preview"] = str(path)
        if outputs:
            report["output"] = str(outputs.result)
            write_features(outputs.result, _features(call, loaded.palette), {CALLS.key: report})
            destination.record(slide, outputs, report)
        elif one_file:
            report["output"] = str(one_file)
            features.extend(_features(call, loaded.palette))
        return report

    reports: list[Report] = []

    def collect(report: Report) -> None:
        reports.append(report)
        if on_report:
            on_report(report)

    try:
        return run_batch(slides, process, summary, collect)
    finally:  # an interrupted run keeps its calls; one that made none keeps the earlier file
        if one_file and (features or (reports and not one_file.exists())):
            _write_calls(one_file, reports, features)
            write_json(destination.outputs_for(slides[0]).record, reports)


def _write_calls(path: Path, reports: list[Report], features: list[str]) -> None:
    if format_of(path) in ("csv", "parquet"):
        rows = [
            _row(report | own) for report in reports for own in [report, *report.get("regions", ())]
        ]
        write_table(path, [pd.DataFrame(rows).convert_dtypes()], {CALLS.key: reports})
    else:
        write_features(path, features, {CALLS.key: reports})


def _row(report: Report) -> dict[str, Any]:
    chances = {f"p_{name}": value for name, value in report.get("probabilities", {}).items()}
    first, last = ({name: report.get(name) for name in names} for names in (COLUMNS, LAST_COLUMNS))
    return first | chances | last


def _features(call: Call, palette: dict[str, Colour]) -> list[str]:
    """An annotation for each region, classified by its call."""
    features = []
    for annotation, own in zip(call.annotations, call.report.get("regions", [{}]), strict=True):
        row = _row(call.report | own)
        texts = ("input", "reason", "model", "note")
        properties = {
            "objectType": "annotation",
            "name": annotation.name or Path(row["input"]).name,
            "classification": {"name": row["label"], "color": palette.get(row["label"], GREY)},
            "measurements": {k: v for k, v in row.items() if k.startswith(("p_", "nuclei"))},
            "metadata": {name: row[name] for name in texts if row[name]},
        }
        geometry = shapely.geometry.mapping(annotation.shape)
        features.append(
            json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})
        )
    return features
