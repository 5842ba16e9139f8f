"""Thousands of seeded changes to small files. Each is refused with a message, or read.

A reader must also get the unchanged file right, and those whose change is of no account.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import torch
from drawing import collection, draw_tissue, surveyed
from formats.qupath_rules import open_in_qupath
from PIL import Image
from scipy.io import savemat
from slide_files import LOSSLESS, aperio

import pathcli
from pathcli.formats.annotations import read_annotations
from pathcli.formats.cells import TypedCells, read_cells
from pathcli.formats.content import Detections
from pathcli.formats.read import read_nuclei
from pathcli.formats.writers import FORMATS, write_result
from pathcli.inference.pgt import PGTModel, PGTModelConfig
from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.int8 import measure_ranges
from pathcli.nets.pgt.model import PGT
from pathcli.nuclei.table import make_table
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import pixel_size
from pathcli.slides.sample import write_pyramid
from pathcli.slides.view import View

PIXELS = draw_tissue(80, 70)[0]
CENTRES = [[9, 9], [30, 40], [60, 20]]
STRANGE = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", [], [[]], [1], {}, {"a": 1}]


def mutations(path, count, head=None):
    """Rewrites the file each time. Half of the changes fall in its `head`."""
    whole, rng = path.read_bytes(), np.random.default_rng(list(path.name.encode()))
    for _ in range(count):
        data = bytearray(whole)
        at = int(rng.integers(min(rng.choice([head or len(data), len(data)]), len(data))))
        span = slice(at, at + int(rng.integers(1, 40)))
        match rng.integers(7):
            case 0:
                del data[at:]
            case 1:
                del data[span]
            case 2:
                data[span] = bytes(len(data[span]))
            case 3:
                data[at] = rng.integers(256)
            case 4:  # padding, which is the only harmless change where all has a checksum
                data += b"\n" if whole.isascii() else bytes(8)
            case _:
                data[at] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        yield at


def json_mutations(path, count):
    """Still JSON, with one value replaced or left out."""
    text, rng = path.read_text(), np.random.default_rng(0)

    def places(node):
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(min(len(node), 3)):
                yield node, key
                yield from places(node[key])

    for _ in range(count):
        found = list(places(document := json.loads(text)))
        node, key = found[rng.integers(len(found))]
        node[key] = STRANGE[rng.integers(len(STRANGE))]
        if rng.random() < 0.15:
            del node[key]
        path.write_text(json.dumps(document))
        yield


def shares(changes, read):
    """Of the changes that are `refused`, or give the `same` result as before or an `other`."""
    before, counts = read(None), Counter()
    for change in changes:
        try:
            counts["same" if np.array_equal(read(change), before) else "other"] += 1
        except pathcli.PathcliError as error:
            assert "\n" not in str(error)
            counts["refused"] += 1
    return Counter({outcome: count / counts.total() for outcome, count in counts.items()})


SLIDES = LOSSLESS | {"a.svs": aperio, "a.jpg": lambda path, x: Image.fromarray(x).save(path)}
CHECKSUMMED = ["rgb.png", "12-bit.png", "pyramid.tiff", "planar.ome.tif"]
OTHERS = [
    "bounds.scn",
    "a.svs",
    "a.jpg",
    "lzw.TIF",
    "16-bit.tif",
    "rgba.tif",
    "cmyk.tif",
    "bgr.ome.tif",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHECKSUMMED + OTHERS)
def test_slides(name):
    path = Path(name)
    SLIDES[name](path, PIXELS)
    pixels_start, count = 0, 60 if name.endswith("scn") else 150
    if name in CHECKSUMMED and not name.endswith(".png"):
        with tifffile.TiffFile(path) as file:
            pixels_start = file.pages[0].dataoffsets[0]

    def read(at):
        with open_slide(path) as slide:
            view = View(slide, pixel_size(slide, 0.5), 0.5)
            surveyed(view)
            pixels = view.whole() if slide.size == (80, 70) else None
        # A header has no checksum: one that is changed may describe another picture.
        if name in CHECKSUMMED and at is not None and at >= pixels_start:
            assert np.array_equal(pixels, PIXELS)
        return pixels

    assert np.abs(read(None) - PIXELS.astype(int)).mean() <= (5 if name.startswith("a.") else 0)
    found = shares(mutations(path, count, head=400), read)
    assert found["refused"] > 0.2 and found["same"] > 0.08


def write_labels(path):
    """Returns the nuclei that the file holds."""
    shapes = shapely.buffer(shapely.points(CENTRES), 4, quad_segs=2)
    if path.name == "qupath.geojson":
        cell = {"objectType": "cell", "classification": {"name": "a"}, "measurements": {"Area": 1}}
        features = [(shapely.box(0, 0, 70, 70), {"name": "all"}), *((s, cell) for s in shapes)]
        path.write_text(collection(*features, (shapely.MultiPoint([[1, 2], [3, 4]]), {})))
        return [[9, 9, "a"], [30, 40, "a"], [60, 20, "a"], [1, 2, ""], [3, 4, ""]]
    if path.suffix == ".mat":
        savemat(path, {"inst_map": np.diag([1, 0, 2]), "type_map": np.diag([2, 0, 3])})
        return [[0.5, 0.5, "inflammatory"], [2.5, 2.5, "epithelial"]]
    if path.suffix == ".txt":
        path.write_text("10 20 1\n30 40 3\n")
        return [[20.5, 10.5, "inflammatory"], [40.5, 30.5, "stromal"]]
    table = make_table(
        np.array(CENTRES, float), np.ones(3), np.eye(3), [*"abc"], {"outline": shapes}
    )
    write_result(path, Detections({}, [table], dict.fromkeys("abc", (1, 2, 3))))
    return [[9, 9, "a"], [30, 40, "b"], [60, 20, "c"]]


def read_labels(path):
    nuclei, cells = read_nuclei(path), read_cells(path, (0.5, 0.5))
    assert np.isfinite(nuclei[["x", "y"]].to_numpy()).all() and len(nuclei) == len(cells.points)
    typed = make_table(cells.points, np.ones(len(nuclei)), np.ones((len(nuclei), 1)), ["n"])
    typed["excluded"] = ""
    for out in ("out.csv", "out.geojson", "out.parquet"):
        write_result(Path(out), TypedCells({}, [typed], {"n": (1, 2, 3)}, cells))
    assert len(pd.read_parquet("out.parquet")) == len(nuclei) <= len(open_in_qupath("out.geojson"))
    return nuclei[["x", "y", "class"]].round(3).to_numpy()


def read_areas(path):
    return [own.shape.area for own in read_annotations(path, (80, 70))]


LABELS = [
    *(f"a.{end}" for end in FORMATS),
    "qupath.geojson",
    "a.mat",
    "a_gt_class_coords.txt",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LABELS)
def test_labels(name):
    path = Path(name)
    assert write_labels(path) == read_labels(path).tolist()
    found = shares(mutations(path, 100), lambda _: read_labels(path))
    assert found["refused"] > 0.2 and found["same"] > 0.07


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("read", [read_labels, read_areas])
def test_geojson_with_strange_values(read):
    path = Path("qupath.geojson")
    assert write_labels(path) == read_labels(path).tolist()
    assert read_areas(path) == [4900]
    found = shares(json_mutations(path, 200), lambda _: read(path))
    assert found["refused"] > 0.15 and found["same"] > 0.15


@pytest.fixture
def tiny_model():
    write_pyramid(slide := Path("small.tiff"), PIXELS, 0.5)
    sizes = PGTConfig(32, (1, 1), 1, width=16, heads=1, ffn_width=16, detail_width=8, window=4)
    torch.manual_seed(0)
    net = PGT(sizes, 1).eval()
    net.get_parameter("proposals.score.bias").data += 0.6  # untrained, it would find nothing
    ranges = measure_ranges(net, [torch.tensor(PIXELS[None, :64, :64])])
    fields = {"classes": ["a"], "colors": [(1, 2, 3)], "mpp": 0.5, "threshold": 0.001}
    config = PGTModelConfig(network=sizes, predicts_tumour=True, input_ranges=ranges, **fields)
    PGTModel(config, net).save(Path("model"))

    def read(_):
        found = pathcli.detect(slide, model="model").select_dtypes("number")
        assert np.isfinite(found).all(axis=None)
        return found.to_numpy()

    unsaved = pathcli.detect(slide, model=PGTModel(config, net))  # its weights are not yet rounded
    assert len(unsaved) and len(read(None)) == pytest.approx(len(unsaved), rel=0.1)
    return read


def test_model_configs(tiny_model):
    found = shares(mutations(Path("model/config.json"), 100), tiny_model)
    assert found["refused"] > 0.5 and found["same"] > 0.1


def test_no_change_to_the_weights_is_harmless(tiny_model):
    changes = mutations(Path("model/model.safetensors"), 100, head=8000)
    assert shares(changes, tiny_model)["refused"] > 0.95


def test_model_configs_with_strange_values(tiny_model):
    found = shares(json_mutations(Path("model/config.json"), 150), tiny_model)
    assert found["refused"] > 0.5 and found["same"] > 0.03


def test_a_changed_weight_is_noticed():
    folder = Path(shutil.copytree(pathcli.load_model().folder, "copy"))
    assert pathcli.load_model(folder).palette == pathcli.load_model().palette
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-5000] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(pathcli.ModelError, match="damaged"):
        pathcli.load_model(folder)
