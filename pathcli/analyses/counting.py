"""A result that is a table of nuclei: its counts, its preview and its rows in a cohort's tables."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from pathcli.analyses.analysis import Analysis, Report, Table
from pathcli.inference.predictor import Predictor
from pathcli.inference.tiling import examine_nuclei
from pathcli.nuclei.table import EXCLUDED, OUTLINE, Points, points_of
from pathcli.runtime.files import short_hash
from pathcli.runtime.journal import Journal
from pathcli.runtime.progress import Progress
from pathcli.survey.survey import Input, Survey


def _fractions(report: Report) -> dict[str, Any]:
    total = report.get("nuclei")
    return {k: round(n / total, 6) if total else None for k, n in report.get("counts", {}).items()}


SUMMARY = Table(
    "summary.csv",
    commands=("detect", "classify"),
    first=("input", "status", "error", "output", "nuclei", "tissue_mm2", "mpp"),
    by_class={
        "count_": lambda report: report.get("counts", {}),
        "per_mm2_": lambda report: report.get("densities_per_mm2", {}),
        "fraction_": _fractions,
    },
    last=("area_source", "mpp_source", "model"),
    added=("command", "threshold", "model_sha256", "classes", "excluded_mm2", "warnings"),
    known_by={"input", "status", "output"},
)
REGIONS = SUMMARY._replace(
    name="regions.csv",
    first=("input", "region", "classification", "output", "nuclei", "area_mm2"),
    last=(),
    added=("command", "threshold", "model_sha256", "classes", "shape_hash"),
    known_by={"input", "region", "output"},
    per_region=True,
)


def table_of(analysis: Analysis, input: Input, progress: Progress) -> pd.DataFrame:
    """All of a slide's nuclei, with its report as `attrs`."""
    with analysis.open(input, Journal(progress)) as result:
        table = pd.concat(result.content.tables(), ignore_index=True)
        table.attrs = result.report()
    return table


class Counter:
    """Passes tables of nuclei on, and counts them in the slide and in each annotation."""

    def __init__(self, survey: Survey, model: Predictor, tables: Iterable[pd.DataFrame]) -> None:
        self._survey, self._model, self._tables = survey, model, tables
        self._regions = [survey.area_of([own]) for own in survey.annotations]
        self._bounds = shapely.STRtree([region.shape for region in self._regions])
        # A row for each annotation, then one for the slide.
        self._counts = np.zeros((len(self._regions) + 1, len(model.config.classes)), int)
        self._seen: list[tuple[NDArray[np.float32], NDArray[np.integer]]] = []  # for the preview

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for table in self._tables:
            kept = table[table[EXCLUDED] == ""] if EXCLUDED in table else table
            points, classes = points_of(kept), kept["class"].array.codes
            self._seen.append((points.astype(np.float32), classes))
            np.add.at(self._counts[-1], classes, 1)
            if len(kept):
                for row in self._bounds.query(shapely.box(*points.min(0) - 1, *points.max(0) + 1)):
                    np.add.at(self._counts[row], classes[self._regions[row].contains(points)], 1)
            yield table

    def report(self, densities: bool = True) -> Report:
        survey = self._survey

        def tally(row: int, area_mm2: float) -> Report:
            counts = dict(zip(self._model.config.classes, self._counts[row].tolist(), strict=True))
            per_mm2 = {
                k: survey.physical(n / area_mm2, 1) if area_mm2 else None for k, n in counts.items()
            }
            found = {"nuclei": sum(counts.values()), "counts": counts}
            return found | ({"densities_per_mm2": per_mm2} if densities else {})

        regions = [
            {"region": own.name, "classification": own.classification}
            | {"area_mm2": survey.physical(area.area_mm2), **tally(row, area.area_mm2)}
            | {"shape_hash": f"s{short_hash(own.shape.wkb_hex)}"}  # no spreadsheet's number
            for row, (own, area) in enumerate(zip(survey.annotations, self._regions, strict=True))
        ]
        report = {"input": str(survey.input.slide), **tally(-1, survey.area.area_mm2)}
        return report | survey.report() | ({"regions": regions} if regions else {})

    def draw_preview(self, path: Path, outliner: Predictor | None = None) -> None:
        from pathcli.plots.nuclei_preview import Scene, draw_preview

        survey, view = self._survey, self._survey.view.without_journal()
        points, classes = map(np.concatenate, zip(*self._seen, strict=True))
        names = self._model.config.classes
        by_class = {name: points[classes == n].astype(float) for n, name in enumerate(names)}
        borders = [line for area in (survey.area, *self._regions) for line in area.borders()]

        def outline(near: Points) -> Any:
            """Traced again, since a slide's outlines are too many to keep for four close-ups."""
            tables = examine_nuclei(view, near, outliner or self._model, "", outlines=True)
            return pd.concat(tables)[OUTLINE].sort_index()

        area_mm2 = survey.physical(survey.area.area_mm2)
        scene = Scene(view.as_scanned(), survey.thumbnail, borders, survey.left_out, area_mm2)
        draw_preview(path, scene, by_class, self._model.palette, outline if outliner else None)
