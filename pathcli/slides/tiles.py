"""The grid of tiles that the network sees."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from pathcli.slides.tissue import Tissue
from pathcli.slides.view import Box, View

TILE_PX = 576
MARGIN_UM = 8.0  # a nucleus on the edge of a core is still seen whole


class Tile(NamedTuple):
    box: Box  # what the network sees
    core: Box  # what it answers for; the cores cover the view without overlap


def plan_tiles(view: View, tissue: Tissue, size_step_px: int) -> list[Tile]:
    """The tiles that hold tissue, row by row. Their sides are multiples of `size_step_px`."""
    step = math.ceil(TILE_PX / size_step_px) * size_step_px - 2 * _margin_px(view)
    return [
        tile_around(core, view, size_step_px)
        for core in view.grid(step)
        if tissue.touches(np.reshape(core, (2, 2)) * view.scale)
    ]


def tile_around(core: Box, view: View, size_step_px: int) -> Tile:
    margin = _margin_px(view)
    width, height = (
        math.ceil((side + 2 * margin) / size_step_px) * size_step_px for side in core.size
    )
    x, y = core.left - margin, core.top - margin
    return Tile(Box(x, y, x + width, y + height), core)


def _margin_px(view: View) -> int:
    return round(MARGIN_UM / view.mpp)


def in_batches(tiles: Iterable[Tile], most: int) -> Iterator[list[Tile]]:
    """Runs of tiles of one size, in order."""
    for _, run in groupby(tiles, key=lambda tile: tile.box.size):
        while batch := list(islice(run, most)):
            yield batch
