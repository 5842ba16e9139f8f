"""Tissue is analysed rightly, left out, or refused."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import collection, draw_tissue, surveyed, write_set
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage import data
from slide_files import tiff

import pathcli
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.sample import sample_field, write_pyramid
from pathcli.slides.view import View

PIXELS, DRAWN = draw_tissue(624, 312)
PIXELS[:, :6] = 243
RNG = np.random.default_rng(0)


def blurred(um):
    return lambda pixels: gaussian_filter(pixels, 2 * um, axes=(0, 1))


def inked(*light):
    return lambda pixels: pixels * light


def spoilt(change, start=312, pixels=PIXELS):
    """With a scanner's noise, which blur does not remove."""
    changed = pixels.astype(float)
    changed[:, start:] = change(changed)[:, start:]
    changed += np.random.default_rng(0).normal(0, 1.5, changed.shape)
    return tiff("s.tif", changed.round().clip(0, 255).astype(np.uint8))


def survey_of(pixels, mpp=0.5):
    write_pyramid(Path("s.tif"), np.asarray(pixels, np.uint8), mpp)
    return surveyed(View(open_slide(Path("s.tif")), PixelSize(mpp, mpp, "flag"), 0.5))


FAULTS = [
    ("blur", blurred(2)),
    ("blur", blurred(6)),
    ("ink", inked(0.4, 0.7, 0.95)),
    ("ink", inked(0.3, 0.75, 0.6)),
    ("ink", inked(0.25, 0.25, 0.25)),
    ("ink", inked(0.9, 0.22, 0.28)),
]


@pytest.mark.parametrize(("reason", "change"), FAULTS)
def test_a_spoilt_half_is_left_out_and_the_density_stays(model, reason, change):
    found = pathcli.detect(spoilt(change), model=model, mpp=0.5)
    report, half_mm2 = found.attrs, 312 * 312 / 4e6
    assert len(found) / report["tissue_mm2"] == pytest.approx(144 / half_mm2, rel=0.1)
    assert found["x"].max() < 320
    assert report["excluded_mm2"][reason] == pytest.approx(half_mm2, rel=0.2)
    assert [warning["kind"] for warning in report["warnings"]] == [reason]


def test_what_is_left_out_is_said_drawn_and_can_be_given_back(cli):
    slide = spoilt(blurred(2))
    run = cli("detect", slide, "--mpp", 0.5, "--out", "out", "--preview", "--json", "--quiet")
    report, row = json.loads(run.out), pd.read_csv("out/summary.csv").iloc[0]
    assert "out of focus, and is left out" in run.err and report["areas"] == "out/areas/s.geojson"
    assert (row["warnings"], row["excluded_mm2"]) == ("blur", report["excluded_mm2"]["blur"])
    (feature,) = json.loads(Path(report["areas"]).read_text())["features"]
    properties = feature["properties"]
    assert (properties["name"], properties["classification"]["name"]) == ("blur", "Ignore*")
    again = pathcli.detect(slide, mpp=0.5, roi=report["areas"], unchecked=True).attrs
    assert (again["nuclei"], again["tissue_mm2"]) == (report["nuclei"], report["tissue_mm2"])
    cli("detect", slide, "--mpp", 0.5, "--out", "out", "--unchecked")
    assert not Path(report["areas"]).exists()


NOT_USABLE = [
    ("out of focus", "blur", lambda: spoilt(blurred(2.5), 0)),
    ("under ink", "ink", lambda: spoilt(inked(0.15, 0.3, 0.8), 0)),
    ("under ink", "ink", lambda: spoilt(inked(0.9, 0.22, 0.28), 10)),
    ("brown", "not_he", lambda: tiff("s.tif", data.immunohistochemistry()[:300, :300])),
    ("not look like H&E", "not_he", lambda: tiff("s.tif", data.astronaut()[:300, :300])),
]


@pytest.mark.parametrize(("cause", "kind", "make"), NOT_USABLE)
def test_an_unusable_slide_fails_unless_unchecked(model, cause, kind, make):
    with pytest.raises(pathcli.InputError, match=f"{cause}.*--unchecked"):
        pathcli.detect(slide := make(), model=model, mpp=0.5)
    report = pathcli.detect(slide, model=model, mpp=0.5, unchecked=True).attrs
    assert kind in [warning["kind"] for warning in report["warnings"]]
    assert report["tissue_mm2"] > 0.01 and not any(report["excluded_mm2"].values())


@pytest.mark.parametrize("mpp", [0.25, 0.5])
@pytest.mark.parametrize("colour", [(225, 150, 195), (215, 205, 230), (238, 215, 228)])
def test_smooth_stroma_and_mucin_are_not_blur(colour, mpp):
    pixels = sample_field().astype(float)
    pixels[:, 200:] = colour + 20 * gaussian_filter(RNG.normal(size=(512, 312, 1)), 6)
    side = round(256 / mpp)
    found = survey_of(Image.fromarray(np.uint8(pixels)).resize((side, side)), mpp)
    assert not found.report()["warnings"]


def test_cells_in_left_out_tissue_are_kept_marked_and_not_counted(cli):
    DRAWN.assign(excluded="mine").to_csv("cells.csv", index=False)
    options = spoilt(blurred(2)), "--cells", "cells.csv", "--mpp", 0.5, "--json", "--out"
    report = json.loads(cli("classify", *options, "a.csv").out)
    table = pd.read_csv("a.csv", keep_default_na=False)
    assert len(table) == len(DRAWN) and list(table)[-2:] == ["input_excluded", "excluded"]
    assert set(table["excluded"][table["x"] > 330]) == {"blur"}
    assert set(table["excluded"][table["x"] < 270]) == {""}
    assert report["nuclei"] == (table["excluded"] == "").sum()
    cli("classify", *options, "a.geojson")
    features = json.loads(Path("a.geojson").read_text())["features"]
    assert [own["properties"].get("excluded", "") for own in features] == table["excluded"].tolist()


def test_eval_counts_left_out_labels_as_missed_and_scores_without_them(cli):
    Path("set").mkdir()
    for name, start in (("half", 312), ("all", 0)):
        spoilt(blurred(2.5), start).rename(f"set/{name}.tif")
        DRAWN[["x", "y"]].to_csv(f"set/{name}.csv", index=False)
    scores = pathcli.evaluate("set", mpp=0.5).scores
    assert scores["gated"]["fn"] == pytest.approx(1.5 * len(DRAWN), rel=0.05)
    assert scores["left_out"]["labels"] == pytest.approx(scores["gated"]["fn"], abs=3)
    assert list(scores["left_out"]["refused"]) == ["all.tif"]
    assert scores["analysed"]["gated"]["f_d"] > 0.97
    assert "count as missed" in cli("eval", "set", "--mpp", 0.5).out


def test_train_refuses_another_stain_unless_unchecked():
    folder = write_set(Path("set"), {"": 2}, side=160)
    Image.fromarray(data.immunohistochemistry()[:160, :160]).save(folder / "images" / "0.png")
    options = {"out": "m", "mpp": 0.5, "init": "pgt-compact", "steps": 1}
    with pytest.raises(pathcli.InputError, match=r"0\.png.*H&E"):
        pathcli.train("pgt", folder, **options)
    assert pathcli.train("pgt", folder, unchecked=True, **options)["steps"] == 1


def test_red_ink_and_vignetting_have_no_area():
    rows, columns = np.mgrid[:500, :500]
    stroke = gaussian_filter(1.0 * (abs(rows - 250 - 60 * np.sin(columns / 90)) < 70), 4)
    light = 1 - 0.1 * ((rows - 250) ** 2 + (columns - 250) ** 2) / 250**2
    for pixels in (242 - stroke[..., None] * (27, 197, 182), light[..., None] * (245, 235, 245)):
        found = survey_of(pixels)
        assert (found.area.area_mm2, found.refusal) == (0, None)


@pytest.mark.parametrize("wall", [(215, 150, 200), (238, 218, 234)])
def test_fat_that_runs_out_of_the_picture_counts(wall):
    image = Image.new("RGB", (500, 500), (246, 244, 246))
    for place in (90, 250, 400):
        ImageDraw.Draw(image).line((place, 0, place + 30, 500), wall, 4)
        ImageDraw.Draw(image).line((0, place + 20, 500, place), wall, 4)
    assert survey_of(image).area.area_mm2 == pytest.approx(0.0625, rel=0.03)


@pytest.mark.parametrize("seed", range(4))
def test_the_masks_rim_is_no_area(seed):
    left, top, width, height = np.random.default_rng(seed).integers(250, 400, 4)
    pixels = np.full((800, 800, 3), 243)
    pixels[top : top + height, left : left + width] = draw_tissue(width, height)[0]
    assert survey_of(pixels).area.area_mm2 == pytest.approx(width * height / 4e6, rel=0.03)


def test_no_tissue_has_no_densities(model):
    report = pathcli.detect(tiff("s.tif", np.full((99, 99, 3), 243, np.uint8)), model=model).attrs
    assert set(report["densities_per_mm2"].values()) == {None} and report["tissue_mm2"] == 0


def test_no_physical_figure_rests_on_an_estimated_pixel_size(cli, monkeypatch):
    monkeypatch.setattr("pathcli.survey.pixel_size.read_scale", lambda _: 0.45)
    Image.fromarray(PIXELS[:200, :200]).save("s.png")
    Path("roi.json").write_text(collection((shapely.box(0, 0, 99, 99), {})))
    run = cli("detect", "s.png", "--roi", "roi.json", "--outlines", "--preview", "--json")
    report = json.loads(run.out)
    assert report["mpp"] == 0.5 and report["nuclei"] > 9 and "--mpp for figures" in run.err
    for table in (pd.read_csv("summary.csv"), pd.read_csv("regions.csv")):
        assert table.filter(like="mm2").isna().all(axis=None)
    measured = json.loads(Path("s.geojson").read_text())["features"][0]["properties"]
    assert not [name for name in measured["measurements"] if "_um" in name]
    assert pathcli.detect("s.png", outlines=True).filter(like="_um").isna().all(axis=None)
    assert pathcli.subtype("s.png")["tissue_mm2"] is None


def test_real_fields_whose_nuclei_cannot_be_seen_are_refused(real_data, model):
    for path in (real_data / "ocelot").glob("*/images/endometrium_TCGA-AX-A0IW_15[34].jpg"):
        with pytest.raises(pathcli.InputError, match="haematoxylin"):
            pathcli.detect(path, model=model, mpp=0.5)


def test_no_nucleus_is_counted_under_real_ink(real_data, model):
    for path in sorted((real_data / "ink" / "pairs").iterdir())[::8]:
        found = survey_of(Image.open(path), 0.25)
        assert found.quality.faults["ink"].contains(shapely.box(260, 1, 511, 255))
