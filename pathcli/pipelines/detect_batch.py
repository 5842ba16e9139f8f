"""Detecting the nuclei of many inputs, into files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from pathcli.files import PathLike
from pathcli.journal import Journal
from pathcli.model import Model, Stage, load_stage, reference_to
from pathcli.nuclei.table import Colour
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.batch import run_batch
from pathcli.pipelines.destination import REGIONS, SUMMARY, Destination, Outputs
from pathcli.pipelines.detection import Run, check_threshold, detecting
from pathcli.pipelines.inputs import expand_inputs
from pathcli.pipelines.job import Job, Report
from pathcli.pipelines.roi import check_roi, survey
from pathcli.pipelines.scale import open_view
from pathcli.pipelines.summary import Row, Summary, starts_with
from pathcli.runtime import Progress, no_progress

COLUMNS = ["input", "status", "error", "output", "nuclei", "tissue_mm2", "mpp"]
REGION_COLUMNS = ["input", "region", "classification", "output", "nuclei", "area_mm2"]

Writer = Callable[[Path, Iterable[pd.DataFrame], Mapping[str, Colour], Mapping[str, Any]], None]


def detect_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    format: str | None = None,
    roi: PathLike | None = None,
    mask: bool = True,
    outlines: PathLike | bool = False,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    force: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
    all_gpus: bool = False,
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli detect` does, and return what its `--json` prints: a report per input.

    An input that fails gets `status` "failed" and an `error`, and the rest go on.
    """
    slides = expand_inputs(inputs)
    destination = Destination.choose(out, format, slides)
    check_threshold(threshold)
    job = DetectJob(
        destination=destination,
        roi=check_roi(roi, slides, destination),
        mask=mask,
        outlines=outlines,
        preview=preview,
        model=model,
        mpp=mpp,
        threshold=threshold,
        force=force,
        in_batch=len(slides) > 1,
    )
    summaries = summaries_of_nuclei(destination, regions=bool(roi))
    return run_batch(job, slides, summaries, device, progress, on_report, scheduler, all_gpus)


@dataclass(frozen=True, kw_only=True)
class DetectJob(Job[Stage]):
    outlines: PathLike | bool
    threshold: float | None

    def load(self, device: str) -> Stage:
        return load_stage(self.model, device, self.outlines)

    def models(self, loaded: Stage) -> list[Model | None]:
        return list(loaded)

    def settings(self, slide: Path) -> dict[str, Any]:
        own = {"outlines": bool(self.outlines), "threshold": self.threshold}
        return super().settings(slide) | own

    def portable(self) -> Self:
        outlines = self.outlines if isinstance(self.outlines, bool) else reference_to(self.outlines)
        return replace(super().portable(), outlines=outlines)

    def work(self, slide: Path, loaded: Stage, outputs: Outputs, journal: Journal) -> Report:
        with open_view(slide, self.mpp, loaded.detector, in_batch=self.in_batch) as view:
            scope = survey(view, journal, self.roi, self.mask)
            outlines = bool(self.outlines)
            with detecting(view, scope, loaded, self.threshold, journal, outlines=outlines) as run:
                return save_run(run, outputs)


def save_run(run: Run, outputs: Outputs, write: Writer = write_nuclei) -> Report:
    places = []

    def tables() -> Iterator[pd.DataFrame]:
        for table in run:
            if outputs.preview:
                places.append(table[["x", "y", "class"]].copy())
            yield table

    assert outputs.result
    write(outputs.result, tables(), run.model.palette, run.provenance)
    if outputs.preview:
        from pathcli.pipelines.preview import draw_preview

        draw_preview(outputs.preview, run, pd.concat(places))
    return run.report()


def summaries_of_nuclei(
    destination: Destination, *, regions: bool = False, cells: str = ""
) -> list[Summary]:
    if destination.file:
        return []
    summaries = [Summary(destination.folder / SUMMARY, COLUMNS, _slide_rows, cells)]
    path = destination.folder / REGIONS
    # A slide that is done again without annotations must lose its earlier ones.
    if regions or starts_with(path, REGION_COLUMNS):
        summaries.append(Summary(path, REGION_COLUMNS, _region_rows, cells))
    return summaries


def _slide_rows(report: Report) -> list[Row]:
    last = {name: report.get(name) for name in ("area_source", "mpp_source", "model")}
    return [_row(report, COLUMNS) | last]


def _region_rows(report: Report) -> list[Row]:
    return [_row(report | own, REGION_COLUMNS) for own in report.get("regions", ())]


def _row(report: Report, first: list[str]) -> Row:
    row, counts = {name: report.get(name) for name in first}, report.get("counts", {})
    by_class = {
        "count": counts,
        "per_mm2": report.get("densities_per_mm2", {}),
        "fraction": {
            k: round(n / row["nuclei"], 6) if row["nuclei"] else None for k, n in counts.items()
        },
    }
    return row | {
        f"{kind}_{k}": value for kind, own in by_class.items() for k, value in own.items()
    }
