"""Estimating a slide's normalisation, from its overview and a fixed sample of places."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pathcli.slides.normalisation import UNMIXING, Normalisation
from pathcli.slides.tissue import MASK_MPP, stained, thinned
from pathcli.slides.view import Box, View

SAMPLE_MPP = 1.0  # parts nuclei, yet hardly changes with focus or noise
PLACE_UM, PLACES = 128, 24
BRIGHTEST = 99.5  # the percentile that is taken for glass
DIMMEST_WHITE = 56  # an exposure of under a quarter is no bright field
# For each stain: a place's strength is this percentile of its pixels' amounts.
PERCENTILES, USUAL_STRENGTHS = (99.0, 95.0, 95.0), (1.3, 0.4, 0.4)
# A field with few nuclei passes for a faded one, so the way to the usual is gone only in part.
SHARE = 0.65
GAINS = (0.3, 3.0)  # more would raise bare stroma or fat to the look of nuclei

Pixels = NDArray[np.uint8]


def estimate_normalisation(view: View, overview: Pixels) -> Normalisation:
    """From the slide as it was scanned, and all of it at `MASK_MPP`."""
    glass = _white([thinned(overview)])
    fine = view.at(SAMPLE_MPP)
    places = [fine.read(box) for box in _places(fine, stained(overview, 255 / glass))]
    if not places:
        return Normalisation(tuple(glass.tolist()))
    # Where there is no open glass, the gaps between cells are brighter than the overview.
    balanced = Normalisation(tuple(np.maximum(glass, _white(places)).tolist()))
    strengths = [
        list(map(np.percentile, (balanced.density(place) @ UNMIXING).T, PERCENTILES))
        for place in places
    ]
    # Most places may lack nuclei, and a few may hold ink or a fold.
    gains = (USUAL_STRENGTHS / np.percentile(strengths, 75, axis=0).clip(1e-3)) ** SHARE
    return balanced._replace(stain_gains=tuple(gains.clip(*GAINS).round(3).tolist()))


def _white(pictures: list[Pixels]) -> NDArray[np.float64]:
    scanned = np.concatenate([pixels[~_is_fill(pixels)] for pixels in pictures])
    if not len(scanned):
        return np.full(3, 255.0)
    return np.percentile(scanned, BRIGHTEST, axis=0).clip(DIMMEST_WHITE).round(1)


def _is_fill(pixels: Pixels) -> NDArray[np.bool_]:
    """Flat, pure white was never scanned. Its rim is mixed with what was."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return ndimage.maximum_filter(ndimage.minimum_filter(red & green & blue == 255, 3), 9)


def _places(fine: View, tissue: NDArray[np.bool_]) -> list[Box]:
    """Squares of a grid, spread evenly over the stained pixels of the overview."""
    size = np.array([fine.width, fine.height])
    counts = (size * SAMPLE_MPP / PLACE_UM).round().clip(1).astype(int)
    starts = [np.arange(n) * side // n for n, side in zip(counts[::-1], tissue.shape, strict=True)]
    amounts = np.add.reduceat(np.add.reduceat(tissue, starts[0], 0, np.uint8), starts[1], 1, int)
    if amounts.sum() * MASK_MPP**2 < 1000:
        return []
    shares = (np.arange(PLACES) + 0.5) / PLACES
    chosen = np.unique(amounts.cumsum().searchsorted(shares * amounts.sum()))
    cells = np.column_stack(np.divmod(chosen, counts[0])[::-1])
    return [Box(*own) for own in (np.hstack([cells, cells + 1]) * [*size, *size] // [*counts, *counts]).tolist()]
