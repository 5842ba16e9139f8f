"""What makes QuPath 0.4 to 0.6 refuse a GeoJSON file, or lose an object of it."""

import json
import re
from pathlib import Path

import shapely

PRIMITIVE = str | int | float


def open_in_qupath(path):
    # Its lenient parser takes a bare NaN or Infinity for text.
    features = json.loads(Path(path).read_text(), parse_constant=str)["features"]
    for feature in features:
        check_feature(feature)
    return features


def check_feature(feature):
    assert isinstance(feature.get("id", ""), PRIMITIVE)
    check_geometry(feature["geometry"])
    if "nucleusGeometry" in feature:
        check_geometry(feature["nucleusGeometry"])
    properties = feature.get("properties", {})
    assert isinstance(properties.get("name", ""), PRIMITIVE)
    kind = next(
        (properties[k] for k in ("objectType", "object_type", "type") if k in properties), 0
    )
    assert isinstance(kind, PRIMITIVE) and kind not in ("root", "PathRootObject")
    colour = properties.get("color")
    if isinstance(colour, PRIMITIVE):
        assert is_int(colour)
    elif isinstance(colour, list) and len(colour) == 3:
        assert all(map(is_int, colour))
    check_class(properties.get("classification"))
    measurements = properties.get("measurements")
    if isinstance(measurements, dict):
        assert all(type(value) in (int, float) for value in measurements.values())
    elif isinstance(measurements, list):
        assert all(isinstance(m["name"], PRIMITIVE) and is_double(m["value"]) for m in measurements)
    children = properties.get("childObjects", properties.get("children"))
    for child in children if isinstance(children, list) else []:
        check_feature(child)


def is_int(value):
    return type(value) in (int, float) or re.fullmatch(r"-?\d{1,9}", str(value))


def is_double(value):
    return type(value) in (int, float) or re.fullmatch(r"-?([\d.]+|Infinity)|NaN", str(value))


def check_class(value):
    if isinstance(value, dict) and value and "colorRGB" not in value:
        assert ("name" in value or "names" in value) and "color" in value
        assert len(value["color"]) in (0, 1, 3, 4) and all(map(is_int, value["color"]))
    else:
        assert value is None or isinstance(value, str | dict)


def check_geometry(geometry):
    def position(xy):
        assert isinstance(xy, list) and len(xy) >= 2 and all(map(is_double, xy))
        return float(xy[0]), float(xy[1])

    def line(positions):
        return [*map(position, positions)]

    def polygon(rings):
        rings = [*map(line, rings)]
        assert all(len(ring) >= 4 and ring[0] == ring[-1] for ring in rings)
        return shapely.Polygon(rings[0], rings[1:])

    build = {
        "Point": lambda own: shapely.Point(position(own)),
        "MultiPoint": lambda own: shapely.MultiPoint(line(own)),
        "LineString": lambda own: shapely.LineString(line(own)),
        "MultiLineString": lambda own: shapely.MultiLineString([*map(line, own)]),
        "Polygon": polygon,
        "MultiPolygon": lambda own: shapely.MultiPolygon([*map(polygon, own)]),
    }
    shape = build[geometry["type"]](geometry["coordinates"])
    # It rounds to a hundredth of a pixel, which fails for an area that is not valid.
    assert (shape.is_valid or "Line" in shape.geom_type) and not shape.is_empty
    assert all(key in "czt" and is_int(n) for key, n in geometry.get("plane", {}).items())
    assert isinstance(geometry.get("isEllipse", False), PRIMITIVE)
