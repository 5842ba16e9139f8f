"""Which part of a slide is analysed: the tissue mask, annotations, or all of it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import agreement, collection, draw_tissue
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage
from slide_files import leica

import pathcli
from pathcli.formats.annotations import read_annotations
from pathcli.slides.sample import sample_field
from pathcli.survey import tissue

PIXELS, DRAWN = draw_tissue(400, 300)
HOLED = shapely.box(0, 0, 208, 300).difference(shapely.box(52, 52, 156, 156))


def detect(image, model, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save("image.bmp")
    return pathcli.detect("image.bmp", model=model, mpp=0.5, **options)


def test_each_annotation_gets_counts_and_densities_on_a_slide_with_bounds(cli):
    shapes = HOLED, shapely.box(208, -50, 900, 104), shapely.box(0, 0, 52, 52)
    named = {"name": "=left", "classification": {"name": "Tumor"}}
    Path("roi.geojson").write_text(collection(*zip(shapes, (named, {}, {}), strict=True)))
    run = cli("detect", leica("a.scn", PIXELS), "--roi", "roi.geojson", "--json", "--preview")
    report, table = json.loads(run.out), pd.read_csv("regions.csv")
    inside = [shapely.contains_xy(shape, DRAWN["x"], DRAWN["y"]) for shape in shapes]
    assert table["nuclei"].tolist() == [own.sum() for own in inside]
    assert report["nuclei"] == np.any(inside, axis=0).sum() and report["area_source"] == "roi"
    areas = np.array([HOLED.area, 192 * 104, 52 * 52]) / 4e6
    assert np.allclose(table["area_mm2"], areas) and report["tissue_mm2"] == pytest.approx(
        sum(areas[:2])
    )
    assert np.allclose(table.filter(like="per_mm2").sum(axis=1), table["nuclei"] / areas, atol=0.2)
    assert table["region"].tolist() == ["'=left", "annotation 2", "annotation 3"]
    assert report["regions"][0].items() >= {"region": "=left", "classification": "Tumor"}.items()
    assert "  annotation 2" in cli("detect", "a.scn", "--roi", "roi.geojson").out
    cli("detect", "a.scn")
    assert pd.read_csv("regions.csv").empty


def test_an_roi_is_never_replaced(cli, slide):
    Path("slide.geojson").write_text(text := collection((HOLED, {})))
    assert cli("detect", slide, "--roi", "slide.geojson", "--out", "slide.geojson").status == 2
    assert cli("detect", slide, "--roi", "slide.geojson").status == 1
    assert Path("slide.geojson").read_text() == text


def test_annotations_and_no_mask_reach_tissue_that_the_mask_leaves_out(model, monkeypatch):
    monkeypatch.setattr(tissue, "stained", lambda pixels, *_: np.zeros(pixels.shape[:2], bool))
    Path("roi.json").write_text(collection((shapely.box(0, 0, 400, 300), {})))
    assert len(detect(PIXELS, model)) == 0
    everywhere, drawn = detect(PIXELS, model, mask=False), detect(PIXELS, model, roi="roi.json")
    assert everywhere.equals(drawn) and agreement(drawn, DRAWN) > 0.97
    assert everywhere.attrs.items() >= {"area_source": "image", "tissue_mm2": 0.03}.items()


def test_qupaths_own_annotations(real_data, model):
    for path in (real_data / "geojson").glob("qupath*"):
        document = json.loads(path.read_text())
        features = document.get("features", [document]) if isinstance(document, dict) else document
        shapes = [shapely.geometry.shape(own.get("geometry", own)) for own in features]
        read = read_annotations(path, (10**6, 10**6))
        assert [own.shape.area for own in read] == pytest.approx([s.area for s in shapes if s.area])


def dirty_glass(kind):
    rng = np.random.default_rng(1)
    image = Image.new("RGB", (540, 540), (241, 241, 242))
    draw = ImageDraw.Draw(image)
    if kind == "dust":
        for x, y, r, grey in rng.uniform((0, 0, 1, 20), (540, 540, 7, 170), (60, 4)):
            draw.ellipse((x - r, y - 0.6 * r, x + r, y + 0.6 * r), (int(grey),) * 3)
    elif kind == "coverslip":
        draw.line((0, 200, 540, 230), (70, 72, 75), 14)
        draw.line((0, 216, 540, 246), (190, 188, 190), 8)
    else:
        stroke = Image.new("L", image.size)
        ImageDraw.Draw(stroke).line((0, 100, 540, 400), 255, 220)
        grain = ndimage.gaussian_filter(rng.normal(0, 1, (540, 540)), 3)
        cover = np.asarray(stroke) * (0.7 + 3 * grain).clip(0, 1)
        image.paste(kind, mask=Image.fromarray(cover.astype(np.uint8)))
    return np.asarray(image.filter(ImageFilter.GaussianBlur(1)))


@pytest.mark.parametrize(
    "kind", ["dust", "coverslip", (30, 70, 170), (45, 50, 190), (25, 125, 85), (25, 25, 28)]
)
def test_dirt_and_pen_on_glass_have_no_area_and_no_nuclei(model, kind):
    found = detect(dirty_glass(kind), model)
    assert len(found) == found.attrs["tissue_mm2"] == 0
    assert len(detect(dirty_glass(kind), model, mask=False)) <= 3


def test_small_cores_across_tile_edges_lose_nothing(model):
    canvas, (core, drawn) = Image.new("RGB", (1200, 700), (243,) * 3), draw_tissue(78, 78)
    corners = [[505, 505], [1050, 40], [0, 622], [200, 500]]
    for corner in corners:
        canvas.paste(Image.fromarray(core), tuple(corner))
    expected = pd.concat(drawn[["x", "y"]] + corner for corner in corners)
    assert agreement(detect(canvas, model), expected) == 1


def test_fat_beside_dark_tissue_is_analysed(model):
    image = Image.new("RGB", (1300, 512), (243,) * 3)
    image.paste(Image.fromarray(sample_field() // 4 * 3))
    draw, walls = ImageDraw.Draw(image), range(600, 1300, 150)
    for x in walls:
        draw.line((x, 20, x, 470), (228, 170, 205), 3)
        draw.line((600, x - 580, 1200, x - 580), (228, 170, 205), 3)
        draw.ellipse((x - 5, 165, x + 5, 176), (70, 35, 120))
    found = detect(image.filter(ImageFilter.GaussianBlur(0.6)), model)
    assert agreement(found[found["x"] > 560], pd.DataFrame({"x": walls, "y": 170})) > 0.85
    assert found.attrs["tissue_mm2"] > (512 * 512 + 600 * 450) / 4e6 * 0.95


LEFT, RIGHT = shapely.box(0, 0, 208, 300), shapely.box(208, 0, 400, 300)


def classed(name):
    return {"classification": {"name": name}}


@pytest.mark.parametrize(
    ("features", "source"),
    [
        ([(LEFT | RIGHT, classed("Region*")), (RIGHT, classed("Ignore*"))], "roi"),
        ([(RIGHT, classed("Tumor: Ignore*"))], "mask"),
        (
            [(s, {"objectType": "tmaCore", "isMissing": s is RIGHT}) for s in (LEFT, RIGHT)],
            "roi",
        ),
    ],
)
def test_ignored_areas_and_missing_cores_are_taken_out(model, features, source):
    Path("roi.json").write_text(collection(*features))
    found = detect(PIXELS, model, roi="roi.json")
    assert agreement(found, DRAWN[DRAWN["x"] < 208]) == 1 and found.attrs["area_source"] == source
    assert found.attrs["tissue_mm2"] == pytest.approx(LEFT.area / 4e6, rel=0.01)
    assert len(found.attrs.get("regions", ())) == (source == "roi")


@pytest.mark.parametrize(
    ("names", "counted"),
    [
        (("Tumor", "Tumor with necrosis"), [True, True]),
        (("Carcinoma", "Non-tumor"), [True, False]),
        (("Tumor: Positive", "Stroma"), [True, False]),
        (("", "Necrosis"), [True, False]),
        (("My own", "My own"), [True, True]),
        (("Tumor", "Tumor stroma"), None),
        (("Abnormal", "Stroma"), None),
    ],
)
def test_subtype_goes_by_whole_class_names_or_asks(crowding, slide, names, counted):
    boxes = shapely.box(0, 0, 75, 120), shapely.box(75, 0, 150, 120)
    Path("roi.json").write_text(collection(*zip(boxes, map(classed, names), strict=True)))
    (report,) = pathcli.subtype_to_files(slide, roi="roi.json", model=crowding.model)
    if counted:
        assert [region["in_slide_call"] for region in report["regions"]] == counted
    else:
        assert "Classify its annotations as Tumor" in report["error"]


@pytest.mark.parametrize(
    "region",
    [
        shapely.box(0, 60, 60, 120),
        shapely.box(70, 0, 110, 30) | shapely.box(70, 30.5, 90, 50),
    ],
)
def test_a_region_never_becomes_a_nucleus(cli, slide, region):
    points = shapely.points([(80, 13), (80, 40), (100, 13), (130, 90), (130, 60)])
    cells = [(point, {"objectType": "detection"}) for point in points]
    Path("cells.json").write_text(collection((region, classed("Fold")), *cells))
    report = json.loads(cli("classify", slide, "--cells", "cells.json", "--json").out)
    first, *rest = json.loads(Path(report["output"]).read_text())["features"]
    assert report["nuclei"] == len(rest) == 5 and first["properties"]["classification"] == "Fold"
