"""Detecting the nuclei of one slide."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli import __version__
from pathcli.errors import UsageError
from pathcli.files import PathLike
from pathcli.model import Model, NucleusModel, Stage, load_stage
from pathcli.nuclei.table import OUTLINE_COLUMNS, TUMOUR, points_of
from pathcli.pipelines.inference import Tables, examine_nuclei, find_nuclei
from pathcli.pipelines.scale import open_view
from pathcli.runtime import Progress, no_progress
from pathcli.slides.tiles import Area
from pathcli.slides.tissue import Tissue, find_tissue
from pathcli.slides.view import View


def detect(
    slide: PathLike,
    *,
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
    with (
        open_view(Path(slide), mpp, stage.detector) as view,
        detecting(view, stage, threshold, progress, outlines=bool(outlines)) as run,
    ):
        table = pd.concat(run, ignore_index=True)
        table.attrs = run.report()
    return table


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold is a score from 0 to 1, not {threshold:g}")


def run_stage(view: View, area: Area, stage: Stage, threshold: float, progress: Progress) -> Tables:
    """All that the stage can tell of an area's nuclei, tile by tile."""
    detector, outliner = stage
    with closing(find_nuclei(view, area, detector, threshold, progress)) as found:
        if outliner is None:
            yield from found
            return
        # A seed needs its neighbours across a seam, so all are found before any is outlined.
        nuclei = pd.concat(found, ignore_index=True).drop(columns=OUTLINE_COLUMNS, errors="ignore")
    task = f"{view.slide.path.name}, outlines"
    with closing(examine_nuclei(view, points_of(nuclei), outliner, progress, task)) as outlined:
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
        tissue: Tissue,
        model: Model,
        tables: Iterable[pd.DataFrame],
        **settings: Any,
    ) -> None:
        self.view, self.tissue, self.model, self._tables = view, tissue, model, tables
        self.provenance = provenance(view, model) | settings
        self.outliner: NucleusModel | None = None  # where the tables have outlines
        self._counts = Counter(dict.fromkeys(model.config.classes, 0))

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for table in self._tables:
            self._counts.update(table["class"].value_counts().to_dict())
            yield table

    def report(self) -> dict[str, Any]:
        area, counts = self.tissue.area_mm2, dict(self._counts)
        report = {
            "input": str(self.view.slide.path),
            "nuclei": sum(counts.values()),
            "counts": counts,
        }
        if "cells" not in self.provenance:  # given nuclei may cover any part of the tissue
            densities = {name: round(n / area, 1) if area else 0.0 for name, n in counts.items()}
            report["densities_per_mm2"] = densities
        return report | {"tissue_mm2": round(area, 6)} | self.provenance


@contextmanager
def detecting(
    view: View,
    stage: Stage,
    threshold: float | None,
    progress: Progress,
    *,
    outlines: bool = False,
    tumour: bool = False,
) -> Iterator[Run]:
    """`outlines` and `tumour` ask for those columns."""
    tissue = find_tissue(view)
    threshold = stage.detector.config.threshold if threshold is None else threshold
    settings: dict[str, Any] = {"threshold": threshold}
    if stage.outliner:
        settings |= {"outliner": stage.outliner.name, "outliner_sha256": stage.outliner.sha256}
    unasked = ([] if outlines else OUTLINE_COLUMNS) + ([] if tumour else [TUMOUR])
    # Closed here, so that the readers stop before the slide closes.
    with closing(run_stage(view, tissue, stage, threshold, progress)) as tables:
        asked = (table.drop(columns=unasked, errors="ignore") for table in tables)
        run = Run(view, tissue, stage.detector, asked, **settings)
        run.outliner = (stage.outliner or stage.detector) if outlines else None
        yield run
