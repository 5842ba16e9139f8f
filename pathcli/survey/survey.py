"""Opening an input, and deciding its pixel size, its normalisation and the area to analyse."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from pathcli.formats.annotations import Annotation, read_annotations, roi_file, whole_image
from pathcli.inference.model import Model
from pathcli.nuclei.table import Points
from pathcli.runtime.journal import Journal
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import pixel_size
from pathcli.slides.view import View
from pathcli.survey.normalisation import normalise
from pathcli.survey.pixel_size import check_pixel_size, estimate_pixel_size
from pathcli.survey.tissue import Tissue, find_tissue, read_overview

NUDGE_PX = (1e-4, 1.7e-4)  # a nucleus on the border of two annotations belongs to one


@dataclass(frozen=True)
class Input:
    """A slide, and what the user says of it."""

    slide: Path
    mpp: float | None = None
    roi: Path | None = None  # a file, or a folder with one for each slide
    mask: bool = True
    cells: Path | pd.DataFrame | None = None
    in_batch: bool = False  # then `mpp` may not contradict the file

    def annotations(self, size: tuple[int, int]) -> list[Annotation]:
        return read_annotations(roi_file(self.roi, self.slide), size) if self.roi else []


class AnnotatedArea:
    """The area within any of some annotations."""

    def __init__(self, annotations: list[Annotation], view: View) -> None:
        self.shape = shapely.union_all([annotation.shape for annotation in annotations])
        self.area_mm2: float = self.shape.area * math.prod(view.pixel_size[:2]) / 1e6
        shapely.prepare(self.shape)

    def contains(self, points: Points) -> NDArray[np.bool_]:
        return shapely.intersects_xy(self.shape, points + NUDGE_PX)

    def touches(self, corners: NDArray[np.float64]) -> bool:
        return bool(self.shape.intersects(shapely.box(*corners.ravel())))

    def borders(self) -> list[Points]:
        return [*map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(self.shape)))]


@dataclass(frozen=True)
class Survey:
    input: Input
    view: View
    tissue: Tissue
    annotations: list[Annotation]
    area: Tissue | AnnotatedArea
    area_source: str

    def report(self) -> dict[str, Any]:
        return {"tissue_mm2": round(self.area.area_mm2, 6), "area_source": self.area_source}

    def provenance(self) -> dict[str, Any]:
        normalisation = self.view.normalisation
        return {
            "mpp": self.view.pixel_size.mpp,
            "mpp_source": self.view.pixel_size.source,
            "bounds_offset": list(self.view.slide.offset),
            "icc_profile": "ignored",
            "normalisation": normalisation
            and {k: list(v) for k, v in normalisation._asdict().items()},
        }


def survey_pixels(scanned: View, models: Iterable[Model | None]) -> tuple[View, Tissue]:
    """The view, normalised if any model expects that, and the tissue as the first one sees it."""
    configs, overview = [model.config for model in models if model], read_overview(scanned)
    wanted = any(config.normalisation != "none" for config in configs)
    view = normalise(scanned, overview) if wanted else scanned
    return view, find_tissue(configs[0].seen(view), overview)


@contextmanager
def open_survey(input: Input, models: Sequence[Model | None], journal: Journal) -> Iterator[Survey]:
    """`models` are those that will look at the slide, the detector first."""
    assert models[0]
    with open_slide(input.slide) as slide:
        size = pixel_size(slide, input.mpp, in_batch=input.in_batch, estimate=estimate_pixel_size)
        annotations = input.annotations(slide.size)
        # The tissue is found whatever the area, since that refuses what is not H&E.
        view, tissue = survey_pixels(View(slide, size, models[0].config.mpp, journal), models)
        check_pixel_size(view, tissue.thumbnail)
        source = "roi" if annotations else "mask" if input.mask else "image"
        drawn = AnnotatedArea(annotations or whole_image(slide.size), view)
        yield Survey(
            input, view, tissue, annotations, tissue if source == "mask" else drawn, source
        )
