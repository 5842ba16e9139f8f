"""The nuclei among GeoJSON features, as QuPath and other tools export them."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from pathcli.formats.document import Feature
from pathcli.formats.source import MALFORMED, check_rows, in_chunks
from pathcli.nuclei.table import OUTLINE, Points, points_of

LARGEST_NUCLEUS_PX2 = 40_000  # 56 µm across at 40x, and more at any coarser pixel size
# For a drawn annotation: among other drawn nuclei, and among points or detections.
LARGEST_DRAWN_UM2, LARGEST_ADDED_UM2 = 2500, 400

Shapes = NDArray[np.object_]


def class_of(feature: Feature) -> str:
    properties = feature["properties"]
    named = properties.get("classification") or properties.get("class", "")
    if isinstance(named, dict):
        named = named.get("name") or ": ".join(named.get("names", ()))
    return "" if named is None else str(named)


def object_type(feature: Feature) -> str:
    """QuPath's: annotation, detection, cell, tile or tmacore. Once it was the feature's id."""
    properties = feature["properties"]
    named = properties.get("objectType") or properties.get("object_type")
    if not named and (older := re.fullmatch(r"Path(\w+)Object", str(feature.get("id")))):
        named = older[1]
    return str(named or "annotation").lower().replace("_", "")


@np.errstate(invalid="ignore", over="ignore")
def shapes_of(geometries: Sequence[Any]) -> Shapes:
    """None for each that is not valid. Points and plain polygons are built all at once."""
    shapes = np.full(len(geometries), None, object)
    with suppress(*MALFORMED):
        parts = [(own.get("type"), own.get("coordinates")) for own in geometries]
        if points := {row: xy for row, (kind, xy) in enumerate(parts) if kind == "Point"}:
            shapes[list(points)] = shapely.points(np.array([*points.values()], float))
        if rings := {
            row: own[0]
            for row, (kind, own) in enumerate(parts)
            if kind == "Polygon" and len(own) == 1 and len(own[0]) >= 4
        }:
            corners = np.array([*chain.from_iterable(rings.values())], float)
            owners = np.arange(len(rings)).repeat([len(ring) for ring in rings.values()])
            shapes[list(rings)] = shapely.polygons(shapely.linearrings(corners, indices=owners))
    for row in np.flatnonzero(shapely.is_missing(shapes)).tolist():
        shapes[row] = _shape_of(geometries[row])
    return shapes


def _shape_of(geometry: Any) -> Any:
    with suppress(*MALFORMED):
        return shapely.geometry.shape(geometry)
    with suppress(*MALFORMED):  # other tools trace a speck as one or two points
        if geometry["type"] == "Polygon" and len(ring := geometry["coordinates"][0]) < 4:
            return shapely.MultiPoint(ring).centroid
    return None


def valid_shapes(geometries: Sequence[Any], numbers: Sequence[int]) -> Shapes:
    """`numbers` are those of their features."""
    shapes = shapes_of(geometries)
    corners, owners = shapely.get_coordinates(shapes, return_index=True)
    bad = shapely.get_num_coordinates(shapes) == 0
    bad[owners[~(np.abs(corners) < 1e9).all(axis=1)]] = True
    if bad.any():
        raise ValueError(f"feature {numbers[bad.argmax()]} has no valid geometry")
    return shapes


def apart(
    features: Iterable[Feature], whole: Collection[int] = ()
) -> Iterator[tuple[int, Feature]]:
    """A feature for each nucleus, after the number of the one that it comes from.

    CellViT and QuPath's counting tool put all nuclei of a class into one feature. Those with the
    numbers `whole` are regions of several parts.
    """
    for number, feature in enumerate(features, start=1):
        geometry = _nucleus_geometry(feature)
        kind = geometry.get("type")
        if kind == "MultiPoint" or (
            kind == "MultiPolygon" and object_type(feature) == "annotation" and number not in whole
        ):
            parts = [{"type": kind[5:], "coordinates": own} for own in geometry["coordinates"]]
            large = (shapely.area(shapes_of(own)) > LARGEST_NUCLEUS_PX2 for own in in_chunks(parts))
            if len(parts) != 1 and (kind == "MultiPoint" or not any(map(any, large))):
                properties = feature["properties"] | {"objectType": "detection"}
                properties |= {"input_id": feature["id"]} if "id" in feature else {}
                for part in parts:
                    yield number, {"type": "Feature", "geometry": part, "properties": properties}
                continue
        yield number, feature


def find_nuclei(
    features: Iterable[Feature], outlines: bool, mpp: float | None, whole: Collection[int] = ()
) -> pd.DataFrame:
    """The nuclei, indexed by their place among the features once those are `apart`.

    `features` may be read twice, and `attrs["whole"]` is what `apart` was given.

    QuPath exports regions along with the nuclei in them. If every nucleus lies in a region, the
    regions' area in px² is `attrs["region_px2"]`.
    """
    chunks, count = [_describe([], outlines)], 0
    for chunk in in_chunks(apart(features, whole)):
        chunks.append(_describe(chunk, outlines))
        check_rows(count := count + len(chunk))
    table = pd.DataFrame({n: np.concatenate([own.pop(n) for own in chunks]) for n in [*chunks[0]]})
    table = table[table["usable"]]
    points, shapes = points_of(table), table[OUTLINE].to_numpy()
    is_region = table["region"].to_numpy() | _hold_nuclei(table, points) | _too_large(table, mpp)
    if not whole and (islands := set(table["number"][is_region & table["part"]])):
        return find_nuclei(features, outlines, mpp, islands)
    is_region |= table["number"].isin(whole).to_numpy()
    if count and is_region.all():
        raise ValueError("it holds regions or lines but no nuclei; export the points or cells too")

    outlined = outlines and table["area"][~is_region].any()
    nuclei = table.loc[~is_region, ["x", "y", "class", *[OUTLINE] * bool(outlined)]]
    nuclei.attrs["whole"] = set(whole)
    if is_region.any():
        regions = shapely.union_all(shapely.make_valid(shapes[is_region]))
        shapely.prepare(regions)
        if shapely.intersects_xy(regions, points[~is_region]).all():
            nuclei.attrs["region_px2"] = regions.area
    return nuclei


def _nucleus_geometry(feature: Feature) -> Any:
    return feature.get("nucleusGeometry") or feature["geometry"] or {}


def _describe(chunk: Sequence[tuple[int, Feature]], outlines: bool) -> dict[str, NDArray[Any]]:
    numbers, features = [number for number, _ in chunk], [feature for _, feature in chunk]
    shapes = valid_shapes([*map(_nucleus_geometry, features)], numbers)
    kinds, areas = np.array([*map(object_type, features)], str), shapely.area(shapes)
    region = (areas > LARGEST_NUCLEUS_PX2) | np.isin(kinds, ["tile", "tmacore"])
    part = pd.Series(numbers).duplicated(keep=False).to_numpy() & (areas > 0)
    drawn = ((kinds == "annotation") & (areas > 0)) | part
    classes = np.array([sys.intern(class_of(feature)) for feature in features], object)
    region |= drawn & np.isin(classes, ["Region*", "Ignore*"])
    x, y = shapely.get_coordinates(shapely.centroid(shapes)).T
    return {
        "x": x,
        "y": y,
        "class": classes,
        "usable": shapely.get_dimensions(shapes) != 1,  # a line is a ruler or an arrow
        "found": np.isin(kinds, ["detection", "cell"]),
        "area": areas,
        "number": np.array(numbers, int),
        "part": part,
        "drawn": drawn,
        "region": region,
        OUTLINE: np.where(outlines | region | drawn, shapes, np.array(None)),
    }


def _too_large(table: pd.DataFrame, mpp: float | None) -> NDArray[np.bool_]:
    drawn = table["drawn"].to_numpy()
    most_um2 = LARGEST_ADDED_UM2 if 2 * drawn.sum() < len(drawn) else LARGEST_DRAWN_UM2
    return drawn & (table["area"].to_numpy() * (mpp or 0.25) ** 2 > most_um2)


def _hold_nuclei(table: pd.DataFrame, points: Points) -> NDArray[np.bool_]:
    """The annotations that hold a detection, or three objects besides themselves."""
    holding = np.zeros(len(table), bool)
    if len(drawn := np.flatnonzero(table["drawn"] & ~table["region"])):
        tree = shapely.STRtree(shapely.points(points))
        holders, held = tree.query(table[OUTLINE].to_numpy()[drawn], "covers")
        holding[drawn] = np.bincount(holders, minlength=len(drawn)) > 3
        found, part = (table[name].to_numpy() for name in ("found", "part"))
        holding[drawn[holders[found[held] & ~(part[held] & part[drawn[holders]])]]] = True
    return holding
