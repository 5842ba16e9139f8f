"""What an OME-TIFF's XML says about its picture."""

import re
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tifffile

from pathcli.slides.slide import Pair

# ImageJ's spellings too.
UM_PER_UNIT = {
    **dict.fromkeys(["µm", "\u03bcm", "um", "micron", "microns", "\\u00B5m"], 1.0),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
}
DYES = r"dapi|hoechst|fitc|tritc|gfp|alexa|opal|\bcy\d|\baf\d|texas"
COLOUR_NAMES = ["red", "green", "blue"]


class Picture(NamedTuple):
    mpp: tuple[float, float] | None = None
    channels: tuple[str, ...] = ()
    scenes: int = 1  # pictures of this pixel size; a label or an overview has another

    @property
    def fluorescent(self) -> bool:
        return any(re.search(DYES, name) for name in self.channels)

    def in_rgb_order(self, level: tifffile.TiffPageSeries) -> list[Any]:
        pages = list(level.pages)
        if len(pages) == 3 and sorted(self.channels) == sorted(COLOUR_NAMES):
            return [pages[self.channels.index(name)] for name in COLOUR_NAMES]
        return pages


def describe(tiff: tifffile.TiffFile, size: Pair) -> Picture:
    """The picture of that size."""
    pictures = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image/{*}Pixels")
    same_size = [
        own for own in pictures if tuple(int(own.get(f"Size{a}", 0)) for a in "XY") == size
    ]
    if not same_size:
        raise ValueError("its OME description does not fit its pixels")
    pixels, mpp = same_size[0], _mpp(same_size[0])
    names = tuple(own.get("Name", "").lower() for own in pixels.iterfind("{*}Channel"))
    return Picture(mpp, names, [*map(_mpp, pictures)].count(mpp) if mpp else len(same_size))


def _mpp(pixels: ElementTree.Element) -> tuple[float, float] | None:
    across, down = (
        float(pixels.get(name, 0)) * UM_PER_UNIT.get(pixels.get(f"{name}Unit", "µm"), 0)
        for name in ("PhysicalSizeX", "PhysicalSizeY")
    )
    return (across, down or across) if across else None
