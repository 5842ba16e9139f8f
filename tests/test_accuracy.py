"""Floors for the shipped models: on textbook drawings, and on real sets where they are at hand."""

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import agreement
from PIL import Image, ImageDraw, ImageFilter
from scipy.spatial import KDTree
from slide_files import tiff

import pathcli

# Half-axes and spacing in pixels at 0.5 µm/px, then the colours of nucleus and ground.
LYMPHOCYTES = (5, 5), 22, (50, 25, 100), (232, 175, 208)
FIBROBLASTS = (13, 2.5), 38, (95, 55, 135), (232, 165, 200)
LARGE_TUMOUR_CELLS = (11, 10), 30, (160, 115, 180), (215, 145, 190)
SMALL_TUMOUR_CELLS = (6, 6), 16, (135, 95, 165), (210, 160, 205)


def draw(axes, spacing, colour, ground):
    """A slide of one kind of nucleus, and their centres. Pale ones have a nucleolus."""
    rng = np.random.default_rng(0)
    grid = np.mgrid[spacing / 2 : 290 : spacing, spacing / 2 : 290 : spacing].reshape(2, -1).T
    centres = grid + rng.uniform(-0.12, 0.12, grid.shape) * spacing
    image, rim = Image.new("RGB", (1200, 1200), ground), tuple(int(0.65 * c) for c in colour)
    pen = ImageDraw.Draw(image)
    for centre in centres:
        pen.ellipse([*4 * (centre - axes), *4 * (centre + axes)], colour, rim, width=4)
        if colour[0] > 120:
            pen.ellipse([*4 * centre - 6, *4 * centre + 6], (70, 25, 100))
    smooth = np.asarray(image.reduce(4).filter(ImageFilter.GaussianBlur(0.6)))
    pixels = (smooth + rng.normal(0, 6, (300, 300, 1))).clip(0, 255).astype(np.uint8)
    return tiff("drawn.tif", pixels), pd.DataFrame(centres, columns=["x", "y"])


@pytest.mark.parametrize(
    ("look", "name"),
    [(LYMPHOCYTES, "inflammatory"), (FIBROBLASTS, "stromal"), (LARGE_TUMOUR_CELLS, "epithelial")],
)
def test_each_class_is_found_typed_and_outlined(model, look, name):
    slide, centres = draw(*look)
    found = pathcli.detect(slide, model=model, outlines=True)
    assert agreement(found, centres) > 0.97 and (found["class"] == name).mean() > 0.9
    ellipse = shapely.affinity.scale(shapely.Point(0, 0).buffer(1), *look[0])
    own = centres.to_numpy()[KDTree(centres).query(found[["x", "y"]])[1]]
    truths, drawn = [shapely.affinity.translate(ellipse, *xy) for xy in own], found["outline"]
    shared, either = (shapely.area(f(drawn, truths)) for f in (shapely.intersection, shapely.union))
    assert (shared / either).median() > 0.65
    tumour = pathcli.classify(slide, centres, model=model)["tumour_probability"]
    assert ((tumour > 0.5) == (name == "epithelial")).mean() > 0.9


def test_subtype_calls_large_tumour_nuclei_type_2_and_lymphocytes_nothing():
    model = pathcli.load_model("ivit-prcc", "cpu")
    large, small, lymphocytes = (
        pathcli.subtype(draw(*look)[0], model=model)
        for look in (LARGE_TUMOUR_CELLS, SMALL_TUMOUR_CELLS, LYMPHOCYTES)
    )
    assert (large["label"], large["reason"]) == ("type 2", None)
    assert small["probabilities"]["type 1"] > large["probabilities"]["type 1"] + 0.1
    assert "too few tumour nuclei" in lymphocytes["reason"]


@pytest.mark.parametrize(
    ("name", "f_d", "mean_f_c"), [("brca-m2c", 0.875, 0.655), ("consep-20x", 0.8, 0.6)]
)
def test_real_nuclei(real_data, model, name, f_d, mean_f_c):
    scores = pathcli.evaluate(real_data / name, split="val", model=model, mpp=0.5).scores["gated"]
    assert scores["f_d"] > f_d and scores["mean_f_c"] > mean_f_c


def test_real_outlines(real_data, model):
    scores = pathcli.evaluate(real_data / "monuseg", model=model, mpp=0.25, outlines=True).scores
    assert scores["gated"]["f_d"] > 0.89 and scores["outlines"]["pq"] > 0.605
