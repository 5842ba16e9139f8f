"""The annotations that a user drew on a slide."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from pathcli.errors import InputError
from pathcli.nuclei.geojson import class_of, load_geojson, object_type, shape_of
from pathcli.nuclei.read import reading
from pathcli.nuclei.table import Points

NOT_DRAWN = ("detection", "cell", "tile")
ROI_SUFFIXES = (".geojson", ".geojson.gz", ".json")


class Annotation(NamedTuple):
    name: str
    classification: str
    shape: Any  # a shapely polygon, in slide pixels


class Drawn:
    """The area within any of some annotations."""

    def __init__(self, annotations: list[Annotation]) -> None:
        self.shape = shapely.union_all([annotation.shape for annotation in annotations])
        shapely.prepare(self.shape)

    def contains(self, points: Points) -> NDArray[np.bool_]:
        return shapely.intersects_xy(self.shape, points)

    def touches(self, corners: NDArray[np.float64]) -> bool:
        return bool(self.shape.intersects(shapely.box(*corners.ravel())))


def roi_file(roi: Path, slide: Path) -> Path:
    """`roi` is the file, or a folder with one for each slide."""
    if not roi.is_dir():
        return roi
    # QuPath names an export after the image, with or without its extension.
    names = [stem + suffix for stem in (slide.stem, slide.name) for suffix in ROI_SUFFIXES]
    if found := next(filter(Path.is_file, (roi / name for name in names)), None):
        return found
    raise InputError(f"{roi} has no {names[0]}; export the annotations of {slide} under that name")


def read_annotations(path: Path, size: tuple[int, int]) -> list[Annotation]:
    """Those that have an area, cut to the slide. Detections, points and lines are passed over."""
    annotations: list[Annotation] = []
    with reading(path):
        for number, feature in enumerate(load_geojson(path)["features"], start=1):
            properties = feature["properties"]
            if object_type(feature) in NOT_DRAWN:
                continue
            shape = shapely.make_valid(shape_of(feature["geometry"], number))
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
