"""A slide as it looks at another pixel size."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pathcli.runtime.journal import NO_JOURNAL, Journal, Steps
from pathcli.runtime.threads import map_ahead, usable_cores
from pathcli.slides.normalisation import Normalisation
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.slide import GLASS, Slide

BLOCK_PX = 1024  # the most of a level that a thread of `read_large` holds at once
OVERVIEW_MPP = 2.0  # no model works on anything coarser
QUIET_BLOCKS = 16  # so few need no progress


class Box(NamedTuple):
    """In view pixels; `right` and `bottom` are outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def rows_and_columns(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def grid(self, step: int) -> list["Box"]:
        """Boxes that cover it once, row by row."""
        return [
            Box(left, top, min(left + step, self.right), min(top + step, self.bottom))
            for top in range(self.top, self.bottom, step)
            for left in range(self.left, self.right, step)
        ]


@dataclass(frozen=True)
class View:
    slide: Slide
    pixel_size: PixelSize
    mpp: float
    journal: Journal = NO_JOURNAL
    normalisation: Normalisation | None = None  # of every pixel that is read
    oversampling: float = 1.0  # it is read from a level this many times as fine as it needs

    @cached_property
    def size(self) -> tuple[int, int]:
        """Rounding the size, not the ratio, keeps both planes' far edges together."""
        width, height = np.multiply(self.slide.size, self.pixel_size[:2]) / self.mpp
        return max(1, round(width)), max(1, round(height))

    @property
    def width(self) -> int:
        return self.size[0]

    @property
    def height(self) -> int:
        return self.size[1]

    @cached_property
    def scale(self) -> NDArray[np.float64]:
        """Slide pixels per view pixel, x and y."""
        return np.divide(self.slide.size, self.size)

    @cached_property
    def _level(self) -> int:
        # A stored level has its writer's filter and noise, which would change some nuclei, so it
        # must be shrunk again. An overview only must not enlarge it. Both allow for calibration.
        coarsest = self.scale.min() * (1.02 if self.mpp > OVERVIEW_MPP else 0.55)
        coarsest /= self.oversampling
        return max(len([d for d in self.slide.downsamples if d <= coarsest]) - 1, 0)

    def at(self, mpp: float) -> "View":
        return replace(self, mpp=mpp)

    def stretched(self, factor: float) -> "View":
        """Had each of the slide's pixels been `factor` times as long."""
        size = self.pixel_size
        return replace(self, pixel_size=size._replace(x=size.x * factor, y=size.y * factor))

    def as_scanned(self) -> "View":
        return replace(self, normalisation=None)

    def without_journal(self) -> "View":
        return replace(self, journal=NO_JOURNAL)

    def read(self, box: Box) -> NDArray[np.uint8]:
        """(H, W, 3) pixels; beyond the slide's edge they are glass."""
        inside = Box(
            max(box.left, 0),
            max(box.top, 0),
            min(box.right, self.width),
            min(box.bottom, self.height),
        )
        if inside == box:
            image = self._resample(box)
        else:
            image = Image.new("RGB", box.size, GLASS)
            if min(inside.size) > 0:
                image.paste(self._resample(inside), (inside.left - box.left, inside.top - box.top))
        return self.normalised(np.asarray(image))

    def normalised(self, scanned: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return self.normalisation(scanned) if self.normalisation else scanned

    def whole(self) -> NDArray[np.uint8]:
        return self.read_large(Box(0, 0, *self.size))

    def read_large(self, within: Box) -> NDArray[np.uint8]:
        """In blocks, on all cores: a slide with no pyramid is never held at full size."""
        step = max(1, int(BLOCK_PX * self.slide.downsamples[self._level] / self.scale.max()))
        out, boxes = np.empty((*within.size[::-1], 3), np.uint8), within.grid(step)

        def work(rest: Sequence[Box]) -> Steps:
            return map_ahead(lambda box: {"pixels": self.read(box)}, rest, min(usable_cores(), 16))

        task = f"{self.slide.path.name}, overview" if len(boxes) > QUIET_BLOCKS else ""
        with closing(self.journal.steps(task, boxes, work)) as blocks:
            for box, block in zip(boxes, blocks, strict=True):
                left, top, right, bottom = np.subtract(box, within[:2] * 2)
                out[top:bottom, left:right] = block["pixels"]
        return out

    def grid(self, step: int) -> list[Box]:
        return Box(0, 0, *self.size).grid(step)

    def _resample(self, box: Box) -> Image.Image:
        downsample = self.slide.downsamples[self._level]
        start, end = np.reshape(box, (2, 2)) * self.scale
        reach = 2 * np.maximum(self.scale, downsample)  # the filter reads this far past the box
        corner = np.maximum(np.floor((start - reach) / downsample), 0)
        corner = np.round(corner * downsample)
        extent = (np.minimum(end + reach, self.slide.size) - corner) / downsample
        width, height = (max(1, math.ceil(side - 0.01)) for side in extent)
        pixels = self.slide.read((int(corner[0]), int(corner[1])), self._level, (width, height))
        left, top = np.maximum(start - corner, 0) / downsample
        right, bottom = np.minimum((end - corner) / downsample, (width, height))
        source = (float(left), float(top), float(right), float(bottom))
        return pixels.resize(box.size, Image.Resampling.BICUBIC, source)
