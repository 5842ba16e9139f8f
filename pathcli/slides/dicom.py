"""DICOM slides, whose smaller levels may be padded."""

import math
import mmap
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from pathcli.slides.scanned import ScannedSlide
from pathcli.slides.slide import Pair

# Tags as explicit little-endian DICOM, the only kind that OpenSlide reads, writes them.
SPACING = rb"\x28\0\x30\0DS.\0 *(\d*\.?\d+(?:[eE][-+]?\d+)?)"
COLUMNS_AND_ROWS = rb"\x48\0\x06\0UL\x04\0(.{4})\x48\0\x07\0UL\x04\0(.{4})"
HEADER_BYTES = 64_000_000  # an ICC profile comes before the spacing


class DicomSlide(ScannedSlide):
    """OpenSlide takes a level's scale from its size, but Philips pads each to whole tiles."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        super().__init__(path, files[0])
        spacings = dict(filter(None, map(_size_and_spacing, files)))
        full = spacings.get(self._file.dimensions) or math.inf
        self.downsamples = tuple(
            _unpadded(downsample, spacings.get(size, 0) / full)
            for size, downsample in zip(self._file.level_dimensions, self.downsamples, strict=True)
        )

    def read(self, corner: Pair, level: int, size: Pair) -> Image.Image:
        error = self._file.level_downsamples[level] / self.downsamples[level]
        return super().read((round(corner[0] * error), round(corner[1] * error)), level, size)


def _unpadded(by_size: float, by_spacing: float) -> float:
    """Padding only enlarges a level; a spacing that says otherwise was not updated."""
    if by_spacing < 1.001 * by_size:
        return by_size
    whole = round(by_spacing)  # spacings are written with few digits
    return whole if math.isclose(whole, by_spacing, rel_tol=0.005) else by_spacing


def _size_and_spacing(path: Path) -> tuple[Pair, float] | None:
    """OpenSlide gives the tags of the largest level alone."""
    if not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        size, spacing = (
            (found := re.compile(tag, re.DOTALL).search(data, 0, HEADER_BYTES)) and found.groups()
            for tag in (COLUMNS_AND_ROWS, SPACING)
        )
    if not size or not spacing:
        return None
    width, height = (int.from_bytes(side, "little") for side in size)
    return (width, height), float(spacing[0])
