"""Reading GeoJSON, as QuPath and other tools export it."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from pathcli.nuclei.table import OUTLINE

LARGEST_NUCLEUS_PX2 = 40_000  # 56 µm across at 40x
NUCLEUS_SHAPES = ("Point", "MultiPoint", "Polygon", "MultiPolygon")  # a line is a ruler or an arrow

Feature = dict[str, Any]


def is_geojson(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".geojson", ".json"))


def load_geojson(path: Path) -> dict[str, Any]:
    """A FeatureCollection, also from a list, one feature or a bare geometry."""
    data = path.read_bytes()
    document = json.loads(gzip.decompress(data) if path.suffix.lower() == ".gz" else data)
    if isinstance(document, dict) and not {"features", "type", "geometry"} & set(document):
        raise ValueError("it is JSON, but not GeoJSON; export the nuclei as GeoJSON or CSV")
    if isinstance(document, list) or "features" not in document:
        document = {"features": document if isinstance(document, list) else [document]}
    features = [
        entry if "geometry" in entry else {"type": "Feature", "geometry": entry}
        for entry in document["features"]
    ]
    for feature in features:
        feature["properties"] = dict(feature.get("properties") or {})
    return document | {"features": features}


def class_of(feature: Feature) -> str:
    properties = feature["properties"]
    named = properties.get("classification") or properties.get("class", "")
    if isinstance(named, dict):
        named = named.get("name") or ": ".join(named.get("names", ()))
    return "" if named is None else str(named)


def object_type(feature: Feature) -> str:
    """QuPath's: annotation, detection, cell, tile or tmacore. Once it was the feature's id."""
    properties = feature["properties"]
    older = re.fullmatch(r"Path(\w+)Object", str(feature.get("id")))
    named = properties.get("objectType") or properties.get("object_type") or (older and older[1])
    return str(named or "annotation").lower().replace("_", "")


def shape_of(geometry: Any, number: int) -> Any:
    try:
        return shapely.geometry.shape(geometry)
    except ValueError as error:
        if geometry["type"] == "Polygon":  # other tools trace a speck as one or two points
            return shapely.MultiPoint(geometry["coordinates"][0]).centroid
        raise ValueError(f"feature {number} has no valid geometry") from error
    except (shapely.errors.ShapelyError, AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"feature {number} has no valid geometry") from error


def find_nuclei(given: list[Feature]) -> tuple[list[Feature], pd.DataFrame]:
    """The features, one for each nucleus, and the nuclei among them, indexed by feature.

    QuPath exports regions along with the nuclei in them. If every nucleus lies in a region, the
    regions' area in px² is `attrs["region_px2"]`.
    """
    parsed = [pair for number, one in enumerate(given, start=1) for pair in _apart(one, number)]
    features = [feature for feature, _ in parsed]
    rows = [row for row, (_, shape) in enumerate(parsed) if shape.geom_type in NUCLEUS_SHAPES]
    shapes = np.array([parsed[row][1] for row in rows], object)
    if shapely.is_empty(shapes).any():
        raise ValueError("a feature has no coordinates")
    areas, points = shapely.area(shapes), shapely.get_coordinates(shapely.centroid(shapes))

    is_region = areas > LARGEST_NUCLEUS_PX2
    kinds = np.array([object_type(features[row]) for row in rows], object)
    drawn = np.flatnonzero((kinds == "annotation") & (areas > 0))
    is_region |= np.isin(kinds, ["tile", "tmacore"])
    if len(drawn):
        holders, held = shapely.STRtree(shapely.points(points)).query(shapes[drawn], "covers")
        is_region[drawn] |= np.bincount(holders, minlength=len(drawn)) > 3
        found = np.flatnonzero(np.isin(kinds, ["detection", "cell"]))
        is_region[drawn[holders[np.isin(held, found)]]] = True
    if features and is_region.all():
        raise ValueError("it holds regions or lines but no nuclei; export the points or cells too")

    table = pd.DataFrame(points, rows, ["x", "y"])
    table["class"] = np.array([class_of(features[row]) for row in rows], object)
    if areas[~is_region].any():
        table[OUTLINE] = shapes
    table = table[~is_region]
    regions = shapely.union_all(shapely.make_valid(shapes[is_region]))
    if is_region.any() and shapely.intersects_xy(regions, points[~is_region]).all():
        table.attrs["region_px2"] = regions.area
    return features, table


def _apart(feature: Feature, number: int) -> Iterator[tuple[Feature, Any]]:
    """CellViT and QuPath's counting tool put all nuclei of a class into one feature."""
    geometry = feature.get("nucleusGeometry") or feature["geometry"] or {}
    kind = geometry.get("type")
    if kind == "MultiPoint" or (kind == "MultiPolygon" and object_type(feature) == "annotation"):
        parts = [{"type": kind[5:], "coordinates": own} for own in geometry["coordinates"]]
        shapes = [shape_of(part, number) for part in parts]
        if len(parts) != 1 and all(shapely.area(shapes) <= LARGEST_NUCLEUS_PX2):
            properties = feature["properties"] | {"objectType": "detection"}
            properties |= {"input_id": feature["id"]} if "id" in feature else {}
            for part, shape in zip(parts, shapes, strict=True):
                yield {"type": "Feature", "geometry": part, "properties": properties}, shape
            return
    yield feature, shape_of(geometry, number)
