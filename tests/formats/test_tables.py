import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from pathcli import InputError
from pathcli.formats import content, delimited, document, source
from pathcli.formats.read import read_nuclei
from pathcli.formats.writers import FORMATS, write_result
from pathcli.nuclei.table import make_table

PALETTE = {"=1+1": (1, 2, 3), 'a,"b" 5% é': (4, 5, 6), "NA": (7, 8, 9)}
CLEAN = [[1.5, 2.25, "a"], [30.0, 4.0, ""]]


def random_table(rows, seed):
    rng = np.random.default_rng(seed)
    return make_table(
        rng.uniform(0, 2e5, (rows, 2)),
        rng.random(rows),
        rng.dirichlet([1] * 3, rows),
        list(PALETTE),
    )


def write_nuclei(path, tables):
    write_result(path, content.Detections({}, tables, PALETTE))


def read_text(text, name="labels.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_nuclei(Path(name))[["x", "y", "class"]].to_numpy().tolist()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sizes", [(), (3, 0, 20, 5, 0)])
def test_what_is_written_reads_back(format, sizes, monkeypatch):
    monkeypatch.setattr(content, "CHUNK_ROWS", 10)
    tables = [random_table(0, 0), *(random_table(rows, rows) for rows in sizes)]
    path = Path(f"cells.{format}")
    write_nuclei(path, tables)
    columns = ["x", "y", "class"]
    assert (
        read_nuclei(path)[columns].to_numpy().tolist()
        == pd.concat(tables)[columns].to_numpy().tolist()
    )


def test_a_class_is_no_formula_in_a_csv():
    write_nuclei(Path("cells.csv"), [random_table(20, 0)])
    assert ",'=1+1," in Path("cells.csv").read_text() and ",=" not in Path("cells.csv").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "x,y,class\n1.5,2.25,a\n30,4,\n",
        "\ufeffX,Y,Class\r\n1.5,2.25,a\r\n30,4\r\n",
        "x;y;class\n1,5;2,25;a\n30;4;\n",
        "Case 7\n\nclass\ty\tx\na\t2.25\t1.5\n\t\t\n\t4\t30\n",
        'x, y, class,,\n"1.5", 2.25 , a ,,\n\n30,4,,,\n',
    ],
)
def test_a_csv_as_people_save_it(text):
    assert read_text(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("1,2,a\n", "no header"),
        ("x,y,class\n1,2,a\n3,oops,a\n", "line 3: y is 'oops'"),
        ("x,y,class\n1,inf,a\n", "not a number"),
        ("x,y,class\n1,5,2,25,a\n", "line 2 has more cells"),
        ('x,y,class\n"1,234",2,a\n', "decimals or thousands"),
        ("x;y\n1.250;2\n700;3\n", "decimals or thousands"),
        ('x,y,class\n1,2,"a\n3,4,"b\n', "line 3.*quotes"),
        ("id,x,y\n1,2,3\n2,4,5\nTotal,6,8\n", "line 4 is a total"),
        ("x,y,x\n1,2,3\n", "twice"),
        ("x,y,cell type\n1,2,a\n", "cell type"),
        ("x,y,class,tumour\n1,2,a,3\n", "tumour"),
        ("x,y,class\n1,2,é\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_csv_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text)


def test_a_no_break_space_makes_no_other_class():
    assert read_text("x,y,class\n1,2,grade\xa01") == [[1, 2, "grade 1"]]


def test_qupath_geojson():
    def square(left, top, side):
        ring = [
            [left, top],
            [left + side, top],
            [left + side, top + side],
            [left, top + side],
            [left, top],
        ]
        return {"type": "Polygon", "coordinates": [ring]}

    def feature(geometry, kind, name, **more):
        properties = {"objectType": kind, "classification": name and {"name": name}}
        return {"type": "Feature", "geometry": geometry, "properties": properties, **more}

    features = [
        feature(square(0, 0, 100), "annotation", "Region"),
        feature(square(500, 0, 400), "annotation", "Empty region"),
        feature({"type": "MultiPoint", "coordinates": [[1, 2], [3, 4]]}, "annotation", "a"),
        feature(square(10, 10, 4), "annotation", "b"),
        feature({"type": "GeometryCollection", "geometries": [square(0, 0, 2)]}, "detection", "c"),
        feature({"type": "LineString", "coordinates": [[1, 2], [3, 4]]}, "annotation", "ruler"),
        feature(square(20, 20, 30), "cell", None, nucleusGeometry=square(20, 20, 2)),
    ]
    expected = [[1, 2, "a"], [3, 4, "a"], [12, 12, "b"], [1, 1, "c"], [21, 21, ""]]
    assert read_text(json.dumps(features), "a.geojson") == expected
    collection = json.dumps({"type": "FeatureCollection", "features": features})
    assert read_text(gzip.compress(collection.encode()), "a.GEOJSON.GZ") == expected


def test_brca_rows_are_y_x_in_pixel_indices():
    assert read_text("10 20 2\n", "a_gt_class_coords.txt") == [[20.5, 10.5, "epithelial"]]


@pytest.mark.parametrize(
    ("types", "classes"),
    [
        (lambda ids: {}, ["", ""]),
        (lambda ids: {"type_map": ids % 5}, ["spindle", "inflammatory"]),
        (lambda ids: {"type_map": ids, "inst_type": [[4], [7]]}, ["epithelial", "stromal"]),
        (lambda ids: {"id": [[7], [4]], "class": [[1], [6]]}, ["connective", "neutrophil"]),
    ],
)
def test_mat_files(types, classes):
    ids = np.zeros((8, 8), int)
    ids[0:2, 2:6], ids[5, 1] = 4, 7
    savemat("a.mat", {"inst_map": ids, **types(ids)})
    table = read_nuclei(Path("a.mat"))
    assert table[["x", "y"]].to_numpy().tolist() == [[4, 1], [1.5, 5.5]]
    assert table["class"].tolist() == classes


def test_hover_nets_types_need_names():
    savemat(
        "a.mat", {"inst_map": np.diag([3, 0, 5]), "inst_uid": [[5], [3]], "inst_type": [[1], [2]]}
    )
    with pytest.raises(InputError, match="--type-names"):
        read_nuclei(Path("a.mat"))
    assert read_nuclei(Path("a.mat"), ["a", "b"])["class"].tolist() == ["b", "a"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_geojson_reads_alike_wherever_the_buffer_ends(monkeypatch, indent, encoding):
    point = {"type": "Point", "coordinates": [1234.5678, 1e-3]}
    features = [
        {"geometry": point, "properties": {"name": 'é"]}' * n, "n": 7**n}} for n in range(40)
    ]
    features[3]["properties"]["n"] = -np.inf
    members = {"first": 1.25e10, "crs": {"features": []}, "last": 123456.789}
    whole = {"first": members["first"], "features": features} | members
    Path("a.json").write_text(json.dumps(whole, indent=indent, ensure_ascii=False), encoding)
    for size in (1, 7, 65, 100, 333):
        monkeypatch.setattr(document, "READ_CHARS", size)
        read = document.Document(Path("a.json"))
        assert list(read) == features and read.members == members


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"features": [\n{"geometry": null},\n{"geo', "line 3"),
        ('{"features": []}\n{"features": []}', "more follows"),
        ('[{"type": "Point", "coordinates": [1, null]}]', "feature 1 has no valid geometry"),
        ('{"nuc": {"1": {"centroid": [1, 2]}}}', "not GeoJSON"),
        ("[]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_geojson_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text, "a.geojson")


@pytest.mark.parametrize("micro", ["µ", "μ", "u", "Âµ"])
def test_a_qupath_export_that_has_been_through_a_spreadsheet(micro):
    rows = f"sep=;\nClassification;Centroid X {micro}m;Centroid Y {micro}m\nTumor;1,5;3\n;;\n"
    Path("a.csv").write_text(rows, "utf-8-sig")
    table = read_nuclei(Path("a.csv"), um_per_px=(0.25, 0.5))
    assert table[["x", "y", "class"]].to_numpy().tolist() == [[6, 6, "Tumor"]]


def test_qupaths_points_file():
    text = "x\ty\tclass\tname\tcolor\n1.5\t2.25\ta\t\t-65536\n30\t4\t\tmine\t-65536\n"
    assert read_text(text, "points.tsv") == CLEAN


def test_a_long_csv_keeps_its_line_numbers(monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 10)
    assert len(read_text("x,y\n" + "1,2\n\n" * 50)) == 50
    with pytest.raises(InputError, match="line 102: y is 'z'"):
        read_text("x,y\n" + "1,2\n\n" * 50 + "1,z")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("limit", ["MAX_LABEL_BYTES", "MAX_NUCLEI"])
def test_a_file_past_a_limit_is_refused(monkeypatch, format, limit):
    write_nuclei(path := Path(f"a.{format}"), [random_table(60, 0)])
    monkeypatch.setattr(source, limit, 50)
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 10)
    with pytest.raises(InputError, match="past the limit"):
        read_nuclei(path)


def test_cellvits_own_output(real_data):
    path = real_data / "geojson" / "cellvit-multipoints.geojson"
    listed = [xy for own in json.loads(path.read_text()) for xy in own["geometry"]["coordinates"]]
    assert read_nuclei(path)[["x", "y"]].to_numpy().tolist() == listed
