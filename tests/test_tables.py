import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from pathcli import InputError
from pathcli.nuclei import write
from pathcli.nuclei.read import read_nuclei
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


def read_text(text, name="labels.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_nuclei(Path(name))[["x", "y", "class"]].to_numpy().tolist()


@pytest.mark.parametrize("format", write.FORMATS)
@pytest.mark.parametrize("sizes", [(), (3, 0, 20, 5, 0)])
def test_what_is_written_reads_back(format, sizes, monkeypatch):
    monkeypatch.setattr(write, "CHUNK_ROWS", 10)
    tables = [random_table(0, 0), *(random_table(rows, rows) for rows in sizes)]
    path = Path(f"cells.{format}")
    write.write_nuclei(path, tables, PALETTE, {})
    columns = ["x", "y", "class"]
    assert (
        read_nuclei(path)[columns].to_numpy().tolist()
        == pd.concat(tables)[columns].to_numpy().tolist()
    )
    assert write.is_result(path)


def test_a_class_is_no_formula_in_a_csv():
    write.write_nuclei(Path("cells.csv"), [random_table(20, 0)], PALETTE, {})
    assert ",'=1+1," in Path("cells.csv").read_text() and ",=" not in Path("cells.csv").read_text()


@pytest.mark.parametrize("format", write.FORMATS)
def test_a_failed_write_leaves_the_earlier_file(format):
    def failing():
        yield random_table(5, 0)
        raise OSError("disk full")

    path = Path(f"cells.{format}")
    path.write_text("earlier")
    with pytest.raises(OSError, match="disk full"):
        write.write_nuclei(path, failing(), PALETTE, {})
    assert list(Path().iterdir()) == [path] and path.read_text() == "earlier"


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
        ("x,y,x\n1,2,3\n", "twice"),
        ("x,y,cell type\n1,2,a\n", "cell type"),
        ("x,y,class,tumour\n1,2,a,3\n", "tumour"),
        ("x,y,class\n1,2,é\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_csv_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read_text(text)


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
        feature(square(20, 20, 30), "cell", None, nucleusGeometry=square(20, 20, 2)),
    ]
    expected = [[1, 2, "a"], [3, 4, "a"], [12, 12, "b"], [21, 21, ""]]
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


@pytest.mark.parametrize("format", write.FORMATS)
def test_a_damaged_file_is_read_or_refused_without_a_traceback(format):
    path, rng = Path(f"cells.{format}"), np.random.default_rng(0)
    write.write_nuclei(path, [random_table(3, 0)], PALETTE, {})
    whole, refused = path.read_bytes(), 0
    for _ in range(100):
        damaged = bytearray(whole[: rng.choice([len(whole), rng.integers(1, len(whole))])])
        damaged[rng.integers(len(damaged))] = rng.integers(128)
        path.write_bytes(damaged)
        try:
            assert np.isfinite(read_nuclei(path)[["x", "y"]].to_numpy()).all()
        except InputError:
            refused += 1
    assert refused > 10


def test_hover_nets_types_need_names():
    savemat(
        "a.mat", {"inst_map": np.diag([3, 0, 5]), "inst_uid": [[5], [3]], "inst_type": [[1], [2]]}
    )
    with pytest.raises(InputError, match="--type-names"):
        read_nuclei(Path("a.mat"))
    assert read_nuclei(Path("a.mat"), ["a", "b"])["class"].tolist() == ["b", "a"]
