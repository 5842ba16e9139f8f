"""Typing the nuclei that another tool found."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import PathLike, stamp
from pathcli.journal import Journal
from pathcli.model import Model, NucleusModel, Stage, load_nucleus_model
from pathcli.nuclei.cells import Cells, read_cells
from pathcli.nuclei.read import check_inside
from pathcli.nuclei.table import OUTLINE_COLUMNS
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.batch import run_batch
from pathcli.pipelines.destination import Destination, Outputs
from pathcli.pipelines.detect_batch import save_run, summaries_of_nuclei
from pathcli.pipelines.detection import Run, detecting
from pathcli.pipelines.inference import examine_nuclei
from pathcli.pipelines.inputs import expand_inputs
from pathcli.pipelines.job import Job, Report
from pathcli.pipelines.roi import survey
from pathcli.pipelines.scale import open_view
from pathcli.runtime import Progress, no_progress
from pathcli.slides.view import View


def classify(
    slide: PathLike,
    cells: PathLike | pd.DataFrame | None = None,
    *,
    mask: bool = True,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Type the given nuclei of a slide, or detect them first, writing nothing.

    Returns their rows in order: the columns of `detect`, `tumour_probability`, and their own
    fields. The table's `attrs` hold what `pathcli classify --json` prints.
    """
    loaded = load_nucleus_model(model, device)
    with (
        open_view(Path(slide), mpp, loaded) as view,
        _classifying(view, cells, mask, loaded, Journal(progress)) as (run, given),
    ):
        table = pd.concat(run, ignore_index=True)
        table = given.beside(table) if given else table
        table.attrs = run.report()
    return table


def classify_to_files(
    slide: PathLike,
    cells: PathLike | None = None,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    mask: bool = True,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    force: bool = False,
    device: str = "auto",
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli classify` does, and return what its `--json` prints: a report per input."""
    slides = expand_inputs(slide)
    if cells and len(slides) > 1:
        raise UsageError(f"--cells belongs to one slide, but {slide} holds {len(slides)}")
    destination = Destination.choose(out, format, slides)
    if cells:
        destination.spare(Path(cells))
    job = ClassifyJob(
        destination=destination,
        cells=Path(cells) if cells else None,
        mask=mask,
        preview=preview,
        model=model,
        mpp=mpp,
        force=force,
        in_batch=len(slides) > 1,
    )
    summaries = summaries_of_nuclei(destination, cells=str(cells or ""))
    return run_batch(job, slides, summaries, device, progress, on_report)


@dataclass(frozen=True, kw_only=True)
class ClassifyJob(Job[NucleusModel]):
    cells: Path | None

    def load(self, device: str) -> NucleusModel:
        return load_nucleus_model(self.model, device)

    def models(self, loaded: NucleusModel) -> list[Model | None]:
        return [loaded]

    def settings(self, slide: Path) -> dict[str, Any]:
        return super().settings(slide) | {"cells": self.cells and stamp(self.cells)}

    def outputs(self, slide: Path) -> Outputs:
        return self.destination.outputs_for(slide, self.preview, self.cells)

    def work(self, slide: Path, loaded: NucleusModel, outputs: Outputs, journal: Journal) -> Report:
        with (
            open_view(slide, self.mpp, loaded, in_batch=self.in_batch) as view,
            _classifying(view, self.cells, self.mask, loaded, journal) as (run, given),
        ):
            return save_run(run, outputs, given.write if given else write_nuclei)


@contextmanager
def _classifying(
    view: View,
    cells: PathLike | pd.DataFrame | None,
    mask: bool,
    model: NucleusModel,
    journal: Journal,
) -> Iterator[tuple[Run, Cells | None]]:
    if cells is None:
        scope = survey(view, journal, mask=mask)
        with detecting(view, scope, Stage(model), None, journal, tumour=True) as run:
            yield run, None
        return
    size, name = view.pixel_size, "the table" if isinstance(cells, pd.DataFrame) else str(cells)
    given = read_cells(cells, None if size.source == "estimate" else size[:2])
    check_inside(given.points, view.slide.size, size.mpp, name)
    scope = survey(view, journal, mask=mask)
    with closing(examine_nuclei(view, given.points, model, journal, view.slide.path.name)) as parts:
        typed = pd.concat(t.drop(columns=OUTLINE_COLUMNS, errors="ignore") for t in parts)
    typed = typed.sort_index().assign(x=given.points[:, 0], y=given.points[:, 1])
    yield Run(view, scope, model, [typed], cells=name), given
