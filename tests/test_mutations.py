"""Thousands of seeded changes to small files. Each is refused with a message, or read."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
import torch
from drawing import collection, draw_tissue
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
from pathcli.slides.view import View
from pathcli.survey.tissue import find_tissue

PIXELS = draw_tissue(80, 70)[0]
STRANGE = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", [], [[]], [1], {}, {"a": 1}]


def mutations(path, count, head=None):
    """Rewrites the file each time. Half of the changes fall in its `head`."""
    whole, rng = path.read_bytes(), np.random.default_rng(list(path.name.encode()))
    for _ in range(count):
        data = bytearray(whole)
        at = int(rng.integers(min(rng.choice([head or len(data), len(data)]), len(data))))
        span = slice(at, at + int(rng.integers(1, 40)))
        match rng.integers(6):
            case 0:
                del data[at:]
            case 1:
                del data[span]
            case 2:
                data[span] = bytes(len(data[span]))
            case 3:
                data[at] = rng.integers(256)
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


def refusals(changes, use):
    refused = 0
    for change in changes:
        try:
            use(change)
        except pathcli.PathcliError as error:
            assert "\n" not in str(error)
            refused += 1
    return refused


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
    pixels_start, count = 0, 80 if name.endswith("scn") else 200
    if name in CHECKSUMMED and not name.endswith(".png"):
        with tifffile.TiffFile(path) as file:
            pixels_start = file.pages[0].dataoffsets[0]

    def use(at):
        with open_slide(path) as slide:
            view = View(slide, pixel_size(slide, 0.5), 0.5)
            find_tissue(view)
            # A header has no checksum: one that is changed may describe another picture.
            if name in CHECKSUMMED and at >= pixels_start:
                assert np.array_equal(view.whole(), PIXELS)

    assert refusals(mutations(path, count, head=400), use) > count / 5


def write_labels(path):
    shapes = shapely.buffer(shapely.points([[9, 9], [30, 40], [60, 20]]), 4, quad_segs=2)
    if path.name == "qupath.geojson":
        cell = {"objectType": "cell", "classification": {"name": "a"}, "measurements": {"Area": 1}}
        features = [(shapely.box(0, 0, 70, 70), {"name": "all"}), *((s, cell) for s in shapes)]
        path.write_text(collection(*features, (shapely.MultiPoint([[1, 2], [3, 4]]), {})))
    elif path.suffix == ".mat":
        savemat(path, {"inst_map": np.diag([1, 0, 2]), "type_map": np.diag([2, 0, 3])})
    elif path.suffix == ".txt":
        path.write_text("10 20 1\n30 40 3\n")
    else:
        table = make_table(np.eye(3, 2) + 9, np.ones(3), np.eye(3), [*"abc"], {"outline": shapes})
        write_result(path, Detections({}, [table], dict.fromkeys("abc", (1, 2, 3))))


def use_labels(path):
    nuclei, cells = read_nuclei(path), read_cells(path, (0.5, 0.5))
    assert np.isfinite(nuclei[["x", "y"]].to_numpy()).all() and len(nuclei) == len(cells.points)
    typed = make_table(cells.points, np.ones(len(nuclei)), np.ones((len(nuclei), 1)), ["n"])
    for out in ("out.csv", "out.geojson", "out.parquet"):
        write_result(Path(out), TypedCells({}, [typed], {"n": (1, 2, 3)}, cells))
    assert len(pd.read_parquet("out.parquet")) == len(nuclei)


LABELS = [
    *(f"a.{end}" for end in FORMATS),
    "qupath.geojson",
    "a.mat",
    "a_gt_class_coords.txt",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LABELS)
def test_labels(name):
    write_labels(Path(name))
    assert refusals(mutations(Path(name), 120), lambda _: use_labels(Path(name))) > 20


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", [use_labels, lambda path: read_annotations(path, (80, 70))])
def test_geojson_with_strange_values(use):
    write_labels(path := Path("qupath.geojson"))
    assert refusals(json_mutations(path, 300), lambda _: use(path)) > 20


@pytest.fixture
def tiny_model(slide):
    sizes = PGTConfig(32, (1, 1), 1, width=16, heads=1, ffn_width=16, detail_width=8, window=4)
    net = PGT(sizes, 1).eval()
    ranges = measure_ranges(net, [torch.tensor(PIXELS[None, :64, :64])])
    fields = {"classes": ["a"], "colors": [(1, 2, 3)], "mpp": 0.5, "threshold": 0.5}
    config = PGTModelConfig(network=sizes, predicts_tumour=True, input_ranges=ranges, **fields)
    PGTModel(config, net).save(Path("model"))

    def use(_):
        found = pathcli.detect(slide, model="model")
        assert np.isfinite(found.select_dtypes("number")).all(axis=None)

    return use


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_models(tiny_model, name):
    assert refusals(mutations(Path("model", name), 150, head=8000), tiny_model) > 50


def test_model_configs_with_strange_values(tiny_model):
    assert refusals(json_mutations(Path("model/config.json"), 200), tiny_model) > 50


def test_a_changed_weight_is_noticed():
    folder = Path(shutil.copytree(pathcli.load_model().folder, "copy"))
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-5000] ^= 1
    (folder / "model.safetensors").write_bytes(data)
    with pytest.raises(pathcli.ModelError, match="damaged"):
        pathcli.load_model(folder)
