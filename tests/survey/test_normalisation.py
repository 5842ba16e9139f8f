from pathlib import Path

import numpy as np
import pytest
import shapely
from drawing import agreement, collection, draw_tissue
from slide_files import tiff

import pathcli
from pathcli.slides.normalisation import STAINS, Normalisation
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.view import Box, View
from pathcli.survey.normalisation import normalise


def section():
    """Tissue with glass beside it."""
    pixels = draw_tissue(250, 200, spacing=20)[0]
    return np.pad(pixels, ((0, 0), (0, 50), (0, 0)), constant_values=244).astype(float)


def restained(*strengths):
    density = -np.log((section() + 1) / 256) @ np.linalg.inv(STAINS)
    return 256 * np.exp(-(density * strengths) @ STAINS) - 1


def save(pixels, dtype=np.uint8, **options):
    return tiff("a.tif", np.rint(pixels).clip(0, np.iinfo(dtype).max).astype(dtype), **options)


def view_of(pixels):
    return normalise(View(open_slide(save(pixels)), PixelSize(0.5, 0.5, "file"), 0.5))


TWELVE_BITS = {"extratags": [("MaxSampleValue", "H", 3, (4095,) * 3)]}
FAULTS = {
    "warm lamp": lambda: save(section() * (1, 0.9, 0.7)),
    "cold lamp": lambda: save(section() * (0.75, 0.85, 1)),
    "dim lamp": lambda: save(section() * 0.5),
    "12 bits": lambda: save(section() / 255 * 0.35 * 4095, np.uint16),
    "12 bits, tagged": lambda: save(section() / 255 * 0.35 * 4095, np.uint16, **TWELVE_BITS),
    "14 bits": lambda: save(section() / 255 * 0.35 * 16383, np.uint16),
    "faded haematoxylin": lambda: save(restained(0.3, 1, 1)),
    "faded eosin": lambda: save(restained(1, 0.3, 1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_lamp_exposure_and_fading_give_the_clean_result(model, fault):
    clean, found = (
        pathcli.detect(f(), model=model) for f in (lambda: save(section()), FAULTS[fault])
    )
    assert len(clean) > 100 and agreement(found, clean) > 0.97
    assert found.attrs["tissue_mm2"] == pytest.approx(clean.attrs["tissue_mm2"], rel=0.05)
    if not fault.startswith("faded"):  # that is undone only in part, and discs have no clear class
        assert found.attrs["counts"] == pytest.approx(clean.attrs["counts"], abs=0.1 * len(clean))


def test_the_report_records_the_lamp_whatever_the_roi(model):
    slide = save(section() * (0.5, 0.75, 1))
    Path("roi.geojson").write_text(collection((shapely.box(0, 0, 90, 90), {})))
    whole, part = (pathcli.detect(slide, model=model, roi=roi) for roi in (None, "roi.geojson"))
    assert whole.attrs["normalisation"] == part.attrs["normalisation"]
    assert whole.attrs["normalisation"]["white"] == pytest.approx([122, 183, 244], abs=3)


def test_a_pixel_does_not_depend_on_the_box_that_is_read():
    view = view_of(restained(0.5, 1.5, 1))
    assert np.array_equal(view.read(Box(31, 17, 90, 150)), view.whole()[17:150, 31:90])
    assert not np.array_equal(view.whole(), view.as_scanned().whole())


def test_unscanned_white_is_not_taken_for_glass():
    filled = np.pad(0.6 * section(), ((0, 90), (70, 0), (0, 0)), constant_values=255)
    assert view_of(filled).normalisation.white == pytest.approx([146] * 3, abs=3)


def test_bare_glass_and_stroma_are_not_raised_into_nuclei(model):
    noise = np.random.default_rng(0).normal(0, 3, (200, 200, 1))
    assert view_of(np.add(noise, (200, 190, 170))).normalisation.stain_gains == (1, 1, 1)
    fibres = np.sin(np.arange(200) / 2)[:, None, None] * (6, 20, 12) + (232, 180, 210)
    stroma = np.pad(fibres + noise, ((0, 0), (0, 50), (0, 0)), constant_values=244)
    found = pathcli.detect(save(stroma), model=model)
    assert found.attrs["tissue_mm2"] > 0.009 and len(found) < 10 and not any(found["score"] > 0.5)


def test_black_fill_stays_dark():
    black = np.zeros((1, 1, 3), np.uint8)
    assert Normalisation((240, 240, 240), (1, 3, 1))(black).max() < 10


def test_stains_are_measured_against_the_glass_at_their_own_strength(model):
    clean, dim, faded = (
        pathcli.detect(save(pixels), model=model, outlines=True)["haematoxylin_od"].mean()
        for pixels in (section(), 0.6 * section(), restained(0.5, 1, 1))
    )
    assert dim == pytest.approx(clean, rel=0.03) and faded == pytest.approx(clean / 2, rel=0.1)
