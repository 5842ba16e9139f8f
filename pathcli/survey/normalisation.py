"""Estimating a slide's normalisation, from its overview and a fixed sample of places."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pathcli.slides.normalisation import UNMIXING, Normalisation
from pathcli.slides.view import Box, View
from pathcli.survey.morphology import dilated, eroded
from pathcli.survey.tissue import MASK_MPP, read_overview, stained, thinned

SAMPLE_MPP = 1.0  # parts nuclei, yet hardly changes with focus or noise
PLACE_UM, PLACES = 128, 24
LEAST_TISSUE_UM2 = 1000
BRIGHTEST = 99.5  # the percentile that is taken for glass
DIMMEST_WHITE = 56  # an exposure of under a quarter is no bright field
# For each stain: a place's strength is this percentile of its pixels' amounts.
PERCENTILES, USUAL_STRENGTHS = (99.0, 95.0, 95.0), (1.3, 0.4, 0.4)
# A field with few nuclei passes for a faded one, so the way to the usual is gone only in part.
SHARE = 0.65
GAINS = (0.3, 3.0)  # more would raise bare stroma or fat to the look of nuclei

Pixels = NDArray[np.uint8]


def normalise(view: View, overview: Pixels | None = None) -> View:
    """`overview` is that of `read_overview`, if it has been read."""
    overview = read_overview(view) if overview is None else overview
    return replace(view, normalisation=_estimate(view, overview))


def _estimate(view: View, overview: Pixels) -> Normalisation:
    glass = _white([thinned(overview)])
    # From the level that the networks read, so that a pyramid's own filter changes nothing.
    fine = replace(view, mpp=SAMPLE_MPP, oversampling=2)
    places = [fine.read(box) for box in _places(fine, stained(overview, 255 / glass))]
    if not places:
        return Normalisation(tuple(glass.tolist()))
    # For the same reason the overview counts only where open glass clearly outshines the places.
    gaps = _white(places)
    balanced = Normalisation(tuple(np.where(glass > 1.02 * gaps, glass, gaps).tolist()))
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
    return dilated(eroded(red & green & blue == 255, 1), 4)


def _places(fine: View, tissue: NDArray[np.bool_]) -> list[Box]:
    """Squares of a grid, spread evenly over the stained pixels of the overview."""
    size = np.array([fine.width, fine.height])
    counts = (size * SAMPLE_MPP / PLACE_UM).round().clip(1).astype(int)
    starts = [np.arange(n) * side // n for n, side in zip(counts[::-1], tissue.shape, strict=True)]
    amounts = np.add.reduceat(np.add.reduceat(tissue, starts[0], 0, np.uint8), starts[1], 1, int)
    if amounts.sum() * MASK_MPP**2 < LEAST_TISSUE_UM2:
        return []
    shares = (np.arange(PLACES) + 0.5) / PLACES
    chosen = np.unique(amounts.cumsum().searchsorted(shares * amounts.sum()))
    cells = np.column_stack(np.divmod(chosen, counts[0])[::-1])
    corners = np.stack([cells, cells + 1], axis=1) * size // counts
    return [Box(*own) for own in corners.reshape(-1, 4).tolist()]
