"""TIFF, OME-TIFF and Aperio's JPEG, read by region: tiled or in strips, with or without levels."""

import logging
import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from pathcli.errors import InputError
from pathcli.slides.colour import on_glass, to_8_bits, white_level
from pathcli.slides.segments import Segments
from pathcli.slides.slide import MAX_HELD_PIXELS, Pair, Slide
from pathcli.slides.tiff_layout import Layout, downsample_of

MODES = {"RGB": "RGB", "YCBCR": "YCbCr", "SEPARATED": "CMYK", "PALETTE": "P", "MINISBLACK": "RGB"}
SHRINKS = (8, 16)  # levels made up from the coarsest, so that an overview needs no pyramid
CACHED_PIXELS = 16_000_000
CACHED_ROWS = 3000  # of strips: what a row of the network's tiles spans at the finest pixel size
SURVEYED_SEGMENTS = 16
COMPARED_PX = 128
LEAST_LIKENESS = 0.3  # the correlation of a smaller copy with the picture

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its faults become our errors


class Level(NamedTuple):
    segments: Segments
    shrink: int
    downsample: float


class TiffSlide(Slide):
    def __init__(self, path: Path, tiff: tifffile.TiffFile) -> None:
        super().__init__(path)
        self._tiff, layout, lock = tiff, Layout(tiff), threading.Lock()
        self.size, self.stated_mpp = layout.size, layout.mpp
        self.from_scanner = layout.from_scanner
        self.orientation = layout.page.tags.valueof("Orientation", 1)
        self._check_size(self.size)
        self._mode = self._check_kind(layout)

        stored = [Segments(pages, lock) for pages in layout.levels]
        full = stored[0]
        self._check_size(full.step, MAX_HELD_PIXELS, "save it as a tiled TIFF")
        if full.is_empty:
            raise self._no_pixels()
        self._colours: Any = layout.page.colormap
        is_deep = layout.page.dtype != np.uint8 and self._mode != "P"
        self._white = _find_white(full) if is_deep else 255
        self._levels = _levels([own for own in stored if not own.is_empty])
        self.downsamples = tuple(level.downsample for level in self._levels)

        width, height = full.step
        room = max(4, CACHED_PIXELS // width // height) if full.tiled else CACHED_ROWS // height + 2
        # Threads that read side by side want the same strips, so they take turns.
        self._turn = nullcontext() if full.tiled else threading.Lock()
        self._segment = lru_cache(room)(self._read_segment)
        self._shrunk = lru_cache(64)(self._decode)  # by content: glass is often one tile repeated

        smaller = (Segments(pages, lock) for pages in layout.possible_copies)
        if (count := layout.pictures + sum(map(self._differs, smaller))) > 1:
            raise InputError(f"{path} holds {count} scenes, planes or pages; export one to a file")

    def read(self, corner: Pair, level: int, size: Pair) -> Image.Image:
        segments, shrink, downsample = self._levels[level]
        left, top = (round(edge / downsample) for edge in corner)
        width, height = (side // shrink for side in segments.step)
        right = min(left + size[0], math.ceil(segments.size[0] / shrink))
        bottom = min(top + size[1], math.ceil(segments.size[1] / shrink))
        out = np.full((size[1], size[0], 3), 255, np.uint8)
        for y, x in product(
            range(top - top % height, bottom, height), range(left - left % width, right, width)
        ):
            try:
                with self._turn:
                    pixels = self._segment(level, x // width, y // height)
            except Exception as error:  # each codec has its own
                place = round(x * downsample), round(y * downsample)
                raise self._damaged(place, error) from error
            if pixels is not None:
                x0, y0 = max(x, left), max(y, top)
                part = pixels[y0 - y : bottom - y, x0 - x : right - x]
                out[y0 - top :, x0 - left :][: part.shape[0], : part.shape[1]] = part
        # A level's size is rounded down, so its last row or column may fall short.
        if 0 < right - left < size[0]:
            out[:, right - left :] = out[:, right - left - 1, None]
        if 0 < bottom - top < size[1]:
            out[bottom - top :] = out[bottom - top - 1]
        return Image.fromarray(out)

    def close(self) -> None:
        self._segment.cache_clear()
        self._tiff.close()

    def _check_kind(self, layout: Layout) -> str:
        """The Pillow mode of its samples."""
        page, kind, channels = layout.page, layout.colours, layout.channels
        if channels == 1 and kind.startswith("MINIS"):
            raise self._not_colour()
        if kind not in MODES:
            raise self._not_colour(f"stores its colours as {kind}, not RGB")
        if layout.names_dyes or channels != Image.getmodebands(MODES[kind]):
            raise self._not_colour(f"has {channels} channels of fluorescence or multiplex")
        if kind == "RGB" and any(page.extrasamples[:1]):
            return "RGBa" if page.extrasamples[0] == 1 else "RGBA"
        # A deep JPEG's decoder gives RGB too, and OME's planes are RGB whatever their tag says.
        is_jpeg = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
        as_rgb = page.dtype == np.uint8 or (is_jpeg and (page.shaped[-1] == 3 or self._tiff.is_ome))
        return "RGB" if kind == "YCBCR" and as_rgb else MODES[kind]

    def _differs(self, smaller: Segments) -> bool:
        """Whether a picture of the same proportions shows something else."""
        factor, pairs = downsample_of(smaller.size, self.size) or 1, []
        for (left, top), samples in smaller.fullest():
            theirs = samples[:COMPARED_PX, :COMPARED_PX, :3].mean(axis=2)
            x, y, width, height = (round(n * factor) for n in (left, top, *theirs.shape[::-1]))
            shrunk = self.read((x, y), 0, (width, height)).resize(theirs.shape[::-1])
            ours = np.asarray(shrunk).mean(axis=2)
            pairs.append([(own - own.mean()).ravel() for own in (ours, theirs)])
        if not pairs:
            return False
        (own, shared), (_, other) = np.cov(np.concatenate(pairs, axis=1))
        return bool(other > 0 and shared <= LEAST_LIKENESS * math.sqrt(own * other))

    def _read_segment(self, level: int, column: int, row: int) -> NDArray[np.uint8] | None:
        segments, shrink, _ = self._levels[level]
        data = segments.encoded(column, row)
        if not any(data):  # never scanned
            return None
        decode = self._shrunk if shrink > 1 else self._decode
        return decode(level, data, segments.size_of(column, row))

    def _decode(self, level: int, data: tuple[bytes, ...], size: Pair) -> NDArray[np.uint8]:
        segments, shrink, _ = self._levels[level]
        samples = segments.decoded(data, size)[..., : Image.getmodebands(self._mode)]
        if self._mode == "P":
            pixels = to_8_bits(self._colours.T, 65535 if self._colours.max() > 255 else 255)
            pixels = pixels[samples[..., 0]]
        elif self._mode == "RGB":
            pixels = to_8_bits(samples, self._white)
        else:
            image = Image.frombytes(self._mode, size, to_8_bits(samples, self._white).tobytes())
            pixels = np.asarray(on_glass(image))
        return np.asarray(Image.fromarray(pixels).reduce(shrink)) if shrink > 1 else pixels


def _levels(stored: Sequence[Segments]) -> list[Level]:
    levels = [Level(own, 1, d) for own in stored if (d := downsample_of(own.size, stored[0].size))]
    coarsest, _, downsample = levels[-1]
    if coarsest.tiled and not np.remainder(coarsest.step, SHRINKS[-1]).any():
        levels += [Level(coarsest, shrink, downsample * shrink) for shrink in SHRINKS]
    return levels


def _find_white(segments: Segments) -> int:
    """From a few segments spread over the picture, passing over fill."""
    whites = filter(None, map(white_level, segments.spread()))
    return max(islice(whites, SURVEYED_SEGMENTS), default=255)
