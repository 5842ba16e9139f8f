"""The tiles or strips of one level of a TIFF."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from pathcli.slides.slide import Pair

RAW_ROWS = 64  # an uncompressed strip of any height can be read a part at a time
ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # "these samples are not YCbCr"


class Segments:
    def __init__(self, pages: Sequence[Any], lock: threading.Lock) -> None:
        """A page for each channel, or one for all. `lock` guards the file's position."""
        if any(page is None or page.parent is not pages[0].parent for page in pages):
            raise ValueError("some of its channels are missing, or in other files")
        self._page: tifffile.TiffPage = pages[0].keyframe
        page, self._lock = self._page, lock
        self.size, self.tiled = (page.imagewidth, page.imagelength), page.is_tiled
        strip = page.imagewidth, min(page.rowsperstrip, page.imagelength)
        self.step = (page.tilewidth, page.tilelength) if self.tiled else strip
        planes = len(pages) * page.shaped[0]
        offsets, counts = (
            np.concatenate([getattr(own, name) for own in pages]).astype(np.int64)
            for name in ("dataoffsets", "databytecounts")
        )
        if (offsets + counts).max() > page.parent.filehandle.size:
            raise ValueError("it is cut short")
        self.grid = self._grid()
        if not len(offsets) == len(counts) == planes * math.prod(self.grid):
            raise ValueError("its list of tiles or strips is not whole")
        places = np.stack([offsets, counts], axis=1).reshape(planes, *self.grid[::-1], 2)
        self._raw = page.compression == 1 and page.predictor == 1 and not self.tiled
        self._raw &= page.bitspersample % 8 == 0 and not page.is_subsampled
        if self._raw and self.grid == (1, 1):
            places = self._in_parts(places)
        self._places = places.transpose(1, 2, 0, 3)
        self._decode = page.decode  # set up here, since that moves the file's position
        self._jpeg_start = _jpeg_start(page)

    def size_of(self, column: int, row: int) -> Pair:
        """Without the padding past the picture's edge."""
        width, height = self.step
        return min(width, self.size[0] - column * width), min(height, self.size[1] - row * height)

    def encoded(self, column: int, row: int) -> tuple[bytes, ...]:
        """The bytes of each plane."""
        file, planes = self._page.parent.filehandle, []
        with self._lock:
            for offset, count in self._places[row, column].tolist():
                file.seek(offset)
                planes.append(file.read(count))
        return tuple(planes)

    def decoded(self, data: tuple[bytes, ...], size: Pair) -> NDArray[Any]:
        """(H, W, samples)"""
        planes = [self._plane(own, size)[: size[1], : size[0]] for own in data]
        if any(plane.shape[1::-1] != size for plane in planes):
            raise ValueError("a tile is too small")
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def _plane(self, data: bytes, size: Pair) -> NDArray[Any]:
        page: Any = self._page
        if self._raw:
            shape = size[1], size[0], page.shaped[-1]
            stored = page.dtype.newbyteorder(page.parent.byteorder)
            return np.frombuffer(data, stored, math.prod(shape)).reshape(shape)
        if self._jpeg_start:  # unlike tifffile's decoder, this one reports damage
            colours = "RGB" if page.shaped[-1] == 3 else "GRAY"
            return simplejpeg.decode_jpeg(self._jpeg_start + data[2:], colours)
        # The number only tells it how many rows a strip has.
        number = self.grid[1] - 1 if not self.tiled and size[1] < self.step[1] else 0
        segment: Any = self._decode(data, number, jpegtables=page.jpegtables)[0]
        return segment[0]

    def _grid(self) -> Pair:
        return math.ceil(self.size[0] / self.step[0]), math.ceil(self.size[1] / self.step[1])

    def _in_parts(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        self.step = self.size[0], RAW_ROWS
        self.grid = self._grid()
        count = RAW_ROWS * self.size[0] * self._page.shaped[-1] * self._page.bitspersample // 8
        parts = places.repeat(self.grid[1], axis=1)
        parts[:, :, 0, 0] += count * np.arange(self.grid[1])
        parts[..., 1] = count
        return parts


def _jpeg_start(page: tifffile.TiffPage) -> bytes | None:
    """What makes an 8-bit tile a whole JPEG file."""
    if (page.compression, page.bitspersample) != (7, 8) or page.shaped[-1] not in (1, 3):
        return None
    as_rgb = (page.photometric, page.shaped[-1]) == (tifffile.PHOTOMETRIC.RGB, 3)
    as_rgb &= not page.is_jfif
    return b"\xff\xd8" + ADOBE_RGB * as_rgb + (page.jpegtables or b"")[2:-2]
