"""Which of a TIFF's pictures is the slide, and what its tags and descriptions say of it."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import tifffile
from tifffile import TiffFile, TiffPage, TiffPageSeries

from pathcli.slides.pixel_size import AGREEMENT, COARSEST_MPP
from pathcli.slides.slide import Pair

# By OME's names, ImageJ's, and the numbers of the ResolutionUnit tag.
UM_PER_UNIT: dict[Any, float] = {
    **dict.fromkeys(["µm", "\u03bcm", "um", "micron", "microns", "\\u00B5m", 5], 1),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, 2: 25400, 3: 1e4, 4: 1e3},
}
DYES = r"dapi|hoechst|fitc|tritc|gfp|alexa|opal|\bcy\d|\baf\d|texas"
COLOUR_NAMES = ["red", "green", "blue"]
NOT_SCENES = "label|macro|thumbnail|overview"
MOST_COMPARED = 8  # a picture of the same proportions that is yet smaller is a thumbnail


class Described(NamedTuple):
    """A picture in an OME description."""

    mpp: tuple[float, float] | None = None
    channels: tuple[str, ...] = ()


def open_tiff(path: Path) -> TiffFile:
    """libvips copies an OME description to files whose pages it no longer describes."""
    with TiffFile(path) as tiff:
        if not tiff.pages:
            raise ValueError("it is cut short")
        first, *second = tiff.pages[:2]
        stale = tiff.is_ome and (
            not any(_size(page.aspage()) in _describe(tiff) for page in (first, *second))
            or any(page.aspage().is_reduced for page in second)
        )
    return TiffFile(path, is_ome=False) if stale else TiffFile(path)


class Layout:
    def __init__(self, tiff: TiffFile) -> None:
        self._tiff, self._described = tiff, _describe(tiff)
        self._series = series = max(tiff.series, key=lambda own: math.prod(_size(own.keyframe)))
        self.page, self.size = series.keyframe, _size(series.keyframe)
        self._own = self._described.get(self.size, Described())
        self.colours: str = getattr(self.page.photometric, "name", "unknown")
        # Where a pixel has several samples, some writers call those the channels.
        in_pages = "C" in series.axes and self.page.samplesperpixel == 1
        self._channel_pages = series.shape[series.axes.index("C")] if in_pages else 1
        # tifffile takes any page of half the size for a level.
        others = [level for own in tiff.series for level in own.levels if level is not series]
        self._others = list(filter(self._may_be_scene, others))

    @property
    def channels(self) -> int:
        """Alpha and one mask, as Photoshop adds them, do not count."""
        extra = 0 if self.colours.startswith("MINIS") else min(len(self.page.extrasamples), 2)
        return self._channel_pages * self.page.samplesperpixel - extra

    @property
    def names_dyes(self) -> bool:
        return any(re.search(DYES, name) for name in self._own.channels)

    @property
    def pictures(self) -> int:
        """Scenes, planes and pages, any of which might be the one that the user means."""
        if len(self._series.pages) < self._channel_pages:
            raise ValueError("its channels have no pages of their own; OME-TIFF's do")
        planes = len(self._series.pages) // self._channel_pages * self.page.imagedepth
        return planes + sum(not self._downsample(own) for own in self._others)

    @property
    def possible_copies(self) -> list[list[Any]]:
        """The pages of smaller pictures: unmarked levels or other scenes, as their pixels tell."""
        near = (own for own in self._others if 1 < self._downsample(own) <= MOST_COMPARED)
        return [list(own.pages)[: self._channel_pages] for own in near]

    @property
    def from_scanner(self) -> bool:
        return bool(self._aperio_mpp or self._tiff.is_qpi)

    @property
    def levels(self) -> list[list[Any]]:
        """Each one's pages, in the order red, green, blue. Half a size alone makes no level."""
        full, *smaller = self._series.levels
        flagged = filter(self._is_level, smaller)
        levels, names = [list(level.pages) for level in (full, *flagged)], self._own.channels
        if self._channel_pages == 3 and sorted(names) == sorted(COLOUR_NAMES):
            return [[pages[names.index(name)] for name in COLOUR_NAMES] for pages in levels]
        return levels

    @property
    def mpp(self) -> tuple[float, float] | None:
        tiff, page = self._tiff, self.page
        if aperio := self._aperio_mpp:
            return aperio, aperio
        unit: Any = page.resolutionunit
        if unit == tifffile.RESUNIT.NONE:
            unit = (tiff.imagej_metadata or {}).get("unit")
        length, (across, down) = UM_PER_UNIT.get(unit), page.resolution
        tagged = (length / across, length / down) if length and across and down else None
        return self._own.mpp or tagged

    @property
    def _aperio_mpp(self) -> float | None:
        found = self._tiff.is_svs and re.search(r"\|MPP = (\d+[.,]?\d*)", self.page.description)
        return float(found[1].replace(",", ".")) if found else None

    def _is_level(self, other: TiffPageSeries) -> bool:
        is_aperios = self._tiff.is_svs and other in self._series.levels
        return is_aperios or other.keyframe.is_reduced or other.keyframe.is_subifd

    def _may_be_scene(self, other: TiffPageSeries) -> bool:
        """Labels and macros have such names, or coarse pixels, or few."""
        size = _size(other.keyframe)
        if self._is_level(other) or re.search(NOT_SCENES, other.name.lower()):
            return False
        if self._own.mpp and (mpp := self._described.get(size, Described()).mpp):
            shrink = mpp[0] / self._own.mpp[0]
            spans_it = math.isclose(size[0] * shrink, self.size[0], rel_tol=AGREEMENT)
            is_padded_level = shrink > 1.5 and spans_it
            return mpp[0] <= max(COARSEST_MPP, self._own.mpp[0]) and not is_padded_level
        return math.prod(size) > math.prod(self.size) / 10

    def _downsample(self, other: TiffPageSeries) -> float:
        """0 unless it has the size of a smaller copy."""
        size = _size(other.keyframe)
        return (size[0] < 0.6 * self.size[0] and downsample_of(size, self.size)) or 0


def downsample_of(level: Pair, full: Pair) -> float | None:
    """Whole if it can be: a level's rounded size would stretch it by up to a pixel."""
    ratio = max(full) / max(level)
    for downsample in (round(ratio) or ratio, ratio):
        if all(abs(whole / downsample - own) < 1.5 for own, whole in zip(level, full, strict=True)):
            return downsample
    return None


def _size(page: TiffPage) -> Pair:
    return page.imagewidth, page.imagelength


def _describe(tiff: TiffFile) -> dict[Pair, Described]:
    """The pictures of its OME description, by their sizes."""
    if not (first := tiff.pages.first).is_ome:
        return {}
    described = {}
    for pixels in ElementTree.fromstring(first.description).iterfind("{*}Image/{*}Pixels"):
        across, down = (
            float(pixels.get(name, 0)) * UM_PER_UNIT.get(pixels.get(f"{name}Unit", "µm"), 0)
            for name in ("PhysicalSizeX", "PhysicalSizeY")
        )
        names = tuple(own.get("Name", "").lower() for own in pixels.iterfind("{*}Channel"))
        size = int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))
        described[size] = Described((across, down or across) if across else None, names)
    return described
