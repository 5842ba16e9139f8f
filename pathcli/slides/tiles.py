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
    margin = round(MARGIN_UM / view.mpp)
    step = math.ceil(TILE_PX / size_step_px) * size_step_px - 2 * margin
    tiles = []
    for core in view.grid(step):
        if tissue.touches(np.reshape(core, (2, 2)) * view.scale):
            width, height = (
                math.ceil((side + 2 * margin) / size_step_px) * size_step_px for side in core.size
            )
            x, y = core.left - margin, core.top - margin
            tiles.append(Tile(Box(x, y, x + width, y + height), core))
    return tiles


def in_batches(tiles: Iterable[Tile], most: int) -> Iterator[list[Tile]]:
    """Runs of tiles of one size, in order."""
    for _, run in groupby(tiles, key=lambda tile: tile.box.size):
        while batch := list(islice(run, most)):
            yield batch
