import time
from pathlib import Path

import numpy as np
import pytest
import shapely
from drawing import draw_tissue, surveyed
from PIL import Image, ImageDraw

from pathcli import InputError, UsageError
from pathcli.runtime import threads
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize, pixel_size
from pathcli.slides.sample import sample_field, write_pyramid
from pathcli.slides.tiles import Grid
from pathcli.slides.view import Box, View
from pathcli.survey.area import Area
from pathcli.survey.normalisation import normalise


def find_tissue(view):
    return surveyed(view).area


def view_of(pixels, mpp=(0.5, 0.5), name="image.bmp", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(name, **options)
    return View(open_slide(Path(name)), PixelSize(*mpp, "flag"), 0.5)


def test_a_view_at_the_slides_own_scale_is_exact_and_glass_beyond():
    pixels = draw_tissue(100, 80)[0]
    read = view_of(pixels).read(Box(-5, -7, 110, 80))
    assert np.array_equal(read[7:, 5:105], pixels)
    assert (read[:7] == 255).all() and (read[:, 105:] == 255).all()


@pytest.mark.parametrize("mpp", [(0.2325, 0.2325), (0.2527, 0.26), (0.5029, 0.5029), (1.0, 0.55)])
def test_any_box_equals_that_part_of_the_whole(mpp):
    view, rng = view_of(draw_tissue(300, 260)[0], mpp), np.random.default_rng(0)
    whole = view.whole().astype(int)
    for left, top in rng.integers(0, 80, (10, 2)).tolist():
        part = view.read(Box(left, top, left + 40, top + 30))
        assert np.abs(part - whole[top : top + 30, left : left + 40]).max() <= 2


@pytest.mark.parametrize(("mpp", "level"), [(0.5, 0), (1, 0), (2, 1), (3.9, 1), (4, 2)])
def test_a_coarser_level_is_never_enlarged(mpp, level, monkeypatch):
    write_pyramid(Path("slide.tiff"), draw_tissue(1024, 1024, spacing=99)[0], 0.25)
    with open_slide(Path("slide.tiff")) as slide:
        levels, read = [], slide.read
        monkeypatch.setattr(slide, "read", lambda c, lv, s: levels.append(lv) or read(c, lv, s))
        View(slide, pixel_size(slide, None), mpp).whole()
    assert levels == [level]


def test_transparent_pixels_are_glass():
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[0, 0] = 255
    assert (view_of(pixels, name="clear.png").whole() == 255).all()


@pytest.mark.parametrize("dpi", [None, 72, 96, 300])
def test_a_screen_resolution_is_no_pixel_size(dpi):
    slide = view_of(draw_tissue(32, 32)[0], name="a.png", dpi=dpi and (dpi, dpi)).slide
    with pytest.raises(InputError, match="--mpp"):
        pixel_size(slide, None)
    assert pixel_size(slide, 0.25, in_batch=True) == PixelSize(0.25, 0.25, "flag")


def test_the_flag_wins_alone_but_not_in_a_batch(slide):
    with open_slide(slide) as opened:
        assert pixel_size(opened, None) == PixelSize(0.5, 0.5, "file")
        assert pixel_size(opened, 0.25).mpp == 0.25
        with pytest.raises(InputError, match=r"records 0\.5"):
            pixel_size(opened, 0.25, in_batch=True)
        for absurd in (0, 40, float("nan")):
            with pytest.raises(UsageError):
                pixel_size(opened, absurd)


def test_an_overview_is_refused():
    write_pyramid(Path("slide.tiff"), draw_tissue(64, 64)[0], 4)
    with pytest.raises(InputError, match="too coarse"):
        pixel_size(open_slide(Path("slide.tiff")), None)


def test_pale_tissue_is_kept_beside_dark_and_the_area_is_right():
    dark = sample_field()
    pixels = np.full((1000, 1600, 3), 244, np.uint8)
    pixels[200:712, 100:612] = dark
    pixels[200:712, 900:1412] = 244 - (244 - dark) // 6
    tissue = find_tissue(view_of(pixels))
    assert tissue.area_mm2 == pytest.approx(2 * 0.256**2, rel=0.12)
    assert tissue.contains(np.array([[101.0, 201], [1150, 450], [750, 900]])).tolist() == [
        True,
        True,
        False,
    ]


def test_an_image_that_is_all_tissue_loses_none():
    assert find_tissue(view_of(draw_tissue(300, 200)[0])).area_mm2 == pytest.approx(0.15 * 0.1)


@pytest.mark.parametrize(
    "mark", [(0, 0, 0), (40, 40, 40), (40, 90, 180), (30, 130, 80), (243, 243, 243)]
)
def test_glass_ink_and_black_fill_are_not_tissue(mark):
    image = Image.new("RGB", (600, 600), (243, 243, 243))
    ImageDraw.Draw(image).line((0, 100, 600, 400), mark, 120)
    assert find_tissue(view_of(image)).area_mm2 == 0


def test_greyscale_and_fluorescence_are_refused():
    grey = Image.fromarray(sample_field()).convert("L")
    glowing = (255 - np.asarray(grey))[..., None] * np.array([0, 0.1, 1])
    for image, cause in (
        (grey, "greyscale"),
        (grey.convert("RGB"), "greyscale"),
        (glowing.astype(np.uint8), "fluorescence"),
        (glowing[..., [0, 2, 1]].astype(np.uint8), "fluorescence"),
    ):
        for prepare in (lambda view: view, normalise):
            with pytest.raises(InputError, match=cause):
                find_tissue(prepare(view_of(image)))


@pytest.mark.parametrize("size", [(1, 1), (544, 545), (1700, 900)])
def test_cores_cover_the_tissue_once(size):
    view = view_of(Image.new("RGB", size, (220, 150, 200)))
    everywhere = Area(shapely.box(0, 0, *size), view)
    covered = np.zeros(size[::-1], int)
    for tile in Grid(view, 96, 16).touching(everywhere):
        covered[tile.core.top : tile.core.bottom, tile.core.left : tile.core.right] += 1
        assert not np.remainder(tile.box.size, 96).any()
        assert (np.subtract(tile.core, tile.box) * (1, 1, -1, -1) >= 16).all()
    assert (covered == 1).all()


def test_readers_keep_order_and_stay_a_bounded_way_ahead():
    started = []
    results = threads.map_ahead(lambda item: started.append(item) or item, range(100), threads=2)
    assert next(results) == 0
    time.sleep(0.05)
    assert len(started) <= 4
    assert list(results) == list(range(1, 100))


@pytest.mark.parametrize("cast", [(1, 1, 0.8), (0.9, 1, 1), (1, 0.95, 1)])
def test_pale_tissue_is_found_under_a_colour_cast(cast):
    pale = np.pad(
        244 - (244 - sample_field()) // 5, ((200, 200), (200, 200), (0, 0)), constant_values=244
    )
    tissue = find_tissue(view_of((pale * cast).astype(np.uint8)))
    assert tissue.area_mm2 == pytest.approx(0.256**2, rel=0.12)


def test_pillows_pixel_limit_is_left_alone_and_is_not_ours(monkeypatch):
    Image.new("RGB", (300, 200), "pink").save("a.png")
    assert 8e7 < Image.MAX_IMAGE_PIXELS < 1e8
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with open_slide(Path("a.png")) as slide:
        assert slide.read((280, 180), 0, (9, 9)).getpixel((0, 0)) == (255, 192, 203)
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.parametrize("seed", range(5))
def test_tiles_leave_out_glass_but_keep_a_margin_around_the_tissue(seed):
    rng, image = np.random.default_rng(seed), Image.new("RGB", (1300, 1200), (243,) * 3)
    corner = rng.integers(0, 1000, 2)
    image.paste((220, 150, 200), (*corner, *corner + 180))
    view, points = view_of(image), corner + rng.uniform(0, 180, (500, 2))
    tiles, seen = Grid(view, 96, 16).touching(find_tissue(view)), 0
    for box, core in tiles:
        own = points[((points >= core[:2]) & (points < core[2:])).all(axis=1)]
        assert ((own - 16 >= box[:2]) & (own + 16 <= box[2:])).all()
        assert not np.remainder(box.size, 96).any()
        seen += len(own)
    assert seen == 500 and sum(np.prod(tile.box.size) for tile in tiles) <= 480**2
