"""Slide, tiles, network, table: the one path that every command shares."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import islice, starmap

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from pathcli.inference.engine import run_tiles
from pathcli.inference.predictor import Found, Predictor, Wanted
from pathcli.nuclei.outlines import DIRECTIONS, cut_to, measure
from pathcli.nuclei.seams import Seams
from pathcli.nuclei.table import OUTLINE, STAIN_COLUMNS, TUMOUR, Points, make_table
from pathcli.runtime.journal import Steps
from pathcli.slides.tiles import Area, Grid, Tile
from pathcli.slides.view import View

SAME_NUCLEUS_UM = 2.5  # two tiles' points this close are one nucleus
MOST_GIVEN = 4096  # points to a pass, whose cost is quadratic; no tissue has so many in a tile
TILES_PER_TABLE = 16  # a table costs milliseconds, however few its rows

Tables = Generator[pd.DataFrame, None, None]


def find_nuclei(view: View, area: Area, model: Predictor, wanted: Wanted) -> Tables:
    """A table for every few tiles, after an empty one that gives the columns."""
    view = model.config.seen(view)
    tiles = _grid(view, model).touching(area)
    seams = Seams(SAME_NUCLEUS_UM / view.mpp)

    def work(rest: Sequence[Tile]) -> Steps:
        with closing(run_tiles(view, rest, model, wanted)) as results:
            yield from (found.arrays() for found in results)

    def claimed(tile: Tile, found: Found) -> Found:
        points = found.points + tile.box[:2]
        keep = seams.claim(points, tile.core)
        # A nucleus cut by the slide's edge may be placed just outside it.
        points = _on_slide(points * view.scale, view).round(2)
        return found._replace(points=points).only(keep & area.contains(points))

    yield _tabulate(model.nothing(wanted), view, model)
    with closing(view.journal.steps(view.slide.path.name, tiles, work)) as steps:
        kept = (claimed(tile, Found(**own)) for tile, own in zip(tiles, steps, strict=True))
        yield from (_tabulate(found, view, model) for found in _gathered(kept))


def examine_nuclei(
    view: View, points: Points, model: Predictor, task: str, outlines: bool = False
) -> Tables:
    """The same tables for given points, in slide pixels. The index is the point's number."""
    view, wanted = model.config.seen(view), Wanted(outlines=outlines)
    points = _on_slide(points, view)
    placed = points / view.scale
    tree = KDTree(placed, balanced_tree=False)
    passes = [
        (tile, rows[start : start + MOST_GIVEN], len(rows) > MOST_GIVEN)
        for tile, rows in _grid(view, model).holding(placed).items()
        for start in range(0, len(rows), MOST_GIVEN)
    ]

    def given(tile: Tile, rows: NDArray[np.intp], crowded: bool) -> Points:
        """The pass's own points, then those in the tile's margin."""
        start, end = np.reshape(tile.box, (2, 2))
        reach = 0 if crowded else max(tile.box.size) / 2
        others = np.setdiff1d(tree.query_ball_point((start + end) / 2, reach, p=np.inf), rows)
        around = placed[others.astype(int)]
        seen = around[((around >= start) & (around < end)).all(axis=1)]
        return np.concatenate([placed[rows], seen[:MOST_GIVEN]]) - start

    def work(rest: Sequence[tuple[Tile, NDArray[np.intp], bool]]) -> Steps:
        tiles = [tile for tile, _, _ in rest]
        with closing(run_tiles(view, tiles, model, wanted, starmap(given, rest))) as results:
            for (_, rows, _), found in zip(rest, results, strict=True):
                yield found.only(np.arange(len(rows))).arrays()

    yield _tabulate(model.nothing(wanted), view, model)
    waiting = np.concatenate([np.empty(0, np.intp), *(rows for _, rows, _ in passes)])
    with closing(view.journal.steps(task, passes, work)) as steps:
        for found in _gathered(Found(**own) for own in steps):
            rows, waiting = np.split(waiting, [len(found.points)])
            yield _tabulate(found._replace(points=points[rows]), view, model).set_axis(rows)


def _gathered(by_tile: Iterator[Found]) -> Iterator[Found]:
    while some := [found.arrays() for found in islice(by_tile, TILES_PER_TABLE)]:
        yield Found(**{name: np.concatenate([own[name] for own in some]) for name in some[0]})


def _outline_columns(found: Found, view: View) -> dict[str, NDArray[np.generic]]:
    """The measurements and polygons of nuclei in slide pixels, whose rays are in the view's."""
    if found.rays is None or found.stains is None:
        return {}
    corners = np.array([(0, 0), view.size], float)
    rays = cut_to(found.rays, found.points / view.scale, corners)
    spokes = rays[..., None] * DIRECTIONS * view.scale
    sizes = measure(spokes * view.pixel_size[:2])
    # Measured against the glass, but at the strength that the slide really has.
    stains = found.stains / (view.normalisation.stain_gains[:2] if view.normalisation else 1)
    return {
        **{name: values.round(2).clip(0.01) for name, values in sizes.items()},
        **dict(zip(STAIN_COLUMNS, stains.T.astype(float).round(4), strict=True)),
        OUTLINE: shapely.polygons((found.points[:, None] + spokes).round(2)),
    }


def _tabulate(found: Found, view: View, model: Predictor) -> pd.DataFrame:
    classes, grades = model.config.classes, model.config.grades
    tumour = found.tumour
    if grades:  # only tumour nuclei are graded
        tumour = found.probabilities[:, np.isin(classes, list(grades))].sum(axis=1)
    more = {} if tumour is None else {TUMOUR: tumour.astype(float).round(4)}
    more |= _outline_columns(found, view)
    return make_table(found.points, found.scores, found.probabilities, classes, more)


def _on_slide(points: Points, view: View) -> Points:
    return np.clip(points, 0.5, np.subtract(view.slide.size, 0.5))


def _grid(view: View, model: Predictor) -> Grid:
    return Grid(view, model.size_step_px, round(model.margin_um / view.mpp))
