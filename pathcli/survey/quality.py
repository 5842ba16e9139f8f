"""Where the model cannot be trusted, and whether a slide is H&E at all."""

from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage

from pathcli.slides.normalisation import Normalisation
from pathcli.slides.view import View
from pathcli.survey.area import shape_of
from pathcli.survey.detail import (
    FULL,
    LEAST_SHARPNESS,
    OLD_LEAST_SHARPNESS,
    REDDISH,
    Detail,
    inspect,
)
from pathcli.survey.ink import RIM, find_ink, grain_of
from pathcli.survey.morphology import Mask, bands_of, closed, dilated, eroded, opened
from pathcli.survey.pixel_size import check_pixel_size
from pathcli.survey.tissue import MASK_MPP, Tissue, fill_tissue, find_stain, stained

# All lengths are in cells of the overview.
NEAR, FAR = 7, 25  # the windows in which cells vote on focus
LEAST_FOREIGN = 40  # less is dirt
BROWN_SHARE = 0.02
MOST_GAIN = 2.7  # of haematoxylin, past which the nuclei are not brought back
STRONGEST_CAST = 0.42  # no lamp has less of one colour, against another


class Quality(NamedTuple):
    tissue: Tissue  # with its faulty parts, and without ink on glass
    faults: dict[str, Any]  # a shapely geometry for each of `blur` and `ink`
    doubts: dict[str, str]  # about the slide as a whole, by kind


def assess(view: View, thumbnail: NDArray[np.uint8], scope: Any, is_old: bool) -> Quality:
    """`view` is normalised, and only `scope` is looked at closely. `is_old` is of the model."""
    assert view.normalisation
    overview, white = view.at(MASK_MPP), np.array(view.normalisation.white)
    stain = find_stain(view, thumbnail, white)
    # What is brightest may be no glass: gapless tissue, or ink over all of it.
    if is_tissue := _white_is_tissue(white, stain, thumbnail):
        stain = stained(thumbnail)
    if is_tissue or white.min() < STRONGEST_CAST * white.max():
        white[:] = white.max()
    wanted = stain.copy()
    for channel, level in enumerate(white):
        wanted |= thumbnail[..., channel] < 0.85 * level
    near = scope.buffer(2 * FAR * overview.scale.max(), quad_segs=1)
    shapely.prepare(near)
    limits = OLD_LEAST_SHARPNESS if is_old else LEAST_SHARPNESS
    detail = inspect(overview, dilated(wanted, RIM), near, white.tolist(), limits)

    stain &= detail.marked  # a coarse JPEG level bleeds colour onto the glass
    stain |= (detail.pink > 1) & (detail.pink < FULL // 2)  # walls too thin for the overview
    ink = find_ink(detail, stain)
    tissue = fill_tissue(stain & ~ink, np.where(ink, FULL, detail.cover)) & ~ink
    doubts = {}
    if reason := _why_not_he(tissue, ink, detail):
        doubts["not_he"] = f"it does not look like H&E: {reason}"
        tissue = fill_tissue(detail.cover > FULL // 2, detail.cover) & ~ink  # of any colour
    elif contradiction := check_pixel_size(view, thumbnail):
        doubts["wrong_mpp"] = contradiction
    elif _lacks_haematoxylin(view.normalisation, tissue, detail):
        doubts["faded"] = "it has strong eosin but too little haematoxylin to show its nuclei"
    faults = {"blur": _blur(tissue, detail) & ~ink, "ink": ink}
    under = _tissue_under(ink, stain, detail)
    # Ink fills a cell as tissue does, so the rim of the mask must not reach into it.
    fullness = np.where(ink, under * np.uint8(FULL), detail.cover)
    return Quality(
        Tissue(tissue | under, fullness, overview.scale),
        {reason: shape_of(cells, overview.scale) for reason, cells in faults.items()},
        doubts,
    )


def _white_is_tissue(white: NDArray[np.float64], stain: Mask, thumbnail: NDArray[np.uint8]) -> bool:
    """Glass under a pink lamp is pink too, but stretches far from any nucleus."""
    if not stained(white.astype(np.uint8)[None, None]).all():
        return False
    pink = stained(thumbnail)
    return bool((pink & ~dilated(stain, 6)).sum() < 0.05 * pink.sum())


def _tissue_under(ink: Mask, stain: Mask, detail: Detail) -> Mask:
    """Ink is out of focus, so what is sharp within it is tissue. Its own edge does not count."""
    deep = ink & (_vote(detail.focus * eroded(ink, 2 * RIM + 2), FAR) > 0.1)
    deep &= ~grain_of(deep, stain & ~ink, ~ink & (detail.cover < FULL // 2))
    rim = stain & (detail.focus > 0) & (detail.redness < REDDISH) & (detail.cover == FULL)
    return ink & (deep | closed(rim, 2 * RIM))


def _blur(tissue: Mask, detail: Detail) -> Mask:
    """Plain places, such as fat, mucin and smooth stroma, go with what is around them."""
    near = dilated(tissue, 1)
    focus = detail.focus * near
    if not (focus < 0).any():
        return np.zeros_like(tissue)
    votes = _vote(focus, NEAR)
    votes = np.where(np.abs(votes) < 0.15, _vote(focus, FAR), votes)
    return dilated(opened(votes < -0.02, 2), RIM + 1) & near


def _why_not_he(tissue: Mask, ink: Mask, detail: Detail) -> str | None:
    seen = (detail.focus != 0) & ~ink
    brown, pink, cover = (int(own[seen].sum()) for own in (detail.brown, detail.pink, detail.cover))
    if brown > max(pink, BROWN_SHARE * cover, LEAST_FOREIGN * FULL):
        return "it has more brown than pink, as an immunostain has"
    solid = eroded((detail.focus > 0) & (detail.cover > FULL // 2) & ~ink, 1)
    if (solid & ~tissue).sum() > max(LEAST_FOREIGN, (solid & tissue).sum()):
        return "most of it has the colour of neither stain"
    return None


def _lacks_haematoxylin(normalisation: Normalisation, tissue: Mask, detail: Detail) -> bool:
    """Smooth stroma has no nuclei to show, and blood on glass is too little to judge by."""
    haematoxylin, eosin, _ = normalisation.stain_gains
    textured = tissue & (detail.focus > 0) & (detail.cover == FULL)
    enough = textured.sum() > max(4 * LEAST_FOREIGN, tissue.sum() / 2)
    return bool(haematoxylin > MOST_GAIN and eosin < 1 and enough)


def _vote(focus: NDArray[np.int8], window: int) -> NDArray[np.float32]:
    votes = np.zeros(focus.shape, np.float32)
    for rows in bands_of(focus != 0, window):
        ndimage.uniform_filter(focus[rows].astype(np.float32), window, votes[rows])
    return votes
