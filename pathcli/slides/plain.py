"""PNG, JPEG, BMP and WebP: a slide with one level, held in memory."""

import math
import re
from contextlib import suppress
from pathlib import Path

import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from pathcli.slides.colour import on_glass, to_8_bits, white_level
from pathcli.slides.pixel_size import PRINT_MPP
from pathcli.slides.slide import MAX_HELD_PIXELS, Pair, Slide

READERS = (PngImageFile, JpegImageFile, BmpImageFile, WebPImageFile)


class PlainImage(Slide):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with _open(path) as image:
            self.size = image.size
            self._check_size(self.size, MAX_HELD_PIXELS, "save it as a tiled TIFF")
            if Image.getmodebase(image.mode) == "L":
                raise self._not_colour()
            self.stated_mpp, decoded = _stated_mpp(image), _decoded(image, path)
            if decoded.mode == "RGBA" and not decoded.getbbox():
                raise self._no_pixels()
            self._pixels = on_glass(decoded)
            with suppress(SyntaxError, ValueError):  # no viewer obeys a broken tag
                self.orientation = image.getexif().get(ExifTags.Base.Orientation, 1)

    def read(self, corner: Pair, level: int, size: Pair) -> Image.Image:
        return self._pixels.crop((*corner, corner[0] + size[0], corner[1] + size[1]))

    def close(self) -> None:
        self._pixels.close()


def _open(path: Path) -> ImageFile.ImageFile:
    """`Image.open` has a lower pixel limit, which can be raised only for the whole program."""
    with path.open("rb") as file:
        start = file.read(16)
    for reader in READERS:
        accepts = Image.OPEN[str(reader.format)][1]
        if accepts and accepts(start):
            with suppress(SyntaxError):
                return reader(path)
    raise UnidentifiedImageError


def _stated_mpp(image: Image.Image) -> tuple[float, float] | None:
    dpi = [float(value) for value in image.info.get("dpi", ())]
    if not dpi or not all(0 < value < math.inf for value in dpi):
        return None
    if image.info.get("jfif_unit") == 1 and not _is_round(dpi[0]) and _is_round(dpi[0] + 2**16):
        return None  # it overflowed JPEG's 16 bits, as anything finer than 0.39 µm/px does
    return 25400 / dpi[0], 25400 / dpi[1]


def _is_round(dpi: float) -> bool:
    """Whether it is a pixel size of three decimals, or a printer's resolution."""
    return dpi <= 25400 / PRINT_MPP or abs(25400 / round(25400 / dpi, 3) - dpi) < 1


def _decoded(image: ImageFile.ImageFile, path: Path) -> Image.Image:
    """Pillow alone decodes past damage, and keeps only the high byte of 16 bits."""
    if image.format == "PNG":
        with _open(path) as again:
            again.verify()
        if ";16" in str(image.tile[0].args):
            from imagecodecs import png_decode

            pixels = png_decode(path.read_bytes())
            return Image.fromarray(to_8_bits(pixels, white_level(pixels) or 255))
    elif image.format == "JPEG":
        _check_jpeg(path.read_bytes())
    image.load()
    return image


def _check_jpeg(data: bytes) -> None:
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1)
    except ValueError as error:
        spare = re.search(r"(\d+) extraneous bytes before marker 0xd9", str(error))
        padded = spare and bytes(int(spare[1])) + b"\xff\xd9" in data
        if "Corrupt" in str(error) and not padded:  # its other complaints are about rare layouts
            raise
