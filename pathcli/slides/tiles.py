"""The grid of tiles that a network sees."""

import math
from collections.abc import Iterable, Iterator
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
            self._around(core)
            for core in self.view.grid(self.step)
            if area.touches(np.reshape(core, (2, 2)) * self.view.scale)
        ]

    def holding(self, points: NDArray[np.float64]) -> dict[Tile, NDArray[np.intp]]:
        """The tiles whose cores hold points, in view pixels, and the rows of those points."""
        cores = self.view.grid(self.step)
        column, row = (points // self.step).astype(int).T
        numbers = pd.Series(row * math.ceil(self.view.width / self.step) + column)
        groups = sorted(numbers.groupby(numbers).indices.items())
        return {self._around(cores[number]): rows for number, rows in groups}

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
