"""Reading nuclei from GeoJSON, as QuPath and other tools export it."""

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

LARGEST_NUCLEUS_PX2 = 40_000  # 56 µm across at 40x
NUCLEUS_SHAPES = ("Point", "MultiPoint", "Polygon", "MultiPolygon")  # a line is a ruler or an arrow


def read_geojson(path: Path) -> pd.DataFrame:
    """Points, and the centroids of outlines.

    QuPath exports regions along with the nuclei in them. If every nucleus lies in a region, the
    regions' area in px² is `attrs["region_px2"]`.
    """
    data = path.read_bytes()
    document = json.loads(gzip.decompress(data) if path.suffix.lower() == ".gz" else data)
    features = document if isinstance(document, list) else document.get("features", [document])
    parsed = pd.DataFrame(
        (_parse(feature, number) for number, feature in enumerate(features, start=1)),
        columns=["shape", "class", "is_annotation"],
    )
    parsed = parsed.loc[[shape.geom_type in NUCLEUS_SHAPES for shape in parsed["shape"]]]
    shapes = parsed["shape"].to_numpy()
    areas = shapely.area(shapes)
    is_many = shapely.get_type_id(shapes) == shapely.GeometryType.MULTIPOINT
    centres = np.where(is_many, shapes, shapely.centroid(shapes))
    points, owner = shapely.get_coordinates(centres, return_index=True)

    is_region = areas > LARGEST_NUCLEUS_PX2
    drawn = np.flatnonzero(parsed["is_annotation"].to_numpy(bool) & (areas > 0))
    if len(drawn):
        holders = shapely.STRtree(shapely.points(points)).query(shapes[drawn], "covers")[0]
        is_region[drawn] |= np.bincount(holders, minlength=len(drawn)) > 3
    kept = ~is_region[owner]
    if features and not kept.any():
        raise ValueError("it holds regions or lines but no nuclei; export the points or cells too")

    table = pd.DataFrame(points[kept], columns=["x", "y"])
    table["class"] = parsed["class"].to_numpy()[owner[kept]]
    regions = shapely.union_all(shapely.make_valid(shapes[is_region]))
    if is_region.any() and shapely.intersects_xy(regions, points[kept]).all():
        table.attrs["region_px2"] = regions.area
    return table


def _parse(feature: dict[str, Any], number: int) -> tuple[Any, str, bool]:
    properties = feature.get("properties") or {}
    named = properties.get("classification") or properties.get("class") or ""
    if isinstance(named, dict):
        named = named.get("name") or ": ".join(named.get("names", ()))
    try:
        shape = shapely.geometry.shape(
            feature.get("nucleusGeometry") or feature.get("geometry", feature)
        )
    except (shapely.errors.ShapelyError, AttributeError, IndexError) as error:
        raise ValueError(f"feature {number} has no valid geometry") from error
    return shape, str(named), properties.get("objectType", "annotation") == "annotation"
