"""TIFF, OME-TIFF and Aperio's JPEG, read by region: tiled or in strips, with or without levels."""

import logging
import math
import re
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from pathcli.errors import InputError
from pathcli.slides import ome
from pathcli.slides.colour import on_glass, to_8_bits, white_level
from pathcli.slides.segments import Segments
from pathcli.slides.slide import MAX_HELD_PIXELS, Pair, Slide

MODES = {"RGB": "RGB", "YCBCR": "YCbCr", "SEPARATED": "CMYK", "PALETTE": "P", "MINISBLACK": "RGB"}
SHRINKS = (8, 16)  # levels made up from the coarsest, so that an overview needs no pyramid
CACHED_PIXELS = 16_000_000
CACHED_ROWS = 2400  # of strips: what a row of the network's tiles spans at the finest pixel size
SURVEYED_SEGMENTS = 16
UM_PER_UNIT = {2: 25400, 3: 10000, 4: 1000, 5: 1}  # inch, cm, mm, µm

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its faults become our errors


class Level(NamedTuple):
    segments: Segments
    shrink: int
    downsample: float


class TiffSlide(Slide):
    def __init__(self, path: Path, tiff: tifffile.TiffFile) -> None:
        super().__init__(path)
        self._tiff, lock = tiff, threading.Lock()
        series = max(tiff.series, key=lambda own: math.prod(_size(own)))
        self.size = _size(series)
        self._check_size(self.size)
        described = ome.describe(tiff, self.size) if tiff.is_ome else ome.Picture()
        self._mode = self._check_kind(series, described)
        self.stated_mpp = described.mpp or _stated_mpp(tiff, series.keyframe)

        stored = [Segments(described.in_rgb_order(level), lock) for level in series.levels]
        full = stored[0]
        self._check_size(full.step, MAX_HELD_PIXELS, "save it as a tiled TIFF")
        self._colours: Any = series.keyframe.colormap
        self._white = 255 if series.dtype == np.uint8 or self._mode == "P" else _find_white(full)
        self._levels = _levels(stored)
        self.downsamples = tuple(level.downsample for level in self._levels)

        width, height = full.step
        room = CACHED_PIXELS // (width * height) if full.tiled else CACHED_ROWS // height
        # Threads that read side by side want the same strips, so they take turns.
        self._turn = nullcontext() if full.tiled else threading.Lock()
        self._segment = lru_cache(room + 1)(self._read_segment)
        self._shrunk = lru_cache(64)(self._decode)  # by content: glass is often one tile repeated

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

    def _check_kind(self, series: tifffile.TiffPageSeries, described: ome.Picture) -> str:
        """The Pillow mode of its samples."""
        page, pages = series.keyframe, len(series.pages)
        kind = getattr(page.photometric, "name", "unknown")
        channels = series.shape[series.axes.index("C")] if "C" in series.axes else 1
        if page.samplesperpixel > 1:  # some writers call the samples channels
            channels = 1
        samples = page.samplesperpixel * channels
        if described.fluorescent or samples > 4 or (samples != 3 and kind.startswith("MINIS")):
            many = f"has {samples} channels, as a fluorescence or multiplex image does"
            raise self._not_colour(many) if samples > 1 else self._not_colour()
        if kind not in MODES:
            raise self._not_colour(f"stores its colours as {kind}, not RGB")
        if (count := pages // channels * page.imagedepth * described.scenes) > 1:
            raise InputError(
                f"{self.path} holds {count} scenes, planes or pages; export one to a file"
            )
        if kind == "RGB" and samples == 4 and any(page.extrasamples):
            return "RGBa" if page.extrasamples[0] == 1 else "RGBA"
        decoded_as_rgb = (
            page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS and page.shaped[-1] == 3
        )
        return "RGB" if kind == "YCBCR" and decoded_as_rgb else MODES[kind]

    def _read_segment(self, level: int, column: int, row: int) -> NDArray[np.uint8] | None:
        segments, shrink, _ = self._levels[level]
        data = segments.encoded(column, row)
        if not any(data):  # never scanned
            return None
        decode = self._shrunk if shrink > 1 else self._decode
        return decode(level, data, segments.size_of(column, row))

    def _decode(self, level: int, data: tuple[bytes, ...], size: Pair) -> NDArray[np.uint8]:
        segments, shrink, _ = self._levels[level]
        samples = segments.decoded(data, size)
        if self._mode == "P":
            pixels = to_8_bits(self._colours.T, white_level(self._colours.max()))[samples[..., 0]]
        elif self._mode == "RGB":
            pixels = to_8_bits(samples[..., :3], self._white)
        else:
            image = Image.frombytes(self._mode, size, to_8_bits(samples, self._white).tobytes())
            pixels = np.asarray(on_glass(image))
        return np.asarray(Image.fromarray(pixels).reduce(shrink)) if shrink > 1 else pixels


def _size(series: tifffile.TiffPageSeries) -> Pair:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _levels(stored: Sequence[Segments]) -> list[Level]:
    levels, size = [], np.array(stored[0].size)
    for segments in stored:
        ratio = float(size.max() / max(segments.size))
        # A level's rounded size would stretch it by up to a pixel across the slide.
        for downsample in (round(ratio), ratio):
            if (np.abs(size / downsample - segments.size) < 1.5).all():
                levels.append(Level(segments, 1, downsample))
                break
    coarsest, _, downsample = levels[-1]
    if coarsest.tiled and not np.remainder(coarsest.step, SHRINKS[-1]).any():
        levels += [Level(coarsest, shrink, downsample * shrink) for shrink in SHRINKS]
    return levels


def _find_white(segments: Segments) -> int:
    """From a few segments spread over the picture, passing over black fill."""
    columns, rows = segments.grid
    brightest = []
    for index in np.random.default_rng(0).permutation(columns * rows).tolist():
        place = index % columns, index // columns
        if any(data := segments.encoded(*place)):
            samples = segments.decoded(data, segments.size_of(*place))[..., :3]
            brightest += [value] if (value := np.nan_to_num(samples).max()) else []
        if len(brightest) == SURVEYED_SEGMENTS:
            break
    return white_level(max(brightest, default=0))


def _stated_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[float, float] | None:
    if aperio := tiff.is_svs and re.search(r"\|MPP = (\d+[.,]?\d*)", page.description):
        return (float(aperio[1].replace(",", ".")),) * 2
    if tiff.is_imagej and (unit := (tiff.imagej_metadata or {}).get("unit")):
        length = ome.UM_PER_UNIT.get(unit)
    else:
        length = UM_PER_UNIT.get(page.resolutionunit)
    across, down = page.resolution
    return (length / across, length / down) if length and across and down else None
