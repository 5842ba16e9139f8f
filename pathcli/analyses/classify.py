"""Typing the nuclei that another tool found."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pathcli.analyses.analysis import Result
from pathcli.analyses.counting import Counter, table_of
from pathcli.analyses.detect import Detect
from pathcli.formats.cells import TypedCells, read_cells
from pathcli.formats.read import check_inside
from pathcli.inference.model import Model
from pathcli.inference.tiling import examine_nuclei
from pathcli.nuclei.table import EXCLUDED, OUTLINE_COLUMNS
from pathcli.runtime.files import PathLike, stamp
from pathcli.runtime.progress import Progress, no_progress
from pathcli.survey.survey import Input, Survey


def classify(
    slide: PathLike,
    cells: PathLike | pd.DataFrame | None = None,
    *,
    mask: bool = True,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    device: str = "auto",
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Type the given nuclei of a slide, or detect them first, writing nothing.

    Returns their rows in order: the columns of `detect`, `tumour_probability`, and their own
    fields. The table's `attrs` hold what `pathcli classify --json` prints.
    """
    given = cells if cells is None or isinstance(cells, pd.DataFrame) else Path(cells)
    input = Input(Path(slide), mpp, mask=mask, cells=given, unchecked=unchecked)
    return table_of(Classify(model, device), input, progress)


class Classify(Detect):
    """Without given cells, it is `detect` with the tumour probability."""

    command, tag = "classify", "classified"
    left_out: ClassVar[list[str]] = []

    def models(self) -> Sequence[Model]:
        return [self.stage.detector]

    def settings(self, input: Input) -> dict[str, Any]:
        return {"cells": input.cells and stamp(input.cells)}

    @contextmanager
    def analyse(self, survey: Survey) -> Iterator[Result]:
        given, view, model = survey.input.cells, survey.view, self.stage.detector
        if given is None:
            with super().analyse(survey) as result:
                yield result
            return
        size, name = view.pixel_size, str(given) if isinstance(given, Path) else "the table"
        view.slide.check_upright(name)
        cells = read_cells(given, size[:2] if size.is_known else None)
        check_inside(cells.points, view.slide.size, size.mpp, name)
        with closing(examine_nuclei(view, cells.points, model, view.slide.path.name)) as parts:
            typed = pd.concat(part.drop(columns=OUTLINE_COLUMNS, errors="ignore") for part in parts)
        typed = typed.sort_index().assign(x=cells.points[:, 0], y=cells.points[:, 1])
        typed[EXCLUDED] = survey.reasons(cells.points)
        nuclei, provenance = Counter(survey, model, [typed]), self.provenance(survey)
        provenance["cells"] = name
        members = {"pathcli": provenance} | cells.members() | {"pathcli": provenance}
        yield Result(
            TypedCells(members, nuclei, model.palette, cells),
            lambda: nuclei.report(densities=False) | provenance,  # they may cover any part of it
            nuclei.draw_preview,
            survey.areas,
        )
