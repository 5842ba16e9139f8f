"""Calling the subtypes of many inputs, into files."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import shapely

from pathcli.files import PathLike, write_json
from pathcli.journal import Journal
from pathcli.model import IViTModel, Model
from pathcli.nuclei.write import CALLS, write_features, write_table
from pathcli.pipelines.batch import run_batch
from pathcli.pipelines.destination import SUMMARY, Destination, Outputs
from pathcli.pipelines.inputs import expand_inputs
from pathcli.pipelines.job import Job, Report
from pathcli.pipelines.roi import check_roi, read_annotations, roi_file, survey, whole_image
from pathcli.pipelines.scale import open_view
from pathcli.pipelines.subtyping import call_slide, load_subtyper
from pathcli.pipelines.summary import Summary
from pathcli.runtime import Progress, no_progress
from pathcli.slides.opening import name_of
from pathcli.workspace import short_hash, workspace

COLUMNS = ["input", "region", "status", "error", "label", "reason", "nuclei", "nuclei_found"]
LAST_COLUMNS = ["in_slide_call", "mpp", "mpp_source", "model", "note", "tissue_mm2"]
GREY = (128, 128, 128)


def subtype_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    force: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
    all_gpus: bool = False,
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli subtype` does, and return what its `--json` prints: a report per input.

    An input that fails gets `status` "failed" and an `error`, and the rest go on.
    """
    slides = expand_inputs(inputs)
    destination = Destination.choose(out, None, slides, CALLS)
    annotations, to_folder = check_roi(roi, slides, destination), bool(out) and not destination.file
    path = destination.folder / SUMMARY
    summaries = [Summary(path, COLUMNS, lambda report: [_row(report)])] if to_folder else []
    with workspace(destination.base(slides[0])) if destination.file else nullcontext() as parts:
        job = SubtypeJob(
            destination=destination,
            to_folder=to_folder,
            parts=parts,
            roi=annotations,
            mask=mask,
            preview=preview,
            model=model,
            mpp=mpp,
            force=force,
            in_batch=len(slides) > 1,
        )
        if parts:
            job.recall_earlier_calls()
        reports = run_batch(
            job, slides, summaries, device, progress, on_report, scheduler, all_gpus
        )
        if parts:
            job.write_calls(reports)
    return reports


@dataclass(frozen=True, kw_only=True)
class SubtypeJob(Job[IViTModel]):
    """Calls go to a folder, to one file for all inputs, or nowhere."""

    to_folder: bool
    parts: Path | None  # for one file: where each input's record waits for the others

    def load(self, device: str) -> IViTModel:
        return load_subtyper(self.model, device)

    def models(self, loaded: IViTModel) -> list[Model | None]:
        return [loaded, *loaded.stage]

    def place(self, slide: Path) -> Path | None:
        if self.parts:
            return self.parts / short_hash(os.path.realpath(slide))
        return super().place(slide) if self.to_folder else None

    def outputs(self, slide: Path) -> Outputs:
        turn = self.destination.namesakes.get(os.path.realpath(slide), 1)
        name = name_of(slide) + (f"-{turn}" if turn > 1 else "")
        preview = self.destination.folder / f"{name}.subtype.preview.png" if self.preview else None
        if self.to_folder:
            return super().outputs(slide)._replace(preview=preview)
        return Outputs(None, preview, self.place(slide))

    def work(self, slide: Path, loaded: IViTModel, outputs: Outputs, journal: Journal) -> Report:
        with open_view(slide, self.mpp, loaded.stage.detector, in_batch=self.in_batch) as view:
            call = call_slide(view, survey(view, journal, self.roi, self.mask), loaded, journal)
            if outputs.preview:
                from pathcli.pipelines.subtype_preview import draw_call

                draw_call(outputs.preview, view.at(loaded.config.mpp), call)
        report = call.report | {"colors": {k: list(rgb) for k, rgb in loaded.palette.items()}}
        if outputs.result:
            write_features(outputs.result, self._features(report), {CALLS.key: report})
        if self.destination.file:
            report["output"] = str(self.destination.file)
        return report

    def recall_earlier_calls(self) -> None:
        """The one file's record becomes a record for each of its inputs, which may be skipped."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            for report in json.loads(self._record().read_bytes()):
                if (own := self.place(Path(report["input"]))) and not own.exists():
                    own.write_text(json.dumps(report))

    def write_calls(self, reports: list[Report]) -> None:
        """A run that made no call leaves the earlier file."""
        path, called = self.destination.file, [r for r in reports if r["status"] == "ok"]
        assert path and self.parts
        if not called and path.exists():
            return
        draft, members = self.parts / path.name, {CALLS.key: reports}
        if self.destination.format in ("csv", "parquet"):
            rows = [_row(r | own) for r in reports for own in [r, *r.get("regions", ())]]
            write_table(draft, [pd.DataFrame(rows).convert_dtypes()], members)
        else:
            write_features(draft, (own for r in called for own in self._features(r)), members)
        write_json(self.parts / "record", reports)
        draft.replace(path)
        (self.parts / "record").replace(self._record())

    def _record(self) -> Path:
        return Path(f"{self.destination.base(Path())}.run.json")

    def _features(self, report: Report) -> Iterator[bytes]:
        """An annotation for each region, classified by its call."""
        slide, size = Path(report["input"]), tuple(report["size_px"])
        drawn = read_annotations(roi_file(self.roi, slide), size) if self.roi else whole_image(size)
        for annotation, own in zip(drawn, report.get("regions", [{}]), strict=True):
            row = _row(report | own)
            colour = report["colors"].get(row["label"], GREY)
            properties = {
                "objectType": "annotation",
                "name": annotation.name or slide.name,
                "classification": {"name": row["label"], "color": colour},
                "measurements": {k: v for k, v in row.items() if k.startswith(("p_", "nuclei"))},
                "metadata": {k: row[k] for k in ("input", "reason", "model", "note") if row[k]},
            }
            geometry = shapely.geometry.mapping(annotation.shape)
            feature = {"type": "Feature", "geometry": geometry, "properties": properties}
            yield json.dumps(feature).encode()


def _row(report: Report) -> dict[str, Any]:
    chances = {f"p_{name}": value for name, value in report.get("probabilities", {}).items()}
    first, last = ({name: report.get(name) for name in names} for names in (COLUMNS, LAST_COLUMNS))
    return first | chances | last
