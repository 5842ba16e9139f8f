import json

import numpy as np
import pandas as pd
import pytest
from drawing import draw_tissue
from PIL import Image

import pathcli
from pathcli.slides.opening import open_slide
from pathcli.slides.sample import sample_field
from pathcli.survey import pixel_size


def estimate(path):
    with open_slide(path) as slide:
        try:
            return pixel_size.estimate_pixel_size(slide).mpp
        except pathcli.InputError:
            return None


@pytest.mark.parametrize(("reading", "mpp"), [(0.2, 0.25), (0.3, 0.25), (0.42, 0.5), (0.6, 0.5)])
def test_a_clear_reading_is_snapped_and_announced(cli, monkeypatch, reading, mpp):
    Image.fromarray(sample_field()[:200, :200]).save("roi.png", dpi=(72, 72))
    monkeypatch.setattr(pixel_size, "read_scale", lambda _: reading)
    run = cli("detect", "roi.png", "--json", "--quiet")
    report = json.loads(run.out)
    assert (report["mpp"], report["mpp_source"]) == (mpp, "estimate") and "estimated" in run.err


@pytest.mark.parametrize(
    ("reading", "cause"), [(0.1, "clearly"), (0.354, "clearly"), (1, "coarser")]
)
def test_an_unclear_reading_is_refused(cli, monkeypatch, reading, cause):
    Image.fromarray(sample_field()).save("roi.png")
    monkeypatch.setattr(pixel_size, "read_scale", lambda _: reading)
    run = cli("detect", "roi.png")
    assert run.status == 1 and cause in run.err and "--mpp" in run.err


def test_the_doubt_covers_the_reading(monkeypatch):
    monkeypatch.setattr(pixel_size, "read_scale", lambda _: 0.19)
    assert pixel_size.estimate_pixel_size(None).doubt == pytest.approx((0.76, 1.1))


def test_the_reading_follows_the_scale(tmp_path):
    readings = []
    for side in (400, 800):
        Image.fromarray(draw_tissue(400, 400)[0]).resize((side, side)).save("roi.png")
        with open_slide(tmp_path / "roi.png") as slide:
            readings.append(pixel_size.read_scale(slide))
    assert np.log2(readings[0] / readings[1]) == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize("colour", [(242, 242, 242), (232, 175, 208)])
def test_a_picture_without_nuclei_has_no_scale(tmp_path, colour):
    noise = np.random.default_rng(0).normal(0, 2, (400, 400, 1))
    Image.fromarray((colour + noise).astype(np.uint8)).save("blank.png")
    assert estimate(tmp_path / "blank.png") is None


def test_small_crowded_nuclei_at_40x_do_not_pass_for_20x(real_data):
    table = pd.read_csv(real_data / "prcc-fields" / "labels.csv").query("mpp < 0.3")
    found = [estimate(real_data / "prcc-fields" / name) for name in table["image"]]
    assert 0.5 not in found and found.count(0.25) >= 0.9 * len(found)


def test_an_overview_is_refused(real_data):
    assert estimate(real_data / "slides" / "jpeg2000-no-pixel-size.svs") is None
