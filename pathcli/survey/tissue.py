"""Where a slide has tissue. The mask errs towards keeping it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pathcli.errors import InputError
from pathcli.slides.view import View

MASK_MPP = 8.0
LARGEST_HOLE_UM2 = 20_000  # fat cells and small lumina belong to the tissue around them
BAND_ROWS = 128
BORDER_CELLS = 1000
REACH = 4  # the farthest pixel that bears on whether one is stained
MAX_SLIDE_MM2 = 6_000  # a large-format slide is 3,750

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Tissue:
    thumbnail: NDArray[np.uint8]  # as it was scanned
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

    def borders(self) -> list[NDArray[np.float64]]:
        """Lines in slide pixels, coarser on a large slide, where fine ones would take long."""
        from skimage.measure import find_contours

        step = 1 + max(self.mask.shape) // BORDER_CELLS
        coarse = np.asarray(Image.fromarray(self.mask).convert("L").reduce(step)) > 0
        cell = self.scale * self.mask.shape[::-1] / coarse.shape[::-1]
        return [(line[:, ::-1] - 0.5) * cell for line in find_contours(np.pad(coarse, 1), 0.5)]


def read_overview(view: View) -> NDArray[np.uint8]:
    """The whole slide, as it was scanned."""
    overview, path = view.at(MASK_MPP).as_scanned(), view.slide.path
    if overview.width * overview.height * MASK_MPP**2 > MAX_SLIDE_MM2 * 1e6:
        raise InputError(f"{path} is past the limit of {MAX_SLIDE_MM2:,} mm²; check its pixel size")
    return overview.whole()


def find_tissue(view: View, thumbnail: NDArray[np.uint8] | None = None) -> Tissue:
    """`thumbnail` is that of `read_overview`, if it has been read."""
    overview, path = view.at(MASK_MPP), view.slide.path
    thumbnail = read_overview(view) if thumbnail is None else thumbnail
    seen = view.normalised(thumbnail)
    found = stained(seen)
    if (gain := _white_balance(seen)) is not None:
        found |= stained(seen, gain)
    if not found.any() and _is_greyscale(thinned(thumbnail)):
        raise InputError(f"{path} is a greyscale picture; pathcli needs H&E in colour")
    if _is_dark_field(thinned(thumbnail)) and not _is_underexposed(thinned(thumbnail), view):
        raise InputError(
            f"{path} is too dark for H&E, as fluorescence is; pathcli needs bright-field RGB"
        )

    mask = _close_gaps(found)
    pixel_um2 = overview.scale.prod() * view.pixel_size.x * view.pixel_size.y
    area_mm2 = float(np.count_nonzero(mask) * pixel_um2 / 1e6)
    return Tissue(thumbnail, _spread(np.maximum, mask, 1), overview.scale, area_mm2)


def stained(pixels: NDArray[np.uint8], gain: NDArray[np.float64] | None = None) -> Mask:
    """Both stains absorb green most. Glass, dust, black fill and green or blue ink do not."""
    gains = np.ones(3) if gain is None else gain
    levels = (np.arange(256) * gains[:, None]).clip(0, 255).astype(np.int16)
    found = np.zeros(pixels.shape[:2], bool)
    for top in range(0, len(pixels), BAND_ROWS):  # in bands, which stay in the processor's cache
        above = min(top, REACH)
        band = pixels[top - above : top + BAND_ROWS + REACH]
        red, green, blue = (own.take(band[..., n]) for n, own in enumerate(levels))
        purple = ((red + blue) >> 1) - green
        # Haematoxylin alone, at any strength, leaves blue less than 80 above red.
        ink = (4 * (green - red) > np.maximum(blue - red, 16)) | (blue - red > 90)
        ink = _spread(np.maximum, ink, REACH) & (green > red - 4)  # with a stroke's faint rim
        # Tinted glass is as faint as pale tissue, but nothing near it is brighter.
        darker = _spread(np.maximum, green, 2) - green > 4
        own = ~ink & ((purple > 25) | ((purple > 3) & darker))
        found[top : top + BAND_ROWS] = own[above : above + BAND_ROWS]
    return found


def _spread(pick: np.ufunc, values: NDArray[Any], radius: int) -> NDArray[Any]:
    """The greatest or least in a square around each value; many times faster than scipy's."""
    for _ in "yx":
        out = values.copy(order="K")
        for step in range(1, radius + 1):
            pick(out[step:], values[:-step], out=out[step:])
            pick(out[:-step], values[step:], out=out[:-step])
        values = out.T
    return values


def thinned(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """About a million pixels, which tell as much of the whole picture as all of them."""
    step = math.ceil((pixels.size / 3e6) ** 0.5)
    return pixels[::step, ::step]


def _white_balance(pixels: NDArray[np.uint8]) -> NDArray[np.float64] | None:
    """Yellowed mountant or a camera's cast hides pale stain, until the glass is made white."""
    pixels = thinned(pixels)
    green = pixels[..., 1]
    flat = _spread(np.maximum, green, 2) - _spread(np.minimum, green, 2) <= 4
    glass = pixels[flat & (green > 150) & (pixels.min(axis=2) < 255)]  # 255 was never scanned
    return 255 / np.median(glass, axis=0).clip(128) if len(glass) >= 25 else None


def _close_gaps(stained: Mask) -> Mask:
    """Bridges gaps of up to 50 µm, and fills small holes."""
    pad = 4
    mask = _spread(np.minimum, _spread(np.maximum, np.pad(stained, pad), 3), 3)
    # Each run of rows with tissue is filled by itself, so that empty glass costs nothing.
    for (rows,) in ndimage.find_objects(ndimage.label(mask.any(axis=1))[0]):
        band = mask[rows.start - 1 : rows.stop + 1]
        gaps, _ = ndimage.label(~band)
        small = np.bincount(gaps.ravel()) * MASK_MPP**2 < LARGEST_HOLE_UM2
        small[gaps[0, 0]] = False  # the glass around it all
        band |= small[gaps]
    return mask[pad:-pad, pad:-pad]


def _is_greyscale(pixels: NDArray[np.uint8]) -> bool:
    """No colour at all, yet more mottled mid-tones than glass, dust or ink have."""
    low, high = (_spread(pick, pixels[..., 0], 1) for pick in (np.minimum, np.maximum))
    mottled = (low > 50) & (high < 220) & (high - low > 15)
    return bool(mottled.sum() > min(0.03 * mottled.size, 500) and np.ptp(pixels, axis=2).max() <= 1)


def _is_underexposed(pixels: NDArray[np.uint8], view: View) -> bool:
    """Against its own white, most of it is bright, and some of it in every colour."""
    if not view.normalisation:
        return False
    light = pixels / view.normalisation.white
    return bool(np.median(light.max(axis=2)) > 0.45 and np.percentile(light.min(axis=2), 98) > 0.55)


def _is_dark_field(pixels: NDArray[np.uint8]) -> bool:
    """Leaving out black fill, hardly anything lets light of every colour through."""
    brightest, dimmest = pixels.max(axis=2), pixels.min(axis=2)
    lit = dimmest[brightest > 6]
    if len(lit) <= dimmest.size / 100:
        return False
    # Several dyes together give some light of every colour, but on a dark ground.
    ceiling = 90 if np.mean(brightest < 60) > 0.25 else 30
    return bool(np.percentile(lit, 98) < ceiling)
