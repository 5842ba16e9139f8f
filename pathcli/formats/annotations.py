"""The areas that a user drew in QuPath."""

from pathlib import Path
from typing import Any, NamedTuple

import shapely

from pathcli.errors import InputError
from pathcli.formats.document import Document
from pathcli.formats.geojson import class_of, object_type, valid_shapes
from pathcli.formats.source import reading
from pathcli.formats.writers.geojson import is_result
from pathcli.slides.opening import name_of

IGNORE = "Ignore*"
NOT_DRAWN = ("detection", "cell", "tile")
ROI_SUFFIXES = (".geojson", ".geojson.gz", ".json")


class Annotation(NamedTuple):
    name: str
    classification: str
    shape: Any  # a shapely polygon, in slide pixels

    @property
    def is_ignored(self) -> bool:
        return any(own.strip(" *") == "ignore" for own in self.classification.lower().split(":"))


def whole_image(size: tuple[int, int]) -> list[Annotation]:
    return [Annotation("", "", shapely.box(0, 0, *size))]


def roi_file(roi: Path, slide: Path) -> Path:
    """`roi` is the file, or a folder with one for each slide."""
    if not roi.is_dir():
        return roi
    # QuPath names an export after the image, with or without its extension.
    stems = name_of(slide), slide.name, slide.stem.removesuffix(".ome")
    names = [stem + suffix for stem in stems for suffix in ROI_SUFFIXES]
    for path in (roi / name for name in names):
        if path.is_file() and not is_result(path):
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
            missing = properties.get("isMissing") is True  # a TMA's core
            annotation = Annotation(
                name,
                IGNORE if missing else class_of(feature),
                shapely.union_all(parts[shapely.area(parts) > 0]),
            )
            if not (annotation.shape.area or annotation.is_ignored):
                raise ValueError(
                    f"{name} lies outside the {size[0]} × {size[1]} image; "
                    "export the annotations of this slide, in its full-resolution pixels"
                )
            annotations.append(annotation)
        if not annotations:
            raise ValueError("it holds no annotation with an area; draw the region in QuPath")
    return annotations
