import shutil
import struct
import zlib
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from drawing import agreement, draw_tissue
from PIL import Image, ImageCms
from slide_files import LOSSLESS, aperio, czi, dicom, leica, ome, retag, tiff

import pathcli
from pathcli import InputError
from pathcli.slides import plain, segments
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize, pixel_size
from pathcli.slides.sample import sample_field, write_pyramid
from pathcli.slides.view import View

PIXELS, DRAWN = draw_tissue(301, 270)


def read_all(path):
    with open_slide(Path(path)) as slide:
        return np.asarray(slide.read((0, 0), 0, slide.size))


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_region_has_the_same_pixels_however_they_are_stored(name):
    LOSSLESS[name](Path(name), PIXELS)
    with open_slide(Path(name)) as slide:
        assert slide.size == (301, 270)
        if not name.endswith("bit.png"):
            assert pixel_size(slide, None)[:2] == pytest.approx((0.5, 0.5))
        for left, top in [(0, 0), *np.random.default_rng(0).integers(0, 270, (8, 2)).tolist()]:
            part = PIXELS[top : top + 200, left : left + 290]
            assert np.array_equal(slide.read((left, top), 0, part.shape[1::-1]), part)


@pytest.mark.parametrize("name", ["rgba.PNG", "12-bit.tif", "planar.ome.tif", "pyramid.tiff"])
def test_the_same_tissue_gives_the_same_nuclei(model, name):
    pixels = np.pad(sample_field()[:300, :300], ((90, 40), (60, 70), (0, 0)), constant_values=244)
    for own in (name, "rgb.png"):
        LOSSLESS[own](Path(own), pixels)
    found, expected = (pathcli.detect(own, model=model) for own in (name, "rgb.png"))
    assert len(found) > 80 and agreement(found, expected, radius=0.01) >= 0.99


def test_at_40x_a_stored_level_of_20x_changes_no_nucleus(model):
    pixels = np.asarray(Image.fromarray(sample_field()[:200, :200]).resize((400, 400)))
    slides = ome("a.ome.tif", pixels, "YXS", 0.25), tiff("b.tif", pixels, 0.25)
    assert agreement(*(pathcli.detect(own, model=model) for own in slides), radius=0.01) == 1


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_palette(name):
    image = Image.fromarray(PIXELS).quantize(200)
    image.save(name)
    assert np.array_equal(read_all(name), image.convert("RGB"))


@pytest.mark.parametrize("colours", ["YCBCR", "RGB"])
def test_jpeg_tiles_are_decoded_as_openslide_does(colours):
    path = aperio("a.svs", PIXELS, "0,2527", compressionargs={"outcolorspace": colours})
    with openslide.OpenSlide(path) as theirs:
        assert np.array_equal(
            read_all(path), theirs.read_region((0, 0), 0, (301, 270)).convert("RGB")
        )
    assert np.abs(read_all(path) - PIXELS.astype(int)).mean() < 4
    assert open_slide(path).stated_mpp == (0.2527, 0.2527)


def test_jpeg_in_strips_and_in_planes():
    tiff("strips.tif", PIXELS, compression="jpeg", rowsperstrip=32)
    ome("a.ome.tif", np.moveaxis(PIXELS, 2, 0), "CYX", photometric="minisblack", compression="jpeg")
    for name in ("strips.tif", "a.ome.tif"):
        assert np.abs(read_all(name) - PIXELS.astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("layout", "tag"), [*product(["planes", "bare", "jfif"], ["RGB", "YCBCR"]), ("jpeg2000", "RGB")]
)
@pytest.mark.parametrize("stored", ["RGB", "YCbCr"])
@pytest.mark.parametrize("pixels", [PIXELS, np.full_like(PIXELS, 240)], ids=["tissue", "glass"])
def test_the_pixels_tell_rgb_from_ycbcr_whatever_the_tags_say(tag, stored, layout, pixels):
    samples = np.asarray(Image.fromarray(pixels).convert(stored))
    if layout == "planes":
        tiff("a.tif", np.moveaxis(samples, 2, 0), compression="jpeg", planarconfig="separate")
    elif layout == "jpeg2000":
        tiff("a.tif", samples, compression="jpeg2000")
    else:
        as_it_is = {"colorspace": "YCbCr", "outcolorspace": "YCbCr", "subsampling": "444"}
        jpeg = imagecodecs.jpeg8_encode(samples, 95, **as_it_is)
        strips = iter([jpeg if layout == "jfif" else jpeg[:2] + jpeg[20:]])
        shape = {"shape": pixels.shape, "dtype": "uint8", "rowsperstrip": 272}
        tiff("a.tif", strips, compression="jpeg", **shape)
    retag("a.tif", PhotometricInterpretation=tifffile.PHOTOMETRIC[tag])
    assert np.abs(read_all("a.tif") - pixels.astype(int)).mean() < 4


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_a_turned_picture_is_read_as_stored_and_takes_no_labels(cli, name):
    Path("set").mkdir()
    exif = Image.Exif()
    exif[274] = 3
    Image.fromarray(PIXELS).save(path := Path("set", name), exif=exif)
    DRAWN.to_csv("set/a.csv", index=False)
    assert np.abs(read_all(path) - PIXELS.astype(int)).mean() < 8
    others = ["eval set", f"classify {path} --cells set/a.csv"] if name == "a.jpg" else []
    for command in ("train pgt set --out model", *others):
        run = cli(*command.split(), "--mpp", 0.5)
        assert run.status == 1 and "orientation tag" in run.err


@pytest.mark.parametrize(("dpi", "mpp"), [(101_600, None), (50_800, 0.5), (40_968, 0.62)])
def test_a_resolution_that_overflowed_a_jpeg_is_not_believed(dpi, mpp):
    Image.fromarray(PIXELS).save("a.jpg", dpi=(dpi % 2**16,) * 2)
    assert open_slide(Path("a.jpg")).stated_mpp == (mpp and pytest.approx((mpp, mpp), abs=1e-4))


def test_the_padded_levels_of_a_dicom_show_the_tissue_in_its_place():
    image = Image.fromarray(np.pad(sample_field()[:240, :240], ((400, 0), (400, 0), (0, 0))))
    Path("slide").mkdir()
    for n in (1, 4):
        dicom(f"slide/{n}.dcm", np.asarray(image.reduce(n)), 0.5 * n)
    with open_slide(Path("slide")) as slide:
        assert slide.downsamples == (1, 4)  # by their sizes, 2.5
        part = slide.read((400, 400), 1, (60, 60))
    assert np.array_equal(part, image.reduce(4).crop((100, 100, 160, 160)))


def test_an_empty_level_is_passed_over():
    write_pyramid(Path("a.tif"), PIXELS, 0.5, "deflate")
    retag("a.tif", 1, TileByteCounts=0)
    overview = View(open_slide(Path("a.tif")), PixelSize(0.5, 0.5, "file"), 2.1).whole()
    assert overview.mean() == pytest.approx(PIXELS.mean(), abs=1)


def test_an_ome_pixel_size_in_other_units():
    units = {"PhysicalSizeY": 260, "PhysicalSizeXUnit": "nm", "PhysicalSizeYUnit": "nm"}
    slide = open_slide(ome("a.ome.tif", PIXELS, "YXS", 250, units))
    assert slide.stated_mpp == pytest.approx((0.25, 0.26)) and slide.downsamples[:2] == (1, 2)


@pytest.mark.parametrize("mpp", [(0.2527, 0.2527), (0.5029, 0.5029), (0.55, 0.55), (0.25, 0.5)])
def test_nuclei_do_not_drift_across_a_long_slide(model, mpp):
    pixels, drawn = draw_tissue(2400, 60)
    size = np.round(np.divide((1200, 30), mpp)).astype(int).tolist()
    tiff("long.tif", np.asarray(Image.fromarray(pixels).resize(size)), mpp, tile=(64, 64))
    found = pathcli.detect("long.tif", model=model)[["x", "y"]] * np.array(mpp) / 0.5
    assert agreement(found[found["x"] > 2000], drawn[drawn["x"] > 2000], radius=2) > 0.9


@pytest.mark.parametrize("pyramid", [True, False])
def test_a_coarse_view_is_the_same_with_or_without_a_pyramid(pyramid):
    image = Image.fromarray(sample_field()).resize((1283, 1027))
    if pyramid:
        write_pyramid(Path("a.tif"), np.asarray(image), 0.5, "deflate")
    else:
        tiff("a.tif", np.asarray(image), tile=(128, 128))
    view = View(open_slide(Path("a.tif")), PixelSize(0.5, 0.5, "file"), 8)
    assert np.abs(view.whole() - np.array(image.resize((80, 64)), int)).mean() < 3


def test_repeated_glass_is_decoded_once_and_missing_tiles_are_glass(model, monkeypatch):
    glass, tissue = np.full((256, 256, 3), 243, np.uint8), draw_tissue(256, 256)[0]
    tiles = (tissue if n == 410 else None if n % 3 == 1 else glass for n in range(40 * 40))
    shape = {"shape": (10240, 10240, 3), "dtype": "uint8"}
    tiff("canvas.tif", tiles, tile=(256, 256), compression="zstd", **shape)
    calls, decoded = [], segments.Segments.decoded
    monkeypatch.setattr(segments.Segments, "decoded", lambda *a: calls.append(1) or decoded(*a))
    found = pathcli.detect("canvas.tif", model=model)
    assert agreement(found[["x", "y"]] - 2560, draw_tissue(256, 256)[1]) > 0.97 and len(calls) < 40


def test_results_start_at_the_bounds(model):
    found = pathcli.detect(leica("a.scn", PIXELS), model=model)
    assert found.attrs["bounds_offset"] == [700, 300] and agreement(found, DRAWN) > 0.97


@pytest.mark.parametrize("fill", [(0, 0, 0, 0), (90, 20, 120, 0), (0, 0, 0, 255), (9, 7, 9, 255)])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_unscanned_areas_are_background(model, fill, name):
    canvas = Image.new("RGBA", (700, 500), fill)
    canvas.paste(Image.fromarray(PIXELS), (200, 100))
    canvas.save(name)
    found = pathcli.detect(name, model=model, mpp=0.5)
    assert agreement(found[["x", "y"]] - [200, 100], DRAWN) > 0.97
    assert found.attrs["tissue_mm2"] == pytest.approx(301 * 270 / 4e6, rel=0.15)


def test_an_icc_profile_is_ignored_and_that_is_recorded(model):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    path = aperio("a.svs", PIXELS, compression="deflate", iccprofile=profile)
    assert np.array_equal(read_all(path), PIXELS)
    assert pathcli.detect(path, model=model).attrs["icc_profile"] == "ignored"


def png_claiming(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT") + chunk(b"IEND")


def test_a_png_past_pillows_limit_is_read():
    Image.new("P", (13500, 13500)).save("large.png", compress_level=1)
    assert open_slide(Path("large.png")).size == (13500, 13500)


GREY, PLANES = PIXELS[..., 0], np.moveaxis(PIXELS, 2, 0)
DYED = {"Channel": {"Name": ["DAPI", "CK (Opal 520)", "CD8"]}}


def two_scenes(second, second_mpp=0.34607):
    def write(path):
        with tifffile.TiffWriter(path) as file:
            for pixels, mpp in ((PIXELS, 0.34605), (second, second_mpp)):
                sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
                file.write(pixels, metadata=sizes if ".ome" in path.name else None)

    return write


def without_tiles(write, tag="TileByteCounts"):
    def write_empty(path):
        write(path, PIXELS, tile=(256, 256), compression="jpeg")
        retag(path, **{tag: (0,) * 4})

    return write_empty


def cut(write, share):
    def write_part(path):
        write(path, PIXELS)
        path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])

    return write_part


def without_objective(path):
    """OpenSlide 4.0 follows a null pointer."""
    path.write_bytes(leica(path, PIXELS).read_bytes().replace(b"objective>", b"objectivo>"))


def huge_tiff(path):
    tiff(path, PIXELS, tile=(64, 64), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[name].overwrite(900_000, dtype=4)


REFUSED = [
    ("grey.tif", lambda p: tiff(p, GREY, photometric="minisblack", tile=(64, 64)), "greyscale"),
    ("grey.png", Image.fromarray(GREY.astype(np.uint16)).save, "greyscale"),
    ("grey-rgb.tif", lambda p: tiff(p, sample_field()[..., [1, 1, 1]]), "greyscale"),
    (
        "many.ome.tif",
        lambda p: ome(p, np.stack([GREY] * 7), "CYX", photometric="minisblack"),
        "7 ch",
    ),
    ("dyes.ome.tif", lambda p: ome(p, PLANES, "CYX", 0.5, DYED, photometric="minisblack"), "fluor"),
    ("dark.tif", lambda p: tiff(p, (255 - PIXELS[..., [0, 0, 0]]) // np.uint8([3, 2, 1])), "fluor"),
    ("stack.ome.tif", lambda p: ome(p, np.stack([PIXELS] * 4), "ZYXS"), "4 scenes, planes"),
    ("scenes.ome.tif", two_scenes(PIXELS[:20]), "2 scenes"),
    ("half.ome.tif", two_scenes(sample_field()[:135, :150]), "2 scenes"),
    ("half.tif", two_scenes(sample_field()[:135, :150]), "2 scenes"),
    ("coarser.ome.tif", two_scenes(PIXELS[:99, :99], 0.69), "2 scenes"),
    ("no-tiles.tif", without_tiles(tiff), "no pixels"),
    ("no-offsets.tif", without_tiles(tiff, "TileOffsets"), "no pixels"),
    ("no-tiles.svs", without_tiles(aperio), "no pixels"),
    ("clear.png", Image.new("RGBA", (99, 99)).save, "no pixels"),
    ("jxr.czi", lambda p: czi(p, PIXELS, jpeg_xr=True), "XR compression is not supported); save"),
    ("pages.tif", lambda p: [tiff(p, PIXELS, append=True) for _ in "ab"], "2 scenes"),
    ("lab.tif", Image.fromarray(PIXELS).convert("LAB").save, "CIELAB"),
    ("empty.svs", Path.touch, "empty"),
    ("text.png", lambda p: p.write_text("not a picture"), "not a slide"),
    ("folder.svs", Path.mkdir, "folder"),
    ("olympus.vsi", lambda p: tiff(p, PIXELS), "OME-TIFF"),
    ("alone.mrxs", lambda p: Image.fromarray(PIXELS).save(p, "JPEG"), "data folder"),
    ("bomb.png", lambda p: p.write_bytes(png_claiming(40_000, 40_000)), "limit"),
    ("bomb.tif", huge_tiff, "limit"),
    ("crash.scn", without_objective, "again"),
    ("cut.svs", cut(aperio, 0.8), "cut short"),
    ("cut.scn", cut(leica, 0.8), "again"),
    ("cut.tif", cut(tiff, 0.99), "cut short"),
    ("cut.ome.tif", cut(LOSSLESS["rgb.ome.tif"], 0.5), "again"),
    ("cut.png", cut(LOSSLESS["rgb.png"], 0.9), "again"),
    ("cut.jpg", cut(LOSSLESS["rgb.png"], 0.9), "again"),
]


@pytest.mark.parametrize(("name", "write", "cause"), REFUSED, ids=[own[0] for own in REFUSED])
def test_what_cannot_be_used_gets_one_line_and_leaves_nothing(cli, name, write, cause):
    write(Path(name))
    run = cli("detect", name, "--mpp", 0.5, "--out", "cells.csv", "--quiet")
    assert (run.status, run.err.count("\n")) == (1, 1) and name in run.err and cause in run.err
    assert list(Path().iterdir()) == [Path(name)]


@pytest.mark.parametrize("name", ["a.svs", "a.scn", "a.tif"])
def test_damage_inside_a_tile_is_placed_and_is_no_quiet_hole(model, name):
    pixels = draw_tissue(700, 500)[0]
    if name == "a.scn":
        leica(name, pixels, compression="jpeg")
    else:
        aperio(name, pixels, compression="jpeg" if name == "a.svs" else "deflate")
    with tifffile.TiffFile(name) as file, Path(name).open("r+b") as raw:
        raw.seek(file.pages[0].dataoffsets[-2] + file.pages[0].databytecounts[-2] // 2)
        raw.write(b"\xff\xd9" + bytes(100))
    with pytest.raises(InputError, match=r"damaged near x=\d+, y=\d+"):
        pathcli.detect(name, model=model)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_damage_inside_a_plain_image_is_refused(name):
    Image.fromarray(PIXELS).save(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2] + data[len(data) // 2 + 2000 :])
    with pytest.raises(InputError, match="again"):
        open_slide(Path(name))


def test_the_limit_on_plain_images_is_checked_before_decoding(monkeypatch):
    Image.fromarray(PIXELS).save("a.png")
    monkeypatch.setattr(plain, "MAX_HELD_PIXELS", 1000)
    monkeypatch.setattr(plain, "_decoded", None)
    with pytest.raises(InputError, match="tiled TIFF"):
        open_slide(Path("a.png"))


def test_all_five_commands_read_an_ome_tiff(cli, crowding):
    Path("set").mkdir()
    for name in "ab":
        LOSSLESS["16-bit-channels.ome.tiff"](f"set/{name}.ome.tif", PIXELS)
        DRAWN.assign(**{"class": ""}).to_csv(f"set/{name}.ome.csv", sep=";", decimal=",")
    for command in (
        "detect set/a.ome.tif",
        "classify set/a.ome.tif --cells set/a.ome.csv",
        f"subtype set/a.ome.tif --model {crowding.model}",
        "eval set",
        "train pgt set --init pgt-compact --steps 1 --out model",
    ):
        assert cli(*command.split()).status == 0


def test_the_real_slides(real_data, model):
    slides = real_data / "slides"
    with openslide.OpenSlide(slides / "cmu-1-small-region.svs") as theirs:
        expected = theirs.read_region((0, 0), 0, theirs.dimensions).convert("RGB")
    assert np.array_equal(read_all(slides / "cmu-1-small-region.svs"), expected)
    assert pathcli.detect(slides / "small.svs", model=model).attrs["mpp"] == 0.499
    for name in ("boxes.tiff", "jpeg2000-no-pixel-size.svs"):
        with pytest.raises(InputError, match="no pixel size"):
            pathcli.detect(slides / name, model=model)


def test_a_dicom_folder_is_one_slide_named_for_the_folder(real_data, model):
    for folder in ("cohort/1.2.840.7", "cohort/other"):
        Path(folder).mkdir(parents=True)
    shutil.copy(real_data / "slides" / "dicom" / "sm_image.dcm", "cohort/1.2.840.7/IM0001")
    for given in ("cohort", "cohort/1.2.840.7"):
        (report,) = pathcli.detect_to_files(given, model=model)
        assert (report["output"], report["mpp"]) == ("1.2.840.7.geojson", 0.499)
    assert pathcli.detect("cohort/1.2.840.7", model=model).attrs["mpp"] == 0.499


@pytest.mark.parametrize(("dtype", "factor", "fill"), [("uint16", 16, 65535), ("float32", 1, 257)])
def test_fill_and_hot_pixels_do_not_set_the_depth(dtype, factor, fill):
    deep = PIXELS.astype(dtype) * factor
    deep[:150], deep[200, 200] = fill, 4500
    read = read_all(tiff("a.tif", deep, tile=(64, 64)))
    assert (read[:150] == 255).all() and np.array_equal(read[150:200], PIXELS[150:200])


def test_a_page_of_half_the_size_is_not_taken_for_a_level():
    with tifffile.TiffWriter("a.tif") as file:
        for pixels in (PIXELS, np.zeros_like(PIXELS[::2, ::2])):
            file.write(pixels, metadata=None)
    assert open_slide(Path("a.tif")).downsamples == (1,)


def test_a_flattened_ome_pyramid_and_its_label_are_no_scenes():
    levels = [(PIXELS[::n, ::n], 0.5, f"level {n}") for n in (1, 2, 8, 16)]
    levels.append((np.pad(PIXELS[::2, ::2], ((0, 9), (0, 9), (0, 0))), 1, "padded"))
    others = [(PIXELS[:99], 20, ""), (sample_field()[:135, :150], 0.5, "label image")]
    with tifffile.TiffWriter("a.ome.tif") as file:
        for pixels, mpp, name in levels + others:
            file.write(pixels, metadata={"PhysicalSizeX": mpp, "PhysicalSizeY": mpp, "Name": name})
    assert np.array_equal(read_all("a.ome.tif"), PIXELS)


@pytest.mark.parametrize("width", [301, 200])
def test_an_ome_description_that_was_copied_to_another_file(width):
    with tifffile.TiffFile(ome("a.ome.tif", PIXELS, "YXS", 0.25)) as original:
        options = {
            "description": original.ome_metadata.encode(),
            "metadata": None,
            "tile": (64, 64),
        }
    with tifffile.TiffWriter("copy.tif") as file:
        for step in (1, 2):
            file.write(PIXELS[::step, :width:step], subfiletype=step - 1, **options)
    slide = open_slide(Path("copy.tif"))
    assert slide.size == (width, 270) and slide.downsamples[:2] == (1, 2)
    assert slide.stated_mpp == ((0.25, 0.25) if width == 301 else None)


def test_a_jpeg_padded_with_zeros_is_whole():
    Image.fromarray(PIXELS).save("a.jpg")
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes()[:-2] + bytes(99) + b"\xff\xd9")
    assert np.array_equal(read_all("a.jpg"), read_all("b.jpg"))


def test_each_strip_is_decoded_once_for_a_row_of_tiles(monkeypatch):
    tiff("a.tif", np.zeros((3200, 64, 3), np.uint8), compression="zlib", rowsperstrip=16)
    calls, decoded = [], segments.Segments.decoded
    monkeypatch.setattr(segments.Segments, "decoded", lambda *a: calls.append(1) or decoded(*a))
    slide = open_slide(Path("a.tif"))
    for left in range(3):
        slide.read((left, 8), 0, (8, 2900))
    assert len(calls) == 182


def test_a_dicom_file_hides_no_other_slide(real_data, slide):
    shutil.copy(real_data / "slides" / "dicom" / "sm_image.dcm", "d.dcm")
    assert [own["input"] for own in pathcli.detect_to_files(".")] == ["d.dcm", "slide.tiff"]
