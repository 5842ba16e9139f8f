"""Another tool's features, mended for QuPath, which refuses a whole file for one odd value.

The rules are those of its `QuPathTypeAdapters` and `ROITypeAdapters`, 0.4 to 0.6. What is replaced
stays among the properties, with `input_` before its name.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import shapely

from pathcli.formats.document import Feature
from pathcli.formats.fields import without
from pathcli.formats.geojson import LARGEST_NUCLEUS_PX2, class_of, object_type, shapes_of
from pathcli.formats.source import MALFORMED

NUMBER, TEXT = {int, float}, (str, int, float)
ROOT = ("root", "PathRootObject")  # such an object has no shape
# How many lists deep each kind of geometry holds its positions.
DEPTHS = {"Point": 0, "MultiPoint": 1, "LineString": 1, "MultiLineString": 2, "Polygon": 2}
DEPTHS["MultiPolygon"] = 3


def mend(features: list[Feature]) -> list[Feature]:
    """In place. One that QuPath reads is left as it is."""
    for feature in features:
        if not isinstance(feature.get("id", ""), TEXT):
            _keep(feature, "id", feature.pop("id"))
        for name, value in feature["properties"].items():
            if name in RULES and not _holds(RULES[name], value):
                _mend_property(feature, name, value)
    for name in ("nucleusGeometry", "geometry"):
        holders = [feature for feature in features if name in feature]
        shapes = shapes_of([feature[name] for feature in holders])
        sound = shapely.is_valid(shapes) | (shapely.get_dimensions(shapes) == 1)
        for feature, shape, valid in zip(holders, shapes, sound, strict=True):
            if not (valid and _holds(_is_geometry, feature[name])):
                _mend_geometry(feature, name, shape)
    return features


def _keep(feature: Feature, name: str, value: Any) -> None:
    name = f"input_{name}"
    feature["properties"] = without(feature["properties"], [name]) | {name: value}


def _mend_property(feature: Feature, name: str, value: Any) -> None:
    properties = {key: own for key, own in feature["properties"].items() if key != name}
    if name == "measurements" and isinstance(value, dict):
        properties[name] = {key: own for key, own in value.items() if _are_numbers([own])}
        value = {key: own for key, own in value.items() if key not in properties[name]}
    elif name == "classification" and value and (label := " ".join(class_of(feature).split())):
        properties[name] = label
    feature["properties"] = properties
    _keep(feature, name, value)


def _mend_geometry(feature: Feature, name: str, shape: Any) -> None:
    given = feature[name]
    corners = shapely.get_coordinates(shape)
    if len(corners) and np.isfinite(corners).all():
        mended = _valid(shape)
        if mended.geom_type == "MultiPolygon" != shape.geom_type and _may_be_split(feature, shape):
            mended = mended.convex_hull
        feature[name] = shapely.geometry.mapping(shapely.force_2d(mended))
        feature[name] |= {"plane": given["plane"]} if _holds(_has_plane, given) else {}
    elif name == "geometry":  # a cell that was found by its nucleus
        feature[name] = feature["nucleusGeometry"]
    else:
        del feature[name]
    _keep(feature, name, given)


def _may_be_split(feature: Feature, shape: Any) -> bool:
    """An annotation of small pieces would be read back as several nuclei."""
    return object_type(feature) == "annotation" and shape.area <= LARGEST_NUCLEUS_PX2


def _valid(shape: Any) -> Any:
    """The same area, line or points. A polygon without an area becomes the point at its centre."""
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shapely.get_parts(shape))))
    kept = parts[shapely.get_dimensions(parts) == shapely.get_dimensions(shape)]
    return shapely.union_all(kept) if len(kept) else shape.centroid


def _holds(rule: Callable[[Any], bool], value: Any) -> bool:
    with suppress(*MALFORMED):
        return rule(value)
    return False


def _are_numbers(values: Any) -> bool:
    """To QuPath's parser NaN is text, with or without quotes."""
    return {*map(type, values)} <= NUMBER and abs(sum(values)) < math.inf


def _is_geometry(given: Any) -> bool:
    lines = [[[given["coordinates"]]]]
    for _ in range(DEPTHS[given["type"]] + 1):
        lines = [*chain(*lines)]
    return (
        all(line and _are_numbers([*chain(*line)]) for line in lines)
        and ("Polygon" not in given["type"] or all(r[3:] and r[0] == r[-1] for r in lines))
        and ("plane" not in given or _has_plane(given))
        and isinstance(given.get("isEllipse", False), TEXT)
    )


def _has_plane(given: Any) -> bool:
    return all(axis in ("c", "z", "t") and type(n) is int for axis, n in given["plane"].items())


def _is_colour(value: Any) -> bool:
    """By channel, or packed into one number."""
    return value is None or _are_numbers(value if isinstance(value, list) else [value])


def _is_class(value: Any) -> bool:
    match value:
        case None | str():
            names = [value or "none"]
        case {"color": [int(), int(), int()] | [int(), int(), int(), int()]} | {"colorRGB": int()}:
            names = [value["name"]] if "name" in value else value["names"]
        case _:
            return value == {}
    return isinstance(names, list) and all(name.isprintable() for name in names)


def _are_measurements(given: Any) -> bool:
    if isinstance(given, list):
        known = [own["value"] for own in given if str(own["value"]).lower() != "nan"]
        return _are_numbers(known) and all(isinstance(own["name"], TEXT) for own in given)
    return not isinstance(given, dict) or _are_numbers(given.values())


def _are_children(given: Any) -> bool:
    children = given if isinstance(given, list) else []
    return all("geometry" in own for own in children) and mend([*map(dict, children)]) == children


RULES: dict[str, Callable[[Any], bool]] = {
    "name": lambda value: isinstance(value, TEXT),
    "color": _is_colour,
    "classification": _is_class,
    "measurements": _are_measurements,
    **dict.fromkeys(("childObjects", "children"), _are_children),
    **dict.fromkeys(
        ("objectType", "object_type", "type"), lambda v: isinstance(v, TEXT) and v not in ROOT
    ),
}
