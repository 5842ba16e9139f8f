"""Where a slide has tissue. The mask errs towards keeping it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pathcli.errors import InputError
from pathcli.slides.view import View

MASK_MPP = 8.0
LARGEST_HOLE_UM2 = 20_000  # fat cells and small lumina belong to the tissue around them
MAX_SLIDE_MM2 = 6_000  # a large-format slide is 3,750

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Tissue:
    thumbnail: NDArray[np.uint8]
    mask: Mask  # a pixel wider all round than the measured area, for nuclei on the edge
    scale: NDArray[np.float64]  # slide pixels per mask pixel, x and y
    area_mm2: float

    def contains(self, points: NDArray[np.float64]) -> Mask:
        """For (N, 2) points on the slide, in slide pixels."""
        cells = (points / self.scale).astype(int).clip(0, np.subtract(self.mask.shape[::-1], 1))
        return self.mask[cells[:, 1], cells[:, 0]]

    def touches(self, corners: NDArray[np.float64]) -> bool:
        """For a box's top left and bottom right corners, in slide pixels."""
        (left, top), (right, bottom) = (corners / self.scale).astype(int)
        return bool(self.mask[top : bottom + 1, left : right + 1].any())


def find_tissue(view: View) -> Tissue:
    overview, path = view.at(MASK_MPP), view.slide.path
    if overview.width * overview.height * MASK_MPP**2 > MAX_SLIDE_MM2 * 1e6:
        raise InputError(f"{path} is past the limit of {MAX_SLIDE_MM2:,} mm²; check its pixel size")
    thumbnail = overview.whole()
    found = stained(thumbnail)
    if (balanced := _white_balanced(thumbnail)) is not None:
        found |= stained(balanced)
    if not found.any() and _is_greyscale(thumbnail):
        raise InputError(f"{path} is a greyscale picture; pathcli needs H&E in colour")
    if _is_dark_field(thumbnail):
        raise InputError(
            f"{path} is too dark for H&E, as fluorescence is; pathcli needs bright-field RGB"
        )

    mask = _close_gaps(found)
    pixel_um2 = overview.scale.prod() * view.pixel_size.x * view.pixel_size.y
    area_mm2 = float(mask.sum() * pixel_um2 / 1e6)
    return Tissue(thumbnail, ndimage.maximum_filter(mask, 3), overview.scale, area_mm2)


def stained(pixels: NDArray[np.uint8]) -> Mask:
    """Both stains absorb green most. Glass, dust, black fill and green or blue ink do not."""
    red, green, blue = np.moveaxis(pixels, 2, 0).astype(np.int16)
    purple = (red + blue) // 2 - green
    ink = 4 * (green - red) > np.maximum(blue - red, 16)
    # Tinted glass is as faint as pale tissue, but nothing near it is brighter.
    darker = ndimage.maximum_filter(green, 5) - green > 4
    return ~ink & ((purple > 25) | ((purple > 3) & darker))


def _white_balanced(pixels: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """Yellowed mountant or a camera's cast hides pale stain, until the glass is made white."""
    green = pixels[..., 1]
    flat = ndimage.maximum_filter(green, 5) - ndimage.minimum_filter(green, 5) <= 4
    glass = pixels[flat & (green > 150) & (pixels.min(axis=2) < 255)]  # 255 was never scanned
    if len(glass) < 25:
        return None
    gain = (255 / np.median(glass, axis=0).clip(128)).astype(np.float32)
    return (pixels * gain).clip(0, 255).astype(np.uint8)


def _close_gaps(stained: Mask) -> Mask:
    """Bridges gaps of up to 50 µm, and fills small holes."""
    pad = 4
    mask = ndimage.minimum_filter(ndimage.maximum_filter(np.pad(stained, pad), 7), 7)
    gaps, _ = ndimage.label(~mask)
    small = np.bincount(gaps.ravel()) * MASK_MPP**2 < LARGEST_HOLE_UM2
    small[gaps[0, 0]] = False  # the glass around it all
    return (mask | small[gaps])[pad:-pad, pad:-pad]


def _is_greyscale(pixels: NDArray[np.uint8]) -> bool:
    """No colour at all, yet more mottled mid-tones than glass, dust or ink have."""
    grey = pixels[..., 0]
    low, high = ndimage.minimum_filter(grey, 3), ndimage.maximum_filter(grey, 3)
    mottled = (low > 50) & (high < 220) & (high - low > 15)
    return bool(mottled.mean() > 0.03 and np.ptp(pixels, axis=2).max() <= 1)


def _is_dark_field(pixels: NDArray[np.uint8]) -> bool:
    """Leaving out black fill, hardly anything lets light of every colour through."""
    sample = pixels.reshape(-1, 3)[:: 1 + pixels.size // 3_000_000]
    lit = sample[sample.max(axis=1) > 6]
    return bool(len(lit) > len(sample) / 100 and np.percentile(lit.min(axis=1), 98) < 30)
