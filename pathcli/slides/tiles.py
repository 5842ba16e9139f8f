"""The grid of tiles that a network sees."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli.slides.view import Box, View

TILE_PX = 576


class Area(Protocol):
    """The part of a slide to analyse, in slide pixels."""

    def contains(self, points: NDArray[np.float64]) -> NDArray[np.bool_]: ...

    def touches(self, corners: NDArray[np.float64]) -> bool: ...


class Tile(NamedTuple):
    box: Box  # what the network sees
    core: Box  # what it answers for; the cores cover the view without overlap


class Grid(NamedTuple):
    """Tiles come row by row, and their sides are multiples of `size_step_px`."""

    view: View
    size_step_px: int
    margin_px: int

    @property
    def step(self) -> int:
        return self._rounded_up(max(TILE_PX, 4 * self.margin_px)) - 2 * self.margin_px

    def touching(self, area: Area) -> list[Tile]:
        return [
            self._trimmed(self._around(core), area)
            for core in self.view.grid(self.step)
            if self._meets(core, area)
        ]

    def holding(self, points: NDArray[np.float64]) -> dict[Tile, NDArray[np.intp]]:
        """The tiles whose cores hold points, in view pixels, and the rows of those points."""
        cores = self.view.grid(self.step)
        column, row = (points // self.step).astype(int).T
        numbers = pd.Series(row * math.ceil(self.view.width / self.step) + column)
        groups = sorted(numbers.groupby(numbers).indices.items())
        return {self._around(cores[number]): rows for number, rows in groups}

    def _meets(self, box: Sequence[int], area: Area) -> bool:
        return area.touches(np.reshape(box, (2, 2)) * self.view.scale)

    def _trimmed(self, tile: Tile, area: Area) -> Tile:
        """Sides move in over glass by whole steps, which keeps the network's windows in place."""
        box, step = list(tile.box), self.size_step_px
        for side, inwards in enumerate((1, 1, -1, -1)):
            opposite, lost = (side + 2) % 4, list(tile.core)
            while abs(box[opposite] - box[side]) > step:
                lost[opposite] = box[side] + inwards * (step + self.margin_px)
                if self._meets(lost, area):
                    break
                box[side] += inwards * step
        return Tile(Box(*box), tile.core)

    def _around(self, core: Box) -> Tile:
        width, height = (self._rounded_up(side + 2 * self.margin_px) for side in core.size)
        x, y = core.left - self.margin_px, core.top - self.margin_px
        return Tile(Box(x, y, x + width, y + height), core)

    def _rounded_up(self, side: int) -> int:
        return math.ceil(side / self.size_step_px) * self.size_step_px


def in_batches(tiles: Iterable[Tile], most: int) -> Iterator[list[Tile]]:
    """Runs of tiles of one size, in order."""
    for _, run in groupby(tiles, key=lambda tile: tile.box.size):
        while batch := list(islice(run, most)):
            yield batch
