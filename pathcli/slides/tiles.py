"""The tile grid, and the threads that read it ahead of the network."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

import numpy as np

from pathcli.slides.tissue import Tissue
from pathcli.slides.view import Box, View

TILE_PX = 576
MARGIN_UM = 8.0  # a nucleus on the edge of a core is still seen whole

Item = TypeVar("Item")
Result = TypeVar("Result")


class Tile(NamedTuple):
    box: Box  # what the network sees
    core: Box  # what it answers for; the cores cover the view without overlap


def plan_tiles(view: View, tissue: Tissue, size_step_px: int) -> list[Tile]:
    """The tiles that hold tissue, row by row. Their sides are multiples of `size_step_px`."""
    margin = round(MARGIN_UM / view.mpp)
    step = math.ceil(TILE_PX / size_step_px) * size_step_px - 2 * margin
    tiles = []
    for top in range(0, view.height, step):
        for left in range(0, view.width, step):
            core = Box(left, top, min(left + step, view.width), min(top + step, view.height))
            if tissue.touches(np.reshape(core, (2, 2)) * view.scale):
                width, height = (
                    math.ceil((side + 2 * margin) / size_step_px) * size_step_px
                    for side in core.size
                )
                x, y = left - margin, top - margin
                tiles.append(Tile(Box(x, y, x + width, y + height), core))
    return tiles


def in_batches(tiles: Iterable[Tile], most: int) -> Iterator[list[Tile]]:
    """Runs of tiles of one size, in order."""
    for _, run in groupby(tiles, key=lambda tile: tile.box.size):
        while batch := list(islice(run, most)):
            yield batch


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map` on threads, in order, through a queue of at most two results a thread."""
    pool = ThreadPoolExecutor(threads)
    queue: deque[Future[Result]] = deque()
    try:
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) >= 2 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
