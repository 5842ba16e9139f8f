import json
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import collection, draw_tissue
from formats.qupath_rules import open_in_qupath
from PIL import Image

import pathcli
from pathcli.slides import tiles

TYPED = ["x", "y", "class", "score", "p_inflammatory", "p_epithelial", "p_stromal"]
TYPED.append("tumour_probability")


@pytest.fixture
def points():
    """Those of the `slide` fixture, in no order."""
    return draw_tissue(150, 120)[1][["x", "y"]].sample(frac=1, random_state=0).round(1).to_numpy()


def features(path):
    return json.loads(Path(path).read_text())["features"]


def test_rows_keep_their_order_across_tiles_and_agree_with_detect(model, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_PX", 288)
    sample = pathcli.write_sample()
    found = pathcli.classify(sample, model=model).sample(400, random_state=0)
    typed = pathcli.classify(sample, found, model=model)
    assert list(typed)[:9] == [*TYPED, "input_class"] and "input_score" in typed
    assert (typed[["x", "y"]].to_numpy() == found[["x", "y"]].to_numpy()).all()
    assert (typed["class"] == typed["input_class"]).mean() > 0.95
    alone = pathcli.classify(sample, found[:1], model=model)
    assert alone["p_stromal"][0] == pytest.approx(typed["p_stromal"][0], abs=0.05)


def test_a_csv_keeps_its_fields_as_typed(cli, slide, points):
    rows = [f"{n:03};{x};{y};old;1.50;-2;=A1;0.1" for n, (x, y) in enumerate(points)]
    Path("cells.csv").write_text("\n".join(["ID;X;Y;Class;Area;shift;note;score", *rows]))
    assert cli("classify", slide, "--cells", "cells.csv", "--out", "a.csv").status == 0
    table = pd.read_csv("a.csv", dtype=str)
    kept = ["ID", "input_class", "Area", "shift", "note", "input_score"]
    assert list(table) == [*TYPED, *kept, "excluded"]
    assert table[kept].iloc[1].tolist() == ["001", "old", "1.50", "-2", "'=A1", "0.1"]
    assert (table[["x", "y"]].astype(float).to_numpy() == points).all()
    cli("classify", slide, "--cells", "a.csv", "--out", "b.parquet")
    again = pd.read_parquet("b.parquet")
    assert again["input_class"].tolist() == table["class"].tolist()
    assert (again["input_input_class"] == "old").all() and again["Area"][0] == 1.5


@pytest.mark.parametrize("text", ["Tumor", "007", "12 mm", "NaNo3"])
def test_text_in_a_csv_is_not_taken_for_numbers(model, slide, text):
    Path("cells.csv").write_text(f"x,y,note,count\n13,13,{text},3\n40,40,{text},4\n")
    typed = pathcli.classify(slide, "cells.csv", model=model)
    assert typed["note"].tolist() == [text, text] and (typed["count"] + 1).tolist() == [4, 5]


def test_decimal_commas_are_numbers_unless_they_may_part_thousands(model, slide):
    Path("cells.csv").write_text("x;y;area;count\n13;13;20,5;1,250\n40;40;;2,500\n")
    typed = pathcli.classify(slide, "cells.csv", model=model)
    assert typed["area"].fillna(-1).tolist() == [20.5, -1]
    assert typed["count"].tolist() == ["1,250", "2,500"]


def test_columns_that_mean_something_to_qupath(cli, slide):
    Path("cells.csv").write_text("x,y,color,measurements,name\n13,13,#ff0000,two,a\n40,40,,,b")
    cli("classify", slide, "--cells", "cells.csv")
    first, _ = open_in_qupath("slide.geojson")
    kept = {"input_color": "#ff0000", "input_measurements": "two", "name": "a"}
    assert first["properties"].items() > kept.items()


def test_qupath_cells_keep_their_geometry_ids_and_fields(cli, slide, points):
    given = json.loads(collection((shapely.box(0, 0, 150, 120), {"objectType": "annotation"})))
    for point in shapely.points(points):
        properties = {
            "objectType": "cell",
            "name": "x",
            "classification": {"name": "Tumor", "color": [1, 2, 3]},
            "measurements": {"Area": 3.5, "score": 7},
        }
        nucleus = json.loads(shapely.to_geojson(point.buffer(4)))
        cell = json.loads(collection((shapely.Point(point.x + 5, point.y).buffer(10), properties)))
        given["features"] += [
            cell["features"][0] | {"id": str(uuid.uuid4()), "nucleusGeometry": nucleus}
        ]
    Path("slide.geojson").write_text(json.dumps(given | {"made by": "me"}))
    before = Path("slide.geojson").read_bytes()
    run = cli("classify", slide, "--cells", "slide.geojson", "--json", "--preview")
    assert json.loads(run.out)["output"] == "slide.classified.geojson"
    assert Path("slide.geojson").read_bytes() == before
    written = json.loads(Path("slide.classified.geojson").read_text())
    assert written["made by"] == "me" and written["features"][0] == given["features"][0]
    expected = pathcli.classify(slide, pd.DataFrame(points, columns=["x", "y"]))
    cells = zip(given["features"][1:], written["features"][1:], expected["class"], strict=True)
    for old, new, name in cells:
        properties = new.pop("properties")
        assert new.items() < old.items() and properties["classification"]["name"] == name
        assert [properties[key] for key in ("objectType", "name", "input_class")] == [
            "cell",
            "x",
            "Tumor",
        ]
        assert properties["measurements"].items() > {"Area": 3.5, "input_score": 7}.items()

    flat = pathcli.classify(slide, "slide.geojson")
    assert flat["id"].tolist() == [cell["id"] for cell in given["features"][1:]]
    assert np.allclose(flat[["x", "y"]], points) and flat["geometry"][0].startswith("POLYGON")


@pytest.mark.parametrize("outlined", [False, True])
def test_cellvits_one_feature_a_class_becomes_a_feature_a_nucleus(cli, slide, points, outlined):
    def many(part):
        return shapely.MultiPoint(part).buffer(4) if outlined else shapely.MultiPoint(part)

    Path("cells.geojson").write_text(
        collection(
            *(
                (many(part), {"objectType": "annotation", "classification": {"name": name}})
                for name, part in (("A", points[:5]), ("B", points[5:]))
            )
        )
    )
    cli("classify", slide, "--cells", "cells.geojson")
    written = [feature["properties"] for feature in features("slide.geojson")]
    assert [own["input_class"] for own in written] == ["A"] * 5 + ["B"] * (len(points) - 5)
    assert {own["objectType"] for own in written} == {"detection"}


def test_a_qupath_measurement_export_is_in_microns(cli, slide, points):
    table = pd.DataFrame(points / 2, columns=["Centroid X µm", "Centroid Y µm"])
    ids = [str(uuid.uuid4()) for _ in points]
    table.assign(**{"Object ID": ids, "Classification": "T", "type": 3}).to_csv(
        "q.tsv", sep="\t", index=False
    )
    cli("classify", slide, "--cells", "q.tsv")
    written = features("slide.geojson")
    assert np.allclose([feature["geometry"]["coordinates"] for feature in written], points)
    assert [feature["id"] for feature in written] == ids
    assert written[0]["properties"].items() > {"input_class": "T", "input_type": 3}.items()


def test_polygons_in_a_table_stay_polygons(cli, slide, points):
    discs = shapely.buffer(shapely.points(points), 4)
    pd.DataFrame({"geometry": shapely.to_wkt(discs)}).to_csv("cells.csv", index=False)
    cli("classify", slide, "--cells", "cells.csv")
    written = [shapely.geometry.shape(feature["geometry"]) for feature in features("slide.geojson")]
    assert shapely.equals_exact(written, discs, 1e-5).all()


@pytest.mark.parametrize("cells", ["a.csv", "a.geojson"])
@pytest.mark.parametrize("out", ["b.csv", "b.geojson", "b.parquet"])
def test_no_cells_is_an_empty_success(cli, slide, cells, out):
    Path(cells).write_text("x,y,id\n" if cells == "a.csv" else collection())
    run = cli("classify", slide, "--cells", cells, "--out", out, "--json")
    assert (run.status, json.loads(run.out)["nuclei"]) == (0, 0) and Path(out).stat().st_size


def test_points_on_glass_and_on_the_edge_get_a_row(model):
    Image.new("RGB", (60, 50), "white").save("glass.png")
    cells = pd.DataFrame({"x": [0, 60, 30, 30], "y": [-1, 50, 20, 20]})
    assert pathcli.classify("glass.png", cells, model=model, mpp=0.5)["x"].tolist() == [
        0,
        60,
        30,
        30,
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y\n5,5\n900,5", "outside"),
        ("x,y\n5,five", "line 2"),
        ("a,b\n1,2", "x and y"),
        ("Image,x,y\na.svs,1,2\nb.svs,1,2", "2 images"),
    ],
)
def test_wrong_cells_name_the_cause_and_write_nothing(cli, slide, text, cause):
    Path("cells.csv").write_text(text)
    run = cli("classify", slide, "--cells", "cells.csv", "--out", "out.csv")
    assert run.status == 1 and cause in run.err and not Path("out.csv").exists()
    assert cli("classify", slide, "--cells", "cells.csv", "--out", "cells.csv").status == 2


def test_typed_cells_replace_neither_a_detection_nor_other_cells(cli, slide):
    cli("detect", slide)
    detected = Path("slide.geojson").read_bytes()
    for name in "aab":
        Path(f"{name}.csv").write_text("x,y\n13,13")
        report = json.loads(cli("classify", slide, "--cells", f"{name}.csv", "--json").out)
    assert Path("slide.geojson").read_bytes() == detected and "densities_per_mm2" not in report
    outputs = ["slide.geojson", "slide.classified.geojson", "slide.classified.classified.geojson"]
    assert pd.read_csv("summary.csv")["output"].tolist() == outputs


def test_packed_polygons_specks_and_tiles(model, slide):
    packed = [
        [[[x, y], [x + 9, y], [x + 9, y + 9], [x, y + 9], [x, y]]] for x in (0, 10) for y in (0, 10)
    ]
    given = json.loads(
        collection(
            (shapely.box(50, 50, 90, 90), {"objectType": "tile"}),
            (shapely.box(0, 0, 11, 11), {"objectType": "annotation"}),
        )
    )
    given["features"].append(
        {"type": "MultiPolygon", "coordinates": [*packed, [[[40, 7], [42, 7]]]]}
    )
    Path("cells.geojson").write_text(json.dumps(given))
    assert pathcli.classify(slide, "cells.geojson", model=model)["x"].tolist() == [
        4.5,
        4.5,
        14.5,
        14.5,
        41,
    ]


def test_a_parquet_index_lists_and_shapes_survive_in_a_csv(cli, slide):
    disc = shapely.Point(13, 13).buffer(4)
    table = pd.DataFrame({"outline": [disc.wkb], "embedding": [np.arange(2000)]}, ["c7"])
    table.rename_axis("cell").to_parquet("cells.parquet")
    cli("classify", slide, "--cells", "cells.parquet", "--out", "a.csv")
    row = pd.read_csv("a.csv").iloc[0]
    assert row["cell"] == "c7" and json.loads(row["embedding"]) == list(range(2000))
    assert shapely.from_wkt(row["outline"]).equals_exact(disc, 1e-9)
