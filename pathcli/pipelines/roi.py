"""The part of a slide to analyse: its tissue, what a user drew on it, or all of it."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from pathcli.errors import InputError, UsageError
from pathcli.files import PathLike
from pathcli.journal import Journal
from pathcli.nuclei.document import Document
from pathcli.nuclei.geojson import class_of, object_type, valid_shapes
from pathcli.nuclei.source import reading
from pathcli.nuclei.table import Points
from pathcli.nuclei.write import CALLS, NUCLEI, is_result
from pathcli.pipelines.destination import Destination
from pathcli.slides.opening import name_of
from pathcli.slides.tissue import Tissue, find_tissue
from pathcli.slides.view import View

NOT_DRAWN = ("detection", "cell", "tile")
ROI_SUFFIXES = (".geojson", ".geojson.gz", ".json")
NUDGE_PX = (1e-4, 1.7e-4)  # a nucleus on the border of two annotations belongs to one


class Annotation(NamedTuple):
    name: str
    classification: str
    shape: Any  # a shapely polygon, in slide pixels


class Drawn:
    """The area within any of some annotations."""

    def __init__(self, annotations: list[Annotation], view: View) -> None:
        self.shape = shapely.union_all([annotation.shape for annotation in annotations])
        self.area_mm2 = self.shape.area * math.prod(view.pixel_size[:2]) / 1e6
        shapely.prepare(self.shape)

    def contains(self, points: Points) -> NDArray[np.bool_]:
        return shapely.intersects_xy(self.shape, points + NUDGE_PX)

    def touches(self, corners: NDArray[np.float64]) -> bool:
        return bool(self.shape.intersects(shapely.box(*corners.ravel())))


class Scope(NamedTuple):
    source: str  # "mask", "roi" or "image"
    area: Tissue | Drawn
    tissue: Tissue
    annotations: list[Annotation]


def survey(view: View, journal: Journal, roi: PathLike | None = None, mask: bool = True) -> Scope:
    """The tissue is always looked at, since a picture that is not H&E must be refused."""
    slide = view.slide
    annotations = read_annotations(roi_file(Path(roi), slide.path), slide.size) if roi else []
    tissue = find_tissue(view, journal)
    if annotations:
        return Scope("roi", Drawn(annotations, view), tissue, annotations)
    if mask:
        return Scope("mask", tissue, tissue, [])
    return Scope("image", Drawn(whole_image(slide.size), view), tissue, [])


def whole_image(size: tuple[int, int]) -> list[Annotation]:
    return [Annotation("", "", shapely.box(0, 0, *size))]


def check_roi(roi: PathLike | None, slides: list[Path], destination: Destination) -> Path | None:
    if not roi:
        return None
    path = Path(roi)
    if len(slides) > 1 and not path.is_dir():
        raise UsageError("--roi is one slide's file; for many inputs give a folder of STEM.geojson")
    if destination.file:
        destination.spare(path / destination.file.name if path.is_dir() else path)
    return path


def roi_file(roi: Path, slide: Path) -> Path:
    """`roi` is the file, or a folder with one for each slide."""
    if not roi.is_dir():
        return roi
    # QuPath names an export after the image, with or without its extension.
    stems = name_of(slide), slide.name, slide.stem.removesuffix(".ome")
    names = [stem + suffix for stem in stems for suffix in ROI_SUFFIXES]
    for path in (roi / name for name in names):
        if path.is_file() and not is_result(path, NUCLEI) and not is_result(path, CALLS):
            return path
    raise InputError(f"{roi} has no {names[0]}; export the annotations of {slide} under that name")


def read_annotations(path: Path, size: tuple[int, int]) -> list[Annotation]:
    """Those that have an area, cut to the slide. Detections, points and lines are passed over."""
    annotations: list[Annotation] = []
    with reading(path):
        for number, feature in enumerate(Document(path), start=1):
            properties = feature["properties"]
            if object_type(feature) in NOT_DRAWN:
                continue
            shape = shapely.make_valid(valid_shapes([feature["geometry"]], [number])[0])
            if not shape.area:
                continue
            name = str(properties.get("name") or f"annotation {len(annotations) + 1}")
            parts = shapely.get_parts(shape.intersection(shapely.box(0, 0, *size)))
            if not shapely.area(parts).any():
                raise ValueError(
                    f"{name} lies outside the {size[0]} × {size[1]} image; "
                    "export the annotations of this slide, in its full-resolution pixels"
                )
            inside = shapely.union_all(parts[shapely.area(parts) > 0])
            annotations.append(Annotation(name, class_of(feature), inside))
        if not annotations:
            raise ValueError("it holds no annotation with an area; draw the region in QuPath")
    return annotations
