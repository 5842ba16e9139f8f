"""Reading the pixel size from the picture, to estimate it or to check what a file records."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from pathcli.errors import InputError
from pathcli.inference.loading import load_as
from pathcli.inference.pixel_size import PixelSizeModel, Reading
from pathcli.nets.pixel_size import CROP_PX
from pathcli.nuclei.table import Points
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.slide import Slide
from pathcli.slides.view import Box, View
from pathcli.survey.normalisation import BRIGHTEST, DIMMEST_WHITE
from pathcli.survey.tissue import stained, thinned

# The readings, in µm/px, that pass for 40x and for 20x.
SNAPS = {0.25: (0.16, 0.32), 0.5: (0.385, 0.66)}
ERROR = 1.1  # the least doubt about a snapped size, as a factor; a farther reading widens it
MOST_CROPS = 96
OVERVIEW_PX = 1024
# Pictures with nuclei stay well within these; overviews and bare tissue do not.
LEAST_WEIGHT, MOST_SPREAD_OCTAVES = 3.0, 0.35

MOST_PLACES, FIRST_CROPS, CHECKED_CROPS = 2000, 12, 24
USUAL_WHITE = 235
PLAUSIBLE_OCTAVES = 0.3  # a first reading this near ends the check
# The errors that are refused. The second goes by the recorded size, since 10x reads too fine.
FINER_OCTAVES, COARSER_OCTAVES = 0.72, ((0.25, 0.5), (0.65, 0.5))
SLACK_OCTAVES = 0.15  # by which one of the two scales may fall short
CHECKED_SPREAD_OCTAVES, SCALES_APART_OCTAVES = 0.35, 0.6
BLURRED_MPP = 0.33  # what still reads finer than this at the coarser scale is blur or ink


def estimate_pixel_size(slide: Slide) -> PixelSize:
    reading = read_scale(slide)
    for mpp, (finest, coarsest) in SNAPS.items():
        if reading and finest <= reading <= coarsest:
            doubt = min(reading / mpp, 1 / ERROR), max(reading / mpp, ERROR)
            return PixelSize(mpp, mpp, "estimate", doubt)
    if reading is None:
        seen = "it shows too few clear nuclei to estimate one, or is coarser than 20x"
    elif reading > SNAPS[0.5][1]:
        seen = f"it looks like about {reading:.1f} µm/px, coarser than 20x"
    else:
        seen = f"it looks like about {reading:.2f} µm/px, not clearly 40x or 20x"
    raise InputError(
        f"{slide.path} records no pixel size, and {seen}; "
        "if you know it, give it with --mpp (40x is about 0.25, 20x about 0.5)"
    )


def read_scale(slide: Slide) -> float | None:
    """µm/px, from crops of tissue at full and at half resolution; None if they do not agree."""
    native = View(slide, PixelSize(1, 1, "estimate"), 1)  # lengths are in pixels here
    overview = native.at(max(8, max(slide.size) / OVERVIEW_PX))
    tissue = np.argwhere(stained(overview.whole()))[:, ::-1].astype(float) * overview.scale
    if min(slide.size) < CROP_PX or not len(tissue):
        return None
    shrinks = [shrink for shrink in (1, 2) if min(slide.size) >= shrink * CROP_PX]
    crops = [_crops(native.at(shrink), tissue, MOST_CROPS) for shrink in shrinks]
    reading = _estimator().read(np.concatenate(crops), np.repeat(shrinks, [*map(len, crops)]))
    if reading.weight < LEAST_WEIGHT or reading.spread > MOST_SPREAD_OCTAVES:
        return None
    return float(2**reading.octaves)


def check_pixel_size(view: View, overview: NDArray[np.uint8]) -> str | None:
    """A message, if the picture clearly denies a size that a converter or an editor recorded.

    `overview` is the whole slide, as it was scanned.
    """
    slide, size = view.slide, view.pixel_size
    if size.source != "file" or slide.from_scanner:
        return None
    error_at = partial(_error_at, view.as_scanned(), *_sample(view, overview))
    if error := _clear_error(error_at, size.mpp):
        return (
            f"it records {size.mpp:.3g} µm/px, but looks like about "
            f"{size.mpp * 2**error:.2g}; run it alone, with its true size as --mpp"
        )
    return None


def _clear_error(error_at: Callable[[float, int], Reading], mpp: float) -> float | None:
    """In octaves. Two scales must agree on it: blur looks finer too, but less so once shrunk."""
    first = error_at(max(mpp, 0.5), FIRST_CROPS).octaves
    if abs(first) < PLAUSIBLE_OCTAVES:
        return None
    if first < 0:  # at 40x a slight blur would tell
        finest, limit = max(mpp, 0.5), FINER_OCTAVES
    else:
        finest, limit = max(mpp, 0.25), float(np.interp(mpp, *COARSER_OCTAVES))
    errors, weights, spreads = np.transpose([error_at(finest * n, CHECKED_CROPS) for n in (1, 2)])
    if weights.max() < LEAST_WEIGHT or 2 * finest * 2 ** errors[1] < BLURRED_MPP:
        return None
    error, spread = np.average([errors, spreads], axis=1, weights=weights**2)
    agreed = spread < CHECKED_SPREAD_OCTAVES and np.ptp(errors) < SCALES_APART_OCTAVES
    is_clear = abs(error) > limit and min(errors * np.sign(first)) > limit - SLACK_OCTAVES
    return float(error) if agreed and is_clear else None


def _error_at(
    view: View, tissue: Points, white: NDArray[np.float64], mpp: float, count: int
) -> Reading:
    """How much coarser than `mpp` the view at that size looks. A dim lamp would add to that."""
    if min(view.at(mpp).size) < CROP_PX or not len(tissue):
        return Reading(0, 0, 0)
    crops = _crops(view.at(mpp), tissue, count)
    white = np.maximum(white, np.percentile(crops[:, ::3, ::3], BRIGHTEST, axis=(0, 1, 2)))
    gains = (USUAL_WHITE / white).clip(1).astype(np.float32)
    return _estimator().read((crops * gains).clip(0, 255), mpp)


def _sample(view: View, overview: NDArray[np.uint8]) -> tuple[Points, NDArray[np.float64]]:
    """Some places with tissue, and the colour of the glass."""
    few = thinned(overview)
    white = np.percentile(few[:: 1 + len(few) // 256], BRIGHTEST, axis=(0, 1)).clip(DIMMEST_WHITE)
    cells = np.argwhere(stained(few, 255 / white))[:, ::-1]
    cells = cells[:: 1 + len(cells) // MOST_PLACES]
    return cells.astype(float) * np.divide(view.slide.size, few.shape[1::-1]), white


def _crops(view: View, tissue: Points, most: int) -> NDArray[np.uint8]:
    """From a grid with half overlap, spread over the tissue."""
    step, last = CROP_PX // 2, np.subtract(view.size, CROP_PX)
    corners = ((tissue / view.scale / step - 1).round() * step).clip(0, last).astype(int)
    corners = np.random.default_rng(0).permutation(np.unique(corners, axis=0))[:most]
    return np.stack([view.read(Box(x, y, x + CROP_PX, y + CROP_PX)) for x, y in corners.tolist()])


@cache
def _estimator() -> PixelSizeModel:
    return load_as(PixelSizeModel, "pixel-size", "cpu")
