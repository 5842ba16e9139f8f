"""Where a slide has tissue. The mask errs towards keeping it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pathcli.slides.view import View

MASK_MPP = 8.0
LARGEST_HOLE_UM2 = 20_000  # fat cells and small lumina belong to the tissue around them


@dataclass(frozen=True)
class Tissue:
    thumbnail: NDArray[np.uint8]
    mask: NDArray[np.bool_]
    scale: NDArray[np.float64]  # slide pixels per mask pixel, x and y
    area_mm2: float

    def contains(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """For (N, 2) points on the slide, in slide pixels."""
        cells = (points / self.scale).astype(int).clip(0, np.subtract(self.mask.shape[::-1], 1))
        return self.mask[cells[:, 1], cells[:, 0]]

    def touches(self, corners: NDArray[np.float64]) -> bool:
        """For a box's top left and bottom right corners, in slide pixels."""
        (left, top), (right, bottom) = (corners / self.scale).astype(int)
        return bool(self.mask[top : bottom + 1, left : right + 1].any())


def find_tissue(view: View) -> Tissue:
    overview = view.at(MASK_MPP)
    thumbnail = overview.whole()
    # Growing by three and shrinking by two bridges gaps of 50 µm and leaves a rim for edge nuclei.
    mask = ndimage.minimum_filter(ndimage.maximum_filter(_stained(thumbnail), 7), 5)
    gaps, _ = ndimage.label(~mask)
    mask |= (np.bincount(gaps.ravel()) * MASK_MPP**2 < LARGEST_HOLE_UM2)[gaps] & mask.any()
    pixel_um2 = overview.scale.prod() * view.pixel_size.x * view.pixel_size.y
    return Tissue(thumbnail, mask, overview.scale, float(mask.sum() * pixel_um2 / 1e6))


def _stained(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Both stains absorb green most. Glass, dust, black fill and green or blue ink do not."""
    red, green, blue = np.moveaxis(pixels, 2, 0).astype(np.int16)
    purple = (red + blue) // 2 - green
    ink = 4 * (green - red) > np.maximum(blue - red, 16)
    # Tinted glass is as faint as pale tissue, but smooth.
    textured = ndimage.maximum_filter(green, 5) - ndimage.minimum_filter(green, 5) > 6
    return ~ink & ((purple > 25) | ((purple > 3) & textured))
