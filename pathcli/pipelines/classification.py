"""Typing the nuclei that another tool found."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import PathLike
from pathcli.model import Model, NucleusModel, Stage, load_nucleus_model
from pathcli.nuclei.cells import Cells, read_cells
from pathcli.nuclei.read import check_inside
from pathcli.nuclei.table import OUTLINE_COLUMNS
from pathcli.nuclei.write import write_nuclei
from pathcli.pipelines.batch import Report, run_batch, save_run, summary_of_nuclei
from pathcli.pipelines.destination import Destination, expand_inputs
from pathcli.pipelines.detection import Run, detecting
from pathcli.pipelines.inference import examine_nuclei
from pathcli.pipelines.scale import open_view
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp
from pathcli.slides.tissue import find_tissue
from pathcli.slides.view import View


def classify(
    slide: PathLike,
    cells: PathLike | pd.DataFrame | None = None,
    *,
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
        _classifying(view, cells, loaded, progress) as (run, given),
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
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli classify` does, and return what its `--json` prints: a report per input."""
    slides = expand_inputs([Path(slide)])
    if cells and len(slides) > 1:
        raise UsageError(f"--cells belongs to one slide, but {slide} holds {len(slides)}")
    destination = Destination.choose(None if out is None else Path(out), format, slides)
    if cells:
        destination.spare(Path(cells))
    summary = summary_of_nuclei(destination)
    check_mpp(mpp)
    loaded = load_nucleus_model(model, device)

    def process(path: Path) -> Report:
        started, outputs = (
            time.monotonic(),
            destination.outputs_for(path, Path(cells) if cells else None),
        )
        with (
            open_view(path, mpp, loaded, in_batch=len(slides) > 1) as view,
            _classifying(view, cells, loaded, progress) as (run, given),
        ):
            write = given.write if given else write_nuclei
            return save_run(run, destination, outputs, started, preview, write)

    return run_batch(slides, process, summary, on_report)


@contextmanager
def _classifying(
    view: View, cells: PathLike | pd.DataFrame | None, model: NucleusModel, progress: Progress
) -> Iterator[tuple[Run, Cells | None]]:
    if cells is None:
        with detecting(view, Stage(model), None, progress, tumour=True) as run:
            yield run, None
        return
    size, name = view.pixel_size, "the table" if isinstance(cells, pd.DataFrame) else str(cells)
    given = read_cells(cells, None if size.source == "estimate" else size[:2])
    check_inside(given.points, view.slide.size, size.mpp, name)
    tissue = find_tissue(view)
    with closing(
        examine_nuclei(view, given.points, model, progress, view.slide.path.name)
    ) as parts:
        typed = pd.concat(t.drop(columns=OUTLINE_COLUMNS, errors="ignore") for t in parts)
    typed = typed.sort_index().assign(x=given.points[:, 0], y=given.points[:, 1])
    yield Run(view, tissue, model, [typed], cells=name), given
