"""Where a slide has pen or marking ink. Lengths and areas are in cells of the overview."""

import numpy as np
from scipy import ndimage

from pathcli.survey.detail import FULL, REDDISH, SCARLET, SOLID_RED, WARM, Detail
from pathcli.survey.morphology import Mask, closed, dilated, eroded, opened

RIM = 2  # by which a fault is widened, since its edge looks like its good neighbours
RED_REACH = 12  # of red ink over tissue, from where it is certain
LEAST_STROKE, LEAST_TISSUE = 8, 40


def find_ink(detail: Detail, stain: Mask) -> Mask:
    dark = dilated(opened(detail.veiled, 1), 1) | _strokes(detail.inky, ~detail.inky)
    dry = opened(closed(detail.sombre & ~dilated(stain, 1), 1), 1)  # a dry pen leaves gaps
    return dilated(dark | dry | _red_ink(detail), RIM)


def grain_of(sharp_ink: Mask, stain: Mask, glass: Mask) -> Mask:
    """What is sharp right up to bare glass, and meets no tissue, is the pen's own grain."""
    if not (on_glass := _strokes(sharp_ink, glass)).any():
        return on_glass
    return on_glass & ~ndimage.binary_propagation(dilated(stain, RIM), mask=on_glass)


def _red_ink(detail: Detail) -> Mask:
    """Blood is as red as a pen. But it is in focus, has gaps, and lies in tissue, not on glass."""
    reddish, scarlet, solid = (detail.redness >= n for n in (REDDISH, SCARLET, SOLID_RED))
    if not scarlet.any():
        return scarlet
    smooth = scarlet & (detail.focus <= 0)
    structure = detail.redness[(detail.focus > 0) & (detail.cover == FULL)]
    if len(structure) > LEAST_TISSUE and (structure >= WARM).mean() > 0.7:
        return dilated(eroded(smooth, 3), 4)  # this laboratory's eosin is red too
    certain = eroded(smooth, 1) | eroded(solid, 1) | _strokes(scarlet, detail.cover < FULL // 2)
    return ndimage.binary_dilation(certain, np.ones((3, 3)), RED_REACH, reddish)


def _strokes(cells: Mask, ground: Mask) -> Mask:
    """The patches of some size whose surroundings are mostly that ground."""
    if not cells.any():
        return cells
    patches, count = ndimage.label(cells, np.ones((3, 3)))
    around = dilated(patches, 2) * ~dilated(cells, 1)
    on_ground, rims = (
        np.bincount(own, minlength=count + 1) for own in (around[ground], around.ravel())
    )
    is_stroke = (np.bincount(patches.ravel()) >= LEAST_STROKE) & (2 * on_ground > rims)
    return is_stroke[patches] & cells
