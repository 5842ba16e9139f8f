"""Slide, tiles, network, table: the one path that every command shares."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from pathcli.journal import Journal, Steps
from pathcli.model import MicroNetModel, NucleusModel
from pathcli.nuclei import outlines
from pathcli.nuclei.seams import Seams
from pathcli.nuclei.table import OUTLINE, STAIN_COLUMNS, TUMOUR, Points, make_table
from pathcli.pipelines.engine import run_tiles
from pathcli.pipelines.networks import Found
from pathcli.slides.tiles import Area, Grid, Tile
from pathcli.slides.view import View

SAME_NUCLEUS_UM = 2.5  # two tiles' points this close are one nucleus
MARGIN_UM = 8.0  # a nucleus on the edge of a core is still seen whole
TILES_PER_TABLE = 16  # a table costs milliseconds, however few its rows

Tables = Generator[pd.DataFrame, None, None]


def find_nuclei(
    view: View, area: Area, model: NucleusModel, threshold: float, journal: Journal
) -> Tables:
    """A table for every few tiles, after an empty one that gives the columns."""
    view = view.at(model.config.mpp)
    tiles = _grid(view, model).touching(area)
    seams = Seams(SAME_NUCLEUS_UM / view.mpp)

    def work(rest: Sequence[Tile]) -> Steps:
        with closing(run_tiles(view, rest, model)) as results:
            yield from (found.only(found.scores >= threshold).arrays() for found in results)

    def claimed(tile: Tile, found: Found) -> Found:
        points = found.points + tile.box[:2]
        keep = seams.claim(points, tile.core)
        # A nucleus cut by the slide's edge may be placed just outside it.
        points = _on_slide(points * view.scale, view).round(2)
        return found._replace(points=points).only(keep & area.contains(points))

    yield _tabulate(_nothing(model), view, model)
    with closing(journal.steps(view.slide.path.name, tiles, work)) as steps:
        kept = (claimed(tile, Found(**own)) for tile, own in zip(tiles, steps, strict=True))
        yield from (_tabulate(found, view, model) for found in _gathered(kept))


def examine_nuclei(
    view: View, points: Points, model: NucleusModel, journal: Journal, task: str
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

    def work(rest: Sequence[Tile]) -> Steps:
        with closing(run_tiles(view, rest, model, given)) as results:
            for tile, found in zip(rest, results, strict=True):
                yield found.only(np.arange(len(owned[tile]))).arrays()

    yield _tabulate(_nothing(model), view, model)
    waiting = np.concatenate([np.empty(0, np.intp), *owned.values()])
    with closing(journal.steps(task, list(owned), work)) as steps:
        for found in _gathered(Found(**own) for own in steps):
            rows, waiting = np.split(waiting, [len(found.points)])
            yield _tabulate(found._replace(points=points[rows]), view, model).set_axis(rows)


def _gathered(by_tile: Iterator[Found]) -> Iterator[Found]:
    while some := [found.arrays() for found in islice(by_tile, TILES_PER_TABLE)]:
        yield Found(**{name: np.concatenate([own[name] for own in some]) for name in some[0]})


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
