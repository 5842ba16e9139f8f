"""One interface to whole slides and plain images.

There are two coordinate planes. Both are continuous: a pixel's centre is at .5.

- Slide pixels: full resolution, from the top left of the image as QuPath shows it, which is
  OpenSlide's level 0 less its bounds offset. Every result and label is in these.
- View pixels: the same picture resampled to another pixel size (see `view.py`).
"""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Self

import openslide
from PIL import Image, UnidentifiedImageError

from pathcli.errors import InputError

GLASS = (255, 255, 255)
MAX_PLAIN_PIXELS = 1_000_000_000  # a plain image is held in memory whole
PLAIN_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "WEBP"]
PLAIN_SUFFIXES = {".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".webp"}
SCANNER_SUFFIXES = {
    ".svs",
    ".ndpi",
    ".mrxs",
    ".scn",
    ".bif",
    ".vms",
    ".vmu",
    ".svslide",
    ".czi",
    ".dcm",
}

Image.MAX_IMAGE_PIXELS = MAX_PLAIN_PIXELS


class Slide(ABC):
    size: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    downsamples: tuple[float, ...] = (1.0,)
    stated_mpp: tuple[float, float] | None = None  # what the file claims, believable or not

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def read(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """RGB pixels of a level, from a corner in slide pixels. Threads may call this at once."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WholeSlide(Slide):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = openslide.OpenSlide(path)
        properties = self._file.properties
        bounds = {
            "x": 0,
            "y": 0,
            "width": self._file.dimensions[0],
            "height": self._file.dimensions[1],
        }
        x, y, width, height = (
            int(properties.get(f"openslide.bounds-{name}", whole)) for name, whole in bounds.items()
        )
        self.offset, self.size = (x, y), (width, height)
        self.downsamples = self._file.level_downsamples
        if across := properties.get("openslide.mpp-x"):
            self.stated_mpp = (float(across), float(properties.get("openslide.mpp-y", across)))

    def read(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        location = (corner[0] + self.offset[0], corner[1] + self.offset[1])
        try:
            return _on_glass(self._file.read_region(location, level, size))
        except openslide.OpenSlideError as error:
            raise InputError(
                f"{self.path} is damaged near x={corner[0]}, y={corner[1]} ({error}); "
                "copy or export it again"
            ) from error

    def close(self) -> None:
        self._file.close()


class PlainImage(Slide):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with Image.open(path, formats=PLAIN_FORMATS) as image:
            if image.width * image.height > MAX_PLAIN_PIXELS:
                raise Image.DecompressionBombError
            if Image.getmodebase(image.mode) == "L":
                raise InputError(
                    f"{path} is greyscale or fluorescence; pathcli needs H&E in colour"
                )
            self.size = image.size
            dpi = [float(value) for value in image.info.get("dpi", ())]
            if dpi and all(0 < value < math.inf for value in dpi):
                self.stated_mpp = (25400 / dpi[0], 25400 / dpi[1])
            self._pixels = _on_glass(image)

    def read(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        return self._pixels.crop((*corner, corner[0] + size[0], corner[1] + size[1]))

    def close(self) -> None:
        self._pixels.close()


def open_slide(path: Path) -> Slide:
    if not path.is_file():
        raise InputError(
            f"{path} is a folder, not a slide" if path.is_dir() else f"{path} does not exist"
        )
    try:
        if openslide.OpenSlide.detect_format(path):
            return WholeSlide(path)
        if path.suffix.lower() in SCANNER_SUFFIXES:  # Pillow might open its thumbnail
            raise InputError(
                f"{path} is empty, cut short or without its data folder; copy it again, whole"
            )
        return PlainImage(path)
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not a slide or image that pathcli reads, or is cut short; "
            "it reads OpenSlide's formats, PNG, JPEG and RGB TIFF"
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is past the limit of {MAX_PLAIN_PIXELS:,} pixels for a plain image; "
            "save it as a tiled TIFF"
        ) from error
    except (openslide.OpenSlideError, OSError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} cannot be read ({error}); copy or export it again") from error


def list_slides(folder: Path) -> list[Path]:
    """The slides directly in a folder, without hidden files or pathcli's own previews."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in PLAIN_SUFFIXES | SCANNER_SUFFIXES
        and not path.name.startswith(".")
        and not path.name.endswith(".preview.png")
        and not path.is_dir()
    )


def identity(path: Path) -> str:
    """The same for two paths to one slide: any file of a DICOM series opens all of it."""
    if path.suffix.lower() == ".dcm":
        with suppress(openslide.OpenSlideError, KeyError), openslide.OpenSlide(path) as file:
            return file.properties["dicom.SeriesInstanceUID"]
    return str(path.resolve())


def _on_glass(image: Image.Image) -> Image.Image:
    """Transparent pixels were never scanned."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    glass = Image.new("RGB", image.size, GLASS)
    glass.paste(image, mask=image)
    return glass
