"""Where a slide has tissue. The mask errs towards keeping it."""

import math
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pathcli.errors import InputError
from pathcli.slides.view import Box, View
from pathcli.survey.detail import FULL
from pathcli.survey.morphology import Mask, bands_of, closed, dilated, eroded

MASK_MPP = 8.0
LARGEST_HOLE_UM2 = 20_000  # small lumina belong to the tissue around them
LARGEST_FAT_UM2 = 40_000
FAT_FULLNESS = 0.45
BAND_ROWS = 128
AREA_BLOCK = 128
BORDER_CELLS = 1000
REACH = 4  # the farthest pixel that bears on whether one is stained
MAX_SLIDE_MM2 = 6_000  # a large-format slide is 3,750


class Tissue:
    def __init__(
        self, cells: Mask, fullness: NDArray[np.uint8], scale: NDArray[np.float64]
    ) -> None:
        """`fullness` is each cell's, out of `FULL`. `scale` is in slide pixels, x and y."""
        self.mask, self.scale = dilated(cells, 1), scale  # wider, for nuclei on the edge
        # A cell on the rim is partly glass, and counts for as much as it holds.
        self._shares = np.where(eroded(cells, 2), np.uint8(FULL), fullness * self.mask)

    def area_within(self, shape: Any) -> float:
        """In px², for a prepared shapely geometry."""
        total, quarters = 0.0, np.array([(0.25, 0.25), (0.25, 0.75), (0.75, 0.25), (0.75, 0.75)])
        for box in Box(0, 0, *self.mask.shape[::-1]).grid(AREA_BLOCK):
            if not (shares := self._shares[box.rows_and_columns]).any():
                continue
            bounds = shapely.box(*np.add(box, (0.1, 0.1, -0.1, -0.1)) * np.tile(self.scale, 2))
            if shape.contains(bounds):
                total += shares.sum()
            elif shape.intersects(bounds):
                points = (np.argwhere(shares)[:, None, ::-1] + box[:2] + quarters) * self.scale
                total += shapely.intersects_xy(shape, *points.T).mean(axis=0) @ shares[shares > 0]
        return float(total * self.scale.prod() / FULL)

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


def find_stain(view: View, thumbnail: NDArray[np.uint8], white: NDArray[np.float64]) -> Mask:
    """The cells of `read_overview` that have the colour of H&E."""
    seen, path = view.normalised(thumbnail), view.slide.path
    found = stained(seen)
    if (gain := _white_balance(seen)) is not None:
        found |= stained(seen, gain)
    few = thinned(thumbnail)
    if not found.any() and _is_greyscale(few):
        raise InputError(f"{path} is a greyscale picture; pathcli needs H&E in colour")
    if _is_dark_field(few) and not _is_underexposed(few / white):
        raise InputError(
            f"{path} is too dark for H&E, as fluorescence is; pathcli needs bright-field RGB"
        )
    return found


def fill_tissue(stain: Mask, fullness: NDArray[np.uint8]) -> Mask:
    """Stained cells, with gaps of up to 50 µm, small lumina, and fat."""
    pad = 4
    mask = closed(np.pad(stain, pad), 3)[pad:-pad, pad:-pad]
    for rows in bands_of(mask, 10):
        band = mask[rows]
        gaps, count = ndimage.label(~band)
        areas = np.bincount(gaps.ravel()) * MASK_MPP**2
        edges = np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]])
        cut = np.bincount(edges, minlength=count + 1)  # by the picture's edge
        # Fat is mostly empty up to its edge, and its walls may be broken or leave the picture.
        shore = dilated(band, 1) & ~band
        full, near = (
            ndimage.uniform_filter(x, 7, np.float32)[shore]
            for x in (fullness[rows] * band, band * np.uint8(FULL))
        )
        rims, held = (np.bincount(gaps[shore], own, count + 1) for own in (None, full / near))
        is_fat = (held < FAT_FULLNESS * rims) & (rims > 0.6 * cut) & (areas < LARGEST_FAT_UM2)
        band |= (is_fat | ((cut == 0) & (areas < LARGEST_HOLE_UM2)))[gaps]
    return mask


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
        ink = dilated(ink, REACH) & (green > red - 4)  # with a stroke's faint rim
        # Tinted or vignetted glass is as faint as pale tissue, but it is level or a smooth slope.
        darker = closed(np.pad(green, 2, "edge"), 2)[2:-2, 2:-2] - green > 2
        own = ~ink & ((purple > 25) | ((purple > 3) & darker))
        found[top : top + BAND_ROWS] = own[above : above + BAND_ROWS]
    return found


def thinned(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """About a million pixels, which tell as much of the whole picture as all of them."""
    step = math.ceil((pixels.size / 3e6) ** 0.5)
    return pixels[::step, ::step]


def _white_balance(pixels: NDArray[np.uint8]) -> NDArray[np.float64] | None:
    """Yellowed mountant or a camera's cast hides pale stain, until the glass is made white."""
    pixels = thinned(pixels)
    green = pixels[..., 1]
    flat = dilated(green, 2) - eroded(green, 2) <= 4
    glass = pixels[flat & (green > 150) & (pixels.min(axis=2) < 255)]  # 255 was never scanned
    return 255 / np.median(glass, axis=0).clip(128) if len(glass) >= 25 else None


def _is_greyscale(pixels: NDArray[np.uint8]) -> bool:
    """No colour at all, yet more mottled mid-tones than glass, dust or ink have."""
    low, high = eroded(pixels[..., 0], 1), dilated(pixels[..., 0], 1)
    mottled = (low > 50) & (high < 220) & (high - low > 15)
    return bool(mottled.sum() > min(0.03 * mottled.size, 500) and np.ptp(pixels, axis=2).max() <= 1)


def _is_underexposed(light: NDArray[np.float64]) -> bool:
    """Against its own white, most of it is bright, and some of it in every colour."""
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
