"""Opening an input, and deciding its pixel size, its normalisation and the area to analyse."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from shapely.geometry import mapping

from pathcli.errors import InputError
from pathcli.formats.annotations import IGNORE, Annotation, read_annotations, roi_file
from pathcli.formats.content import Listing
from pathcli.inference.model import Model
from pathcli.nuclei.table import Points
from pathcli.runtime.journal import Journal
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import pixel_size
from pathcli.slides.view import View
from pathcli.survey.area import Area
from pathcli.survey.normalisation import normalise
from pathcli.survey.pixel_size import estimate_pixel_size
from pathcli.survey.quality import Quality, assess
from pathcli.survey.tissue import read_overview

IGNORE_CLASS = {"name": IGNORE, "color": [180, 180, 180]}
REASONS = {"blur": "out of focus", "ink": "under ink"}
LEAST_USABLE = 0.1  # of the tissue; what is left of less is no sample of it


@dataclass(frozen=True)
class Input:
    """A slide, and what the user says of it."""

    slide: Path
    mpp: float | None = None
    roi: Path | None = None  # a file, or a folder with one for each slide
    mask: bool = True
    cells: Path | pd.DataFrame | None = None
    in_batch: bool = False  # then `mpp` may not contradict the file
    unchecked: bool = False

    def annotations(self, size: tuple[int, int]) -> list[Annotation]:
        return read_annotations(roi_file(self.roi, self.slide), size) if self.roi else []


@dataclass(frozen=True)
class Survey:
    input: Input
    view: View
    thumbnail: NDArray[np.uint8]  # as it was scanned
    quality: Quality
    annotations: list[Annotation]  # to analyse; none for the tissue or the whole image
    ignored: Any  # like all shapes here, a shapely geometry in slide pixels

    @cached_property
    def left_out(self) -> dict[str, Any]:
        """The shapes that count for nothing, by reason. They do not overlap."""
        faults = self.quality.faults
        if self.input.unchecked:
            faults = dict.fromkeys(faults, shapely.Polygon())
        return {k: shape - self.ignored for k, shape in faults.items()} | {"ignored": self.ignored}

    @cached_property
    def area(self) -> Area:
        """It is empty if the slide is refused."""
        if self.refusal and not self.input.unchecked:
            return Area(shapely.Polygon(), self.view)
        return self.area_of(self.annotations)

    def area_of(self, annotations: list[Annotation]) -> Area:
        return self._measured(_scope(annotations, self.view) - self._all_left_out)

    def reasons(self, points: Points) -> NDArray[np.str_]:
        """Why each point is left out; blank if it is not."""
        inside = [Area(shape, self.view).contains(points) for shape in self.left_out.values()]
        return np.select(inside, list(self.left_out), "")

    def physical(self, figure: float, digits: int = 6) -> float | None:
        """No figure in mm² or µm rests on an estimated pixel size."""
        return round(figure, digits) if self.view.pixel_size.is_known else None

    @property
    def refusal(self) -> str | None:
        """Why the checks would give no result at all."""
        doubts = self.quality.doubts
        # Blur and ink also mislead the other checks, so they are named before those.
        if "not_he" not in doubts and sum(self._shares.values()) > 1 - LEAST_USABLE:
            causes = (REASONS[reason] for reason, share in self._shares.items() if share > 0.1)
            return f"almost all of its tissue is {' or '.join(causes)}"
        return next(iter(doubts.values()), None)

    def report(self) -> dict[str, Any]:
        scope = _scope(self.annotations, self.view)
        excluded = {k: self._measured(scope & shape).area_mm2 for k, shape in self.left_out.items()}
        return {
            "tissue_mm2": self.physical(self.area.area_mm2),
            "area_source": "roi" if self.annotations else "mask" if self.input.mask else "image",
            "excluded_mm2": {reason: self.physical(mm2) for reason, mm2 in excluded.items()},
            "warnings": [{"kind": k, "message": text} for k, text in self._warnings().items()],
        }

    def areas(self) -> Listing:
        """What is left out, as QuPath's annotations."""
        properties = {"objectType": "annotation", "classification": IGNORE_CLASS}
        features = (
            {
                "type": "Feature",
                "geometry": mapping(part),
                "properties": properties | {"name": name},
            }
            for name, shape in self.left_out.items()
            for part in shapely.get_parts(shape)
            if part.area
        )
        return Listing({}, [], features)

    def provenance(self) -> dict[str, Any]:
        normalisation = self.view.normalisation
        return {
            "mpp": self.view.pixel_size.mpp,
            "mpp_source": self.view.pixel_size.source,
            "bounds_offset": list(self.view.slide.offset),
            "icc_profile": "ignored",
            "normalisation": normalisation
            and {k: list(v) for k, v in normalisation._asdict().items()},
            "unchecked": self.input.unchecked,
        }

    @cached_property
    def _all_left_out(self) -> Any:
        return shapely.union_all([*self.left_out.values()])

    @cached_property
    def _shares(self) -> dict[str, float]:
        """Of the tissue that the user asked for, what has each fault."""
        scope, tissue = _scope(self.annotations, self.view) - self.ignored, self.quality.tissue
        faults = {k: scope & shape for k, shape in self.quality.faults.items() if shape.area}
        total = Area(scope, self.view, tissue).area_mm2 if faults else 0
        return {
            k: Area(own, self.view, tissue).area_mm2 / total for k, own in faults.items() if total
        }

    def _measured(self, shape: Any) -> Area:
        masked = self.input.mask and not self.annotations
        return Area(shape, self.view, self.quality.tissue if masked else None)

    def _warnings(self) -> dict[str, str]:
        size, fate = (
            self.view.pixel_size,
            "but is analysed" if self.input.unchecked else "and is left out",
        )
        warnings = {
            reason: f"{max(share, 0.001):.1%} of the tissue is {REASONS[reason]}, {fate}"
            for reason, share in self._shares.items()
            if share
        }
        warnings |= self.quality.doubts
        if not size.is_known:
            warnings["estimated_mpp"] = (
                f"no pixel size is recorded, so it was estimated as {size.mpp:g} µm/px; "
                "give --mpp for figures in mm² and µm"
            )
        if not self.area.area_mm2:
            warnings["no_tissue"] = "found no H&E tissue to analyse"
        return warnings


def survey(input: Input, scanned: View, models: Sequence[Model | None]) -> Survey:
    """`models` are those that will look at the slide, the detector first."""
    configs, thumbnail = [model.config for model in models if model], read_overview(scanned)
    drawn = input.annotations(scanned.slide.size)
    annotations = [own for own in drawn if not own.is_ignored]
    ignored = shapely.union_all(
        [shapely.Polygon(), *(own.shape for own in drawn if own.is_ignored)]
    )
    view = normalise(scanned, thumbnail)
    is_old = any(config.normalisation == "none" for config in configs[:1])
    quality = assess(view, thumbnail, _scope(annotations, view), is_old)
    if all(config.normalisation == "none" for config in configs):
        view = scanned
    return Survey(input, view, thumbnail, quality, annotations, ignored)


@contextmanager
def open_survey(input: Input, models: Sequence[Model | None], journal: Journal) -> Iterator[Survey]:
    assert models[0]
    with open_slide(input.slide) as slide:
        size = pixel_size(
            slide,
            input.mpp,
            in_batch=input.in_batch and not input.unchecked,
            estimate=estimate_pixel_size,
        )
        surveyed = survey(input, View(slide, size, models[0].config.mpp, journal), models)
        refuse(input.slide, None if input.unchecked else surveyed.refusal)
        yield surveyed


def refuse(slide: Path, reason: str | None) -> None:
    if reason:
        raise InputError(f"{slide}: {reason} (--unchecked takes it as it is)")


def _scope(annotations: list[Annotation], view: View) -> Any:
    shapes = [own.shape for own in annotations] or [shapely.box(0, 0, *view.slide.size)]
    return shapely.union_all(shapes)
