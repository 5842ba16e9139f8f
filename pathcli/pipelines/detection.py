"""Detecting the nuclei of one slide."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from pathcli import __version__
from pathcli.errors import UsageError
from pathcli.files import PathLike
from pathcli.journal import Journal
from pathcli.model import Model, NucleusModel, Stage, load_stage
from pathcli.nuclei.table import OUTLINE_COLUMNS, TUMOUR, Points, points_of
from pathcli.pipelines.inference import Tables, examine_nuclei, find_nuclei
from pathcli.pipelines.roi import Drawn, Scope, survey
from pathcli.pipelines.scale import open_view
from pathcli.runtime import Progress, no_progress
from pathcli.slides.tiles import Area
from pathcli.slides.view import View


def detect(
    slide: PathLike,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    outlines: PathLike | bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Find and type the nuclei of a slide or image, writing nothing.

    Returns a row per nucleus: `x` and `y` in full-resolution pixels, `class`, `score`, and
    `p_CLASS` for each class. `outlines`, which may name a Micro-Net, adds measurements and a
    shapely `outline`. The table's `attrs` hold what `pathcli detect --json` prints.
    """
    check_threshold(threshold)
    stage = load_stage(model, device, outlines)
    journal = Journal(progress)
    with open_view(Path(slide), mpp, stage.detector) as view:
        scope = survey(view, journal, roi, mask)
        with detecting(view, scope, stage, threshold, journal, outlines=bool(outlines)) as run:
            table = pd.concat(run, ignore_index=True)
            table.attrs = run.report()
    return table


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold is a score from 0 to 1, not {threshold:g}")


def run_stage(view: View, area: Area, stage: Stage, threshold: float, journal: Journal) -> Tables:
    """All that the stage can tell of an area's nuclei, tile by tile."""
    detector, outliner = stage
    with closing(find_nuclei(view, area, detector, threshold, journal)) as found:
        if outliner is None:
            yield from found
            return
        # A seed needs its neighbours across a seam, so all are found before any is outlined.
        nuclei = pd.concat(found, ignore_index=True).drop(columns=OUTLINE_COLUMNS, errors="ignore")
    task = f"{view.slide.path.name}, outlines"
    with closing(examine_nuclei(view, points_of(nuclei), outliner, journal, task)) as outlined:
        for table in outlined:
            yield nuclei.iloc[table.index].join(table[OUTLINE_COLUMNS])


def provenance(view: View, model: Model) -> dict[str, Any]:
    return {
        "mpp": view.pixel_size.mpp,
        "mpp_source": view.pixel_size.source,
        "bounds_offset": list(view.slide.offset),
        "icc_profile": "ignored",
        "model": model.name,
        "model_sha256": model.sha256,
        "device": str(model.device),
        "version": __version__,
    }


class Run:
    """Work on one slide. Iterating does it, and gives the nuclei table by table."""

    def __init__(
        self,
        view: View,
        scope: Scope,
        model: Model,
        tables: Iterable[pd.DataFrame],
        **settings: Any,
    ) -> None:
        self.view, self.scope, self.model, self._tables = view, scope, model, tables
        self.provenance = provenance(view, model) | settings
        self.outliner: NucleusModel | None = None  # where the tables have outlines
        self._regions = [Drawn([annotation], view) for annotation in scope.annotations]
        self._bounds = shapely.STRtree([region.shape for region in self._regions])
        # A row for each annotation, then one for the slide.
        self._counts = np.zeros((len(self._regions) + 1, len(model.config.classes)), int)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for table in self._tables:
            if len(table):
                self._count(points_of(table), table["class"].cat.codes.to_numpy())
            yield table

    def _count(self, points: Points, classes: NDArray[np.integer]) -> None:
        np.add.at(self._counts[-1], classes, 1)
        for row in self._bounds.query(shapely.box(*points.min(0) - 1, *points.max(0) + 1)):
            np.add.at(self._counts[row], classes[self._regions[row].contains(points)], 1)

    def report(self) -> dict[str, Any]:
        area = self.scope.area.area_mm2
        report = {"input": str(self.view.slide.path), **self._tally(self._counts[-1], area)}
        if "cells" in self.provenance:  # given nuclei may cover any part of the tissue
            del report["densities_per_mm2"]
        report |= {"tissue_mm2": round(area, 6), "area_source": self.scope.source}
        if self._regions:
            report["regions"] = [
                {"region": name, "classification": kind, "area_mm2": round(region.area_mm2, 6)}
                | self._tally(counts, region.area_mm2)
                for (name, kind, _), region, counts in zip(
                    self.scope.annotations, self._regions, self._counts[:-1], strict=True
                )
            ]
        return report | self.provenance

    def _tally(self, by_class: NDArray[np.integer], area_mm2: float) -> dict[str, Any]:
        counts = dict(zip(self.model.config.classes, by_class.tolist(), strict=True))
        densities = {k: round(n / area_mm2, 1) if area_mm2 else 0.0 for k, n in counts.items()}
        return {"nuclei": sum(counts.values()), "counts": counts, "densities_per_mm2": densities}


@contextmanager
def detecting(
    view: View,
    scope: Scope,
    stage: Stage,
    threshold: float | None,
    journal: Journal,
    *,
    outlines: bool = False,
    tumour: bool = False,
) -> Iterator[Run]:
    """`outlines` and `tumour` ask for those columns."""
    threshold = stage.detector.config.threshold if threshold is None else threshold
    settings: dict[str, Any] = {"threshold": threshold}
    if stage.outliner:
        settings |= {"outliner": stage.outliner.name, "outliner_sha256": stage.outliner.sha256}
    unasked = ([] if outlines else OUTLINE_COLUMNS) + ([] if tumour else [TUMOUR])
    # Closed here, so that the readers stop before the slide closes.
    with closing(run_stage(view, scope.area, stage, threshold, journal)) as tables:
        asked = (table.drop(columns=unasked, errors="ignore") for table in tables)
        run = Run(view, scope, stage.detector, asked, **settings)
        run.outliner = (stage.outliner or stage.detector) if outlines else None
        yield run
