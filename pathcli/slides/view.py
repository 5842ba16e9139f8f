"""A slide as it looks at another pixel size."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.slide import GLASS, Slide
from pathcli.threads import map_ahead, usable_cores

BLOCK_PX = 2048  # the most of a level that a thread of `whole` holds at once


class Box(NamedTuple):
    """In view pixels; `right` and `bottom` are outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top


class View:
    def __init__(self, slide: Slide, pixel_size: PixelSize, mpp: float) -> None:
        self.slide, self.pixel_size, self.mpp = slide, pixel_size, mpp
        # Rounding the size, not the ratio, keeps both planes' far edges together.
        wanted = np.multiply(slide.size, (pixel_size.x, pixel_size.y)) / mpp
        self.width, self.height = (max(1, round(side)) for side in wanted)
        self.scale = np.divide(slide.size, (self.width, self.height))  # slide pixels per view pixel
        # The coarsest level that needs no enlarging, give or take a scanner's calibration.
        fine_enough = [d for d in slide.downsamples if d <= 1.02 * self.scale.min()]
        self._level = max(len(fine_enough) - 1, 0)

    def at(self, mpp: float) -> "View":
        return View(self.slide, self.pixel_size, mpp)

    def stretched(self, factor: float) -> "View":
        """Had each of the slide's pixels been `factor` times as long."""
        size = self.pixel_size
        return View(self.slide, size._replace(x=size.x * factor, y=size.y * factor), self.mpp)

    def read(self, box: Box) -> NDArray[np.uint8]:
        """(H, W, 3) pixels; beyond the slide's edge they are glass."""
        out = Image.new("RGB", box.size, GLASS)
        inside = Box(
            max(box.left, 0),
            max(box.top, 0),
            min(box.right, self.width),
            min(box.bottom, self.height),
        )
        if min(inside.size) > 0:
            out.paste(self._resample(inside), (inside.left - box.left, inside.top - box.top))
        return np.asarray(out)

    def whole(self) -> NDArray[np.uint8]:
        step = max(1, int(BLOCK_PX * self.slide.downsamples[self._level] / self.scale.max()))
        out = np.empty((self.height, self.width, 3), np.uint8)
        boxes = self.grid(step)
        for box, pixels in zip(
            boxes, map_ahead(self.read, boxes, min(usable_cores(), 8)), strict=True
        ):
            out[box.top : box.bottom, box.left : box.right] = pixels
        return out

    def grid(self, step: int) -> list[Box]:
        """Boxes that cover the view once, row by row."""
        return [
            Box(left, top, min(left + step, self.width), min(top + step, self.height))
            for top in range(0, self.height, step)
            for left in range(0, self.width, step)
        ]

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
