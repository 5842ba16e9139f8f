"""Detecting the nuclei of one slide."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli import __version__
from pathcli.errors import UsageError
from pathcli.files import PathLike
from pathcli.model import Model, load_model
from pathcli.pipelines.inference import find_nuclei
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import pixel_size
from pathcli.slides.slide import open_slide
from pathcli.slides.tissue import find_tissue
from pathcli.slides.view import View


def detect(
    slide: PathLike,
    *,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Find and type the nuclei of a slide or image, writing nothing.

    Returns a row per nucleus: `x` and `y` in full-resolution pixels, `class`, `score`, and
    `p_CLASS` for each class. Its `attrs` hold what `pathcli detect --json` prints.
    """
    with open_detection(Path(slide), load_model(model, device), mpp, threshold, progress) as run:
        table = pd.concat(run, ignore_index=True)
        table.attrs = run.report()
    return table


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold is a score from 0 to 1, not {threshold:g}")


class Detection:
    """A run over one slide. Iterating does the work, and gives the nuclei tile by tile."""

    def __init__(self, view: View, model: Model, threshold: float, progress: Progress) -> None:
        self.view, self.model, self.threshold = view, model, threshold
        self.tissue = find_tissue(view)
        self.tables = self._counted(find_nuclei(view, self.tissue, model, threshold, progress))
        self._counts = Counter(dict.fromkeys(model.config.classes, 0))

    def __iter__(self) -> Iterator[pd.DataFrame]:
        return self.tables

    def _counted(
        self, tables: Generator[pd.DataFrame, None, None]
    ) -> Generator[pd.DataFrame, None, None]:
        with closing(tables):
            for table in tables:
                self._counts.update(table["class"].value_counts().to_dict())
                yield table

    def provenance(self) -> dict[str, Any]:
        view = self.view
        return {
            "mpp": view.pixel_size.mpp,
            "mpp_source": view.pixel_size.source,
            "bounds_offset": list(view.slide.offset),
            "icc_profile": "ignored",
            "model": self.model.name,
            "model_sha256": self.model.sha256,
            "threshold": self.threshold,
            "device": str(self.model.device),
            "version": __version__,
        }

    def report(self) -> dict[str, Any]:
        area = self.tissue.area_mm2
        return {
            "input": str(self.view.slide.path),
            "nuclei": self._counts.total(),
            "counts": dict(self._counts),
            "densities_per_mm2": {
                name: round(count / area, 1) if area else 0.0
                for name, count in self._counts.items()
            },
            "tissue_mm2": round(area, 6),
            **self.provenance(),
        }


@contextmanager
def open_detection(
    path: Path,
    model: Model,
    mpp: float | None,
    threshold: float | None,
    progress: Progress,
    *,
    in_batch: bool = False,
) -> Iterator[Detection]:
    check_threshold(threshold)
    with open_slide(path) as slide:
        view = View(slide, pixel_size(slide, mpp, in_batch=in_batch), model.config.mpp)
        run = Detection(
            view, model, model.config.threshold if threshold is None else threshold, progress
        )
        with closing(run.tables):  # the readers stop before the slide closes
            yield run
