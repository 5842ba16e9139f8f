"""The tiles or strips of one level of a TIFF."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray
from PIL import Image

from pathcli.slides.colour import is_ycbcr
from pathcli.slides.slide import Pair

RAW_ROWS = 64  # an uncompressed strip of any height can be read a part at a time
ADOBE = b"\xff\xd8\xff\xee\x00\x0eAdobe\x00\x64\0\0\0\0"  # the next byte is 1 for YCbCr, 0 for RGB
SAMPLED_SEGMENTS = 4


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
        self._is_jpeg = (page.compression, page.bitspersample) == (7, 8)
        self._is_jpeg &= page.shaped[-1] in (1, 3)
        self._is_ycbcr = False  # so that the samples that tell come as they are stored
        self._is_ycbcr = self._holds_ycbcr()

    @property
    def is_empty(self) -> bool:
        return not self._places.all(axis=-1).any()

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
                planes.append(file.read(count) if offset else b"")
        return tuple(planes)

    def decoded(self, data: tuple[bytes, ...], size: Pair) -> NDArray[Any]:
        """(H, W, samples). YCbCr of 8 bits comes as RGB."""
        planes = [self._plane(own, size)[: size[1], : size[0]] for own in data]
        if any(plane.shape[1::-1] != size for plane in planes):
            raise ValueError("a tile is too small")
        samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
        if self._is_ycbcr and not (self._is_jpeg and len(planes) == 1):
            return np.asarray(Image.frombytes("YCbCr", size, samples.tobytes()).convert("RGB"))
        return samples

    def spread(self) -> Iterator[NDArray[Any]]:
        """The samples of each segment, in a fixed, random order."""
        return (samples for _, samples in self._each(self._shuffled()))

    def fullest(self) -> list[tuple[Pair, NDArray[Any]]]:
        """The corners and samples of a few that compress worst, and so show tissue."""
        order, counts = self._shuffled(), self._places[..., 1].sum(axis=2).ravel()
        order = order[np.argsort(-counts[order], kind="stable")]
        return list(islice(self._each(order[: 4 * SAMPLED_SEGMENTS]), SAMPLED_SEGMENTS))

    def _shuffled(self) -> NDArray[np.int64]:
        return np.random.default_rng(0).permutation(math.prod(self.grid))

    def _each(self, numbers: NDArray[np.int64]) -> Iterator[tuple[Pair, NDArray[Any]]]:
        for row, column in (divmod(number, self.grid[0]) for number in numbers.tolist()):
            with suppress(Exception):  # damage is reported, with its place, when it is read
                if any(data := self.encoded(column, row)):
                    corner = column * self.step[0], row * self.step[1]
                    yield corner, self.decoded(data, self.size_of(column, row))

    def _holds_ycbcr(self) -> bool:
        page, tagged = self._page, self._page.photometric == tifffile.PHOTOMETRIC.YCBCR
        is_lossy = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
        has_three = self._places.shape[2] * page.shaped[-1] == 3
        if not (has_three and page.dtype == np.uint8 and (tagged or is_lossy)):
            return False
        if is_lossy and page.shaped[-1] == 3:  # only plain JPEG's decoder can be told to leave it
            tagged = self._is_jpeg and (tagged or page.is_jfif)
        parts = [own.reshape(-1, 3)[:: 1 + own.size // 15_000] for _, own in self.fullest()]
        return is_ycbcr(np.concatenate(parts), tagged) if parts else tagged

    def _plane(self, data: bytes, size: Pair) -> NDArray[Any]:
        page: Any = self._page
        if self._raw:
            shape = size[1], size[0], page.shaped[-1]
            stored = page.dtype.newbyteorder(page.parent.byteorder)
            return np.frombuffer(data, stored, math.prod(shape)).reshape(shape)
        if self._is_jpeg:  # unlike tifffile's decoder, this one reports damage
            tables = _bare(page.jpegtables or b"")[:-2]
            whole = ADOBE + bytes([self._is_ycbcr]) + tables + _bare(data)
            return simplejpeg.decode_jpeg(whole, "RGB" if page.shaped[-1] == 3 else "GRAY")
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


def _bare(jpeg: bytes) -> bytes:
    """Without its start, or the notes that would tell the decoder what its colours are."""
    start = 2
    while b"\xff\xe0" <= jpeg[start : start + 2] <= b"\xff\xfe":
        start += 2 + int.from_bytes(jpeg[start + 2 : start + 4])
    return jpeg[start:]
