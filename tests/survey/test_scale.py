import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from drawing import draw_tissue, write_set
from PIL import Image
from scipy.ndimage import gaussian_filter
from slide_files import aperio, tiff

import pathcli
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import pixel_size as recorded_size
from pathcli.slides.sample import sample_field
from pathcli.slides.view import View
from pathcli.survey import pixel_size
from pathcli.survey.tissue import read_overview

TISSUE = draw_tissue(300, 300)[0]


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


def check(path):
    with open_slide(Path(path)) as slide:
        view = View(slide, recorded_size(slide, None), 0.5)
        if message := pixel_size.check_pixel_size(view, read_overview(view)):
            raise pathcli.InputError(message)


@pytest.mark.parametrize("recorded", [0.25, 1.0])
def test_a_recorded_size_that_the_picture_denies_is_refused_and_mpp_is_believed(cli, recorded):
    tiff("a.tif", TISSUE, recorded)
    run = cli("detect", "a.tif", "--quiet")
    assert run.status == 1 and "looks like about 0.4" in run.err and "--mpp" in run.err
    assert cli("detect", "a.tif", "--mpp", 1).status == 0


def test_a_plain_image_is_checked_and_a_scanners_file_is_not():
    Image.fromarray(TISSUE).save("a.png", dpi=(101_600,) * 2)
    with pytest.raises(pathcli.InputError, match=r"records 0\.25"):
        check("a.png")
    check(aperio("a.svs", TISSUE, "0.25"))


CHANGES = {
    "none": lambda x: x,
    "dim": lambda x: x * 0.4,
    "cold": lambda x: x * (0.75, 0.85, 1),
    "pale": lambda x: 255 - (255 - x) * 0.3,
    "glass": lambda x: np.full_like(x, 242),
    "small": lambda x: x[:90],
    **{f"blur {n}": lambda x, n=n: gaussian_filter(x, (n, n, 0)) for n in (1, 2, 3, 4, 8)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_true_size_is_not_refused(change):
    for pixels in (TISSUE, sample_field()):
        check(tiff("a.tif", CHANGES[change](pixels).astype(np.uint8)))


@pytest.mark.parametrize("command", ["detect slide.tiff", "subtype slide.tiff", "eval ."])
def test_the_estimator_is_no_model_to_choose(cli, slide, command):
    run = cli(*command.split(), "--model", "pixel-size")
    assert run.status == 2 and "is the pixel-size estimator, but this needs" in run.err


def test_the_estimator_trains_into_a_model_folder(cli):
    write_set(Path("set"), {"train": 2, "test": 1})
    for spoilt in ("set/train/images/train1.png", "set/test/images/test0.png"):
        Path(spoilt).write_text("never opened")
    Path("a.toml").write_text('leave_out = ["n1"]\ndata = [{ path = "set", mpp = 0.5 }]')
    assert cli("train", "pixel-size", "--recipe", "a.toml", "--steps", 1, "--out", "a").status == 0
    assert {"recipe.toml", "README.md"} < {path.name for path in Path("a").iterdir()}
    assert pathcli.load_model("a", "cpu").config.architecture == "pixel-size"
