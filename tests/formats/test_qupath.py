import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from formats.qupath_rules import check_feature, open_in_qupath

from pathcli.formats.cells import TypedCells, read_cells
from pathcli.formats.writers import write_result
from pathcli.nuclei.table import make_table


def polygon(*rings, **more):
    return {"type": "Polygon", "coordinates": [*rings], **more}


RING = [[0, 0], [4, 0], [4, 4], [0, 4], [0, 0]]
SQUARE = polygon(RING)
BOW_TIE = polygon([[0, 0], [4, 4], [4, 0], [0, 4], [0, 0]])
NUCLEUS = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [90, 90]}}


def retyped(geometry=SQUARE, properties=(), kind="cell", **more):
    """The feature as it is given, and as it is written beside a sound nucleus."""
    given = {"type": "Feature", "geometry": geometry, **more}
    given["properties"] = {"objectType": kind} | dict(properties)
    Path("in.geojson").write_text(json.dumps([given, NUCLEUS]))
    cells = read_cells("in.geojson", None)
    count = len(cells.points)
    typed = make_table(cells.points, np.ones(count), np.ones((count, 1)), ["n"])
    typed["excluded"] = ""
    write_result(Path("out.geojson"), TypedCells({}, [typed], {"n": (1, 2, 3)}, cells))
    written, _ = open_in_qupath("out.geojson")
    assert len(read_cells("out.geojson", None).points) == count
    return given, written


def assert_refused(feature):
    with pytest.raises((AssertionError, AttributeError, KeyError, TypeError)):
        check_feature(json.loads(json.dumps(feature), parse_constant=str))


@pytest.mark.parametrize("place", ["geometry", "nucleusGeometry", "region"])
@pytest.mark.parametrize(
    ("geometry", "area", "centre"),
    [
        (polygon(RING[:-1]), 16, (2, 2)),
        (polygon(RING[:3]), 8, (8 / 3, 4 / 3)),
        (polygon([[0, 0], [4, 2]]), 0, (2, 1)),
        (polygon([[0, 0], [4, 2], [0, 0]]), 0, (2, 1)),
        (polygon([[3, 1]]), 0, (3, 1)),
        (polygon([[0, 0], [4, 0], [4, 4], [9, 9], [4, 4], [0, 4], [0, 0]]), 16, (2, 2)),
        (polygon(RING, [[1, 1], [3, 1], [3, 3], [1, 3]]), 12, (2, 2)),
        (BOW_TIE, 8, (2, 2)),
        ({"type": "MultiPolygon", "coordinates": [[RING], [RING]]}, 16, (2, 2)),
        ({"type": "GeometryCollection", "geometries": [SQUARE]}, 16, (2, 2)),
        (SQUARE | {"type": "polygon"}, 16, (2, 2)),
        (SQUARE | {"plane": {"depth": 1}}, 16, (2, 2)),
        (SQUARE | {"isEllipse": None}, 16, (2, 2)),
    ],
)
def test_a_shape_is_mended_and_the_original_kept(place, geometry, area, centre):
    name = "geometry" if place == "region" else place
    given, written = retyped(kind="tile" if place == "region" else "cell", **{name: geometry})
    assert_refused(given)
    shape = shapely.geometry.shape(written[name])
    assert (shape.area, *shape.centroid.coords[0]) == pytest.approx((area, *centre))
    assert written["properties"][f"input_{name}"] == geometry


def test_a_mended_annotation_stays_one_nucleus_in_its_plane():
    _, written = retyped(BOW_TIE | {"plane": {"z": 2}}, kind="annotation")
    assert (written["geometry"]["type"], written["geometry"]["plane"]) == ("Polygon", {"z": 2})


def test_a_cell_that_lacks_one_of_its_outlines():
    assert "nucleusGeometry" not in retyped(nucleusGeometry=None)[1]
    assert retyped(None, nucleusGeometry=SQUARE)[1]["geometry"] == SQUARE


@pytest.mark.parametrize("kind", ["cell", "tile"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("color", "red"),
        ("color", True),
        ("color", ["r", "g", "b"]),
        ("name", None),
        ("name", {"en": "a"}),
        ("objectType", None),
        ("objectType", "root"),
        ("children", [7]),
        ("childObjects", [{"geometry": BOW_TIE, "properties": {}}]),
    ],
)
def test_a_property_that_qupath_trips_on_is_renamed(kind, name, value):
    given, written = retyped(properties={name: value, f"input_{name}": "mine"}, kind=kind)
    assert_refused(given)
    kept = {f"input_{name}": value, f"input_input_{name}": "mine"}
    assert written["properties"].items() >= kept.items()


@pytest.mark.parametrize("kind", ["cell", "tile"])
def test_ids_and_measurements_that_qupath_trips_on(kind):
    odd = {"a": "NaN", "b": None, "c": "high", "d": [1]}
    _, written = retyped(SQUARE, {"measurements": odd | {"e": np.nan, "Area": 2.5}}, kind, id=[1])
    properties = written["properties"]
    assert properties["input_measurements"] == odd | {"e": "NaN"}
    assert properties["measurements"]["Area"] == 2.5 and properties["input_id"] == [1]


@pytest.mark.parametrize("value", [{"name": "3"}, {"name": "3", "color": "red"}, 3])
def test_a_region_keeps_its_class(value):
    given, written = retyped(properties={"classification": value}, kind="tile")
    assert_refused(given)
    kept = {"objectType": "tile", "classification": "3", "input_classification": value}
    assert written["properties"] == kept


@pytest.mark.parametrize(
    "properties",
    [
        {"name": "a", "color": [1, 2, 3], "isLocked": True, "metadata": {"a": None}},
        {"name": 7, "color": -65536, "isMissing": "no", "children": 2, "plane": "top"},
        {"classification": {"names": ["a", "b"], "color": [1, 2, 3]}, "measurements": {"a": 1}},
        {"classification": {"name": "a", "colorRGB": -1}, "colorRGB": "red"},
        {"classification": "a", "measurements": [{"name": "a", "value": "NaN"}]},
        {"classification": None, "childObjects": [NUCLEUS | {"properties": {"name": "a"}}]},
    ],
)
def test_what_qupath_reads_is_left_alone(properties):
    ellipse = SQUARE | {"plane": {"c": -1, "z": 1, "t": 0}, "isEllipse": True}
    given, written = retyped(ellipse, properties, "tile", id=7)
    assert written == given
