"""Slide, tiles, network, table: the one path that every command shares."""

import math
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np
import pandas as pd
import shapely
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree

from pathcli.allocator import release_free_memory
from pathcli.errors import ModelError
from pathcli.model import MicroNetModel, NucleusModel
from pathcli.nuclei import outlines
from pathcli.nuclei.seams import Seams
from pathcli.nuclei.table import OUTLINE, STAIN_COLUMNS, TUMOUR, Points, make_table
from pathcli.pipelines.networks import Found, examine
from pathcli.runtime import Progress
from pathcli.slides.tiles import Area, Grid, Tile, in_batches
from pathcli.slides.view import View
from pathcli.threads import map_ahead, network_threads, usable_cores

SAME_NUCLEUS_UM = 2.5  # two tiles' points this close are one nucleus
MARGIN_UM = 8.0  # a nucleus on the edge of a core is still seen whole
TILES_PER_RELEASE = 64
GPU_BATCH = 4
MOST_READERS = 16
MOST_WORKERS = 6  # each holds 200 MB of activations

Tables = Generator[pd.DataFrame, None, None]


def find_nuclei(
    view: View, area: Area, model: NucleusModel, threshold: float, progress: Progress
) -> Tables:
    """A table for each tile, after an empty one that gives the columns."""
    view = view.at(model.config.mpp)
    tiles = _grid(view, model).touching(area)
    seams = Seams(SAME_NUCLEUS_UM / view.mpp)
    yield _tabulate(_nothing(model), view, model)
    with closing(_run_tiles(view, tiles, model, progress, view.slide.path.name)) as results:
        for tile, found in results:
            found = found.only(found.scores >= threshold)
            points = found.points + tile.box[:2]
            keep = seams.claim(points, tile.core)
            # A nucleus cut by the slide's edge may be placed just outside it.
            points = _on_slide(points * view.scale, view)
            keep &= area.contains(points)
            yield _tabulate(found._replace(points=points).only(keep), view, model)


def examine_nuclei(
    view: View, points: Points, model: NucleusModel, progress: Progress, task: str
) -> Tables:
    """The same tables for given points, in slide pixels. The index is the point's number."""
    view = view.at(model.config.mpp)
    points = _on_slide(points, view)
    placed = points / view.scale
    owned = _grid(view, model).holding(placed)
    tree = KDTree(placed, balanced_tree=False)

    def rows_in(tile: Tile) -> NDArray[np.intp]:
        """The tile's own points, then those in its margin."""
        start, end = np.reshape(tile.box, (2, 2))
        near = tree.query_ball_point((start + end) / 2, max(tile.box.size) / 2, p=np.inf)
        others = np.setdiff1d(near, owned[tile])
        seen = ((placed[others] >= start) & (placed[others] < end)).all(axis=1)
        return np.concatenate([owned[tile], others[seen]])

    def given(tile: Tile) -> Points:
        return placed[rows_in(tile)] - tile.box[:2]

    yield _tabulate(_nothing(model), view, model)
    with closing(_run_tiles(view, list(owned), model, progress, task, given)) as results:
        for tile, found in results:
            rows = owned[tile]
            own = found.only(np.arange(len(rows)))._replace(points=points[rows])
            yield _tabulate(own, view, model).set_axis(rows)


def outline_columns(found: Found, view: View) -> dict[str, NDArray[np.generic]]:
    """The measurements and polygons of nuclei in slide pixels, whose rays are in the view's."""
    if found.rays is None or found.stains is None:
        return {}
    corners = np.array([(0, 0), (view.width, view.height)], float)
    rays = outlines.cut_to(found.rays, found.points / view.scale, corners)
    spokes = rays[..., None] * outlines.DIRECTIONS * view.scale
    sizes = outlines.measure(spokes * view.pixel_size[:2])
    return {
        **{name: values.round(2).clip(0.01) for name, values in sizes.items()},
        **dict(zip(STAIN_COLUMNS, found.stains.T.astype(float).round(4), strict=True)),
        OUTLINE: shapely.polygons((found.points[:, None] + spokes).round(2)),
    }


def _tabulate(found: Found, view: View, model: NucleusModel) -> pd.DataFrame:
    classes, grades = model.config.classes, model.config.grades
    tumour = found.tumour
    if grades:  # only tumour nuclei are graded
        tumour = found.probabilities[:, np.isin(classes, list(grades))].sum(axis=1)
    more = {} if tumour is None else {TUMOUR: tumour.astype(float).round(4)}
    more |= outline_columns(found, view)
    return make_table(found.points, found.scores, found.probabilities, classes, more)


def _nothing(model: NucleusModel) -> Found:
    found = Found(np.empty((0, 2)), np.empty(0), np.empty((0, len(model.config.classes))))
    if isinstance(model, MicroNetModel):
        return found._replace(rays=np.empty((0, outlines.RAYS)), stains=np.empty((0, 2)))
    return found._replace(tumour=np.empty(0) if model.config.predicts_tumour else None)


def _on_slide(points: Points, view: View) -> Points:
    return np.clip(points, 0.5, np.subtract(view.slide.size, 0.5))


def _grid(view: View, model: NucleusModel) -> Grid:
    margin_um = outlines.LONGEST_UM if isinstance(model, MicroNetModel) else MARGIN_UM
    return Grid(view, model.config.network.size_step_px, round(margin_um / view.mpp))


def _run_tiles(
    view: View,
    tiles: list[Tile],
    model: NucleusModel,
    progress: Progress,
    task: str,
    given: Callable[[Tile], Points] | None = None,
) -> Generator[tuple[Tile, Found], None, None]:
    """Readers feed batches to the workers that run the network; results keep the tiles' order."""
    on_gpu, cores = model.device.type == "cuda", network_threads()
    # A tile for each core beats all cores on one tile, most of all on a busy machine.
    workers = 1 if on_gpu else max(1, min(len(tiles), cores // math.ceil(cores / MOST_WORKERS)))
    readers = min(usable_cores(), MOST_READERS) if on_gpu else 1 + cores // 8

    def predict(work: tuple[list[Tile], NDArray[np.uint8]]) -> list[Found]:
        batch, images = work
        torch.set_num_threads(cores // workers)
        try:
            return examine(model, images, [given(tile) for tile in batch] if given else None)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{model.device} ran out of memory; free it, or use --device cpu"
            ) from error

    progress(task, 0, len(tiles))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        pixels = stack.enter_context(closing(map_ahead(view.read, (t.box for t in tiles), readers)))
        batches = (
            (batch, np.stack([next(pixels) for _ in batch]))
            for batch in in_batches(tiles, GPU_BATCH if on_gpu else 1)
        )
        results = stack.enter_context(closing(map_ahead(predict, batches, workers)))
        for done, pair in enumerate(zip(tiles, chain.from_iterable(results), strict=True), start=1):
            yield pair
            progress(task, done, len(tiles))
            if done % TILES_PER_RELEASE == 0:
                release_free_memory()
