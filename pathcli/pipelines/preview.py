"""One picture of a result: the analysed area, each class's density, and close-ups."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from pathcli.figures import draw_scale_bar, figure_at
from pathcli.journal import NO_JOURNAL
from pathcli.nuclei.outlines import LONGEST_UM
from pathcli.nuclei.table import OUTLINE, Points, points_of
from pathcli.pipelines.detection import Run
from pathcli.pipelines.inference import examine_nuclei
from pathcli.pipelines.roi import Drawn, Scope
from pathcli.slides.tissue import MASK_MPP
from pathcli.slides.view import Box, View

OVERVIEW_PX = 1000
CLOSE_UPS = 4
CLOSE_UP_UM = 130
OUTLINE_COLOUR = "#00707a"


def draw_preview(path: Path, run: Run, nuclei: pd.DataFrame) -> None:
    view, scope, palette = run.view, run.scope, run.model.palette
    colours = {name: to_hex((r / 255, g / 255, b / 255)) for name, (r, g, b) in palette.items()}
    points = {name: points_of(nuclei[nuclei["class"] == name]) for name in palette}
    densities = {name: _density(own, view) for name, own in points.items()}
    boxes = _choose_close_ups(points, densities, view)

    with figure_at(path, (16, 12 if boxes else 8)) as figure:
        figure.suptitle(
            f"{view.slide.path.name}: {len(nuclei):,} nuclei in "
            f"{scope.area.area_mm2:.3g} mm², {view.pixel_size.mpp:.3g} µm/px",
            fontsize=16,
        )
        grid = figure.add_gridspec(3 if boxes else 2, 2)
        _draw_overview(figure.add_subfigure(grid[:2, 0]).subplots(), view, scope, boxes)
        _draw_densities(figure.add_subfigure(grid[:2, 1]), densities, colours, view, scope)
        if boxes:
            panels = figure.add_subfigure(grid[2, :]).subplots(1, CLOSE_UPS)
            for axes in panels:
                axes.set_axis_off()
            for number, (axes, box) in enumerate(zip(panels, boxes, strict=False), start=1):
                _draw_close_up(axes, number, box, view, {} if run.outliner else points, colours)
                _draw_outlines(axes, box, run, nuclei, colours)
        marks = [
            Line2D([], [], ls="", marker="o", ms=10, mfc=c, mec="black") for c in colours.values()
        ]
        labels = [
            f" {name}: {len(own):,} ({len(own) / max(len(nuclei), 1):.0%})"
            for name, own in points.items()
        ]
        figure.legend(
            [*marks, Line2D([], [], color=OUTLINE_COLOUR)],
            [*labels, "analysed area"],
            loc="outside lower center",
            ncols=min(len(labels) + 1, 5),
            fontsize=13,
            frameon=False,
            title="For research use only",
        )


def _density(points: Points, view: View) -> NDArray[np.float64]:
    """Nuclei per mm², smoothed over at least 25 µm."""
    size_um = np.multiply((view.height, view.width), view.mpp)
    bins = np.ceil(size_um / max(15, size_um.max() / 250)).astype(int)
    limits = [(0, side) for side in view.slide.size[::-1]]
    counts = np.histogram2d(points[:, 1], points[:, 0], bins, limits)[0]
    return gaussian_filter(counts, 1.7) / (size_um / bins).prod() * 1e6


def _choose_close_ups(
    points: Mapping[str, Points], densities: Mapping[str, NDArray[np.float64]], view: View
) -> list[Box]:
    """Where each of the commonest classes is densest, then where density is typical."""
    size = np.array([view.width, view.height])
    side = np.minimum(round(CLOSE_UP_UM / view.mpp), size)
    commonest = sorted(points, key=lambda name: -len(points[name]))[: CLOSE_UPS - 1]
    wanted = [(points[name], densities[name], 1.0) for name in commonest]
    wanted.append(
        (np.concatenate(list(points.values())), np.sum(list(densities.values()), axis=0), 0.5)
    )

    boxes: list[Box] = []
    for own, density, quantile in wanted:
        centres = own / view.scale
        corners = (centres - side / 2).clip(0, size - side).astype(int)
        for box in boxes:
            apart = (np.abs(corners - box[:2]) > 0.7 * side).any(axis=1)
            centres, corners = centres[apart], corners[apart]
        if len(centres):
            rows, columns = (centres[:, ::-1] / size[::-1] * density.shape).astype(int).T
            corner = corners[density[rows, columns].argsort()[int(quantile * (len(centres) - 1))]]
            boxes.append(Box(*corner.tolist(), *(corner + side).tolist()))
    return boxes


def _show(axes: Axes, view: View, scope: Scope) -> None:
    """Frames the slide, in view pixels, and outlines the analysed area."""
    if isinstance(scope.area, Drawn):
        shapes = [annotation.shape for annotation in scope.annotations]
        rings = shapely.get_rings(shapely.get_parts([scope.area.shape, *shapes]))
        lines = [shapely.get_coordinates(ring) / view.scale for ring in rings]
        axes.add_collection(LineCollection(lines, colors=OUTLINE_COLOUR, linewidths=1.2))
    elif scope.area.mask.any():
        # Coarser on a large slide, where a contour of every cell would take longer than the rest.
        mask, step = scope.area.mask, 1 + max(scope.area.mask.shape) // OVERVIEW_PX
        padded = np.pad(np.asarray(Image.fromarray(mask).convert("L").reduce(step)) > 0, 1)
        x, y = (
            (np.arange(cells) - 0.5) * side / (cells - 2)
            for cells, side in zip(padded.shape[::-1], (view.width, view.height), strict=True)
        )
        axes.contour(x, y, padded, [0.5], colors=OUTLINE_COLOUR, linewidths=0.8)
    axes.set(xlim=(0, view.width), ylim=(view.height, 0), xticks=[], yticks=[])


def _draw_overview(axes: Axes, view: View, scope: Scope, boxes: list[Box]) -> None:
    mpp = view.mpp * max(1, view.width / OVERVIEW_PX, view.height / OVERVIEW_PX)
    pixels = view.at(mpp).whole() if mpp < MASK_MPP else scope.tissue.thumbnail
    axes.imshow(pixels, extent=(0, view.width, view.height, 0))
    _show(axes, view, scope)
    for number, box in enumerate(boxes, start=1):
        axes.add_patch(Rectangle(box[:2], *box.size, fill=False, color="black", lw=1.5))
        label = {"facecolor": "black", "pad": 2, "lw": 0}
        axes.text(
            box.right, box.top, str(number), color="white", bbox=label, va="bottom", clip_on=True
        )
    draw_scale_bar(axes, view.mpp)


def _draw_densities(
    panel: SubFigure,
    densities: Mapping[str, NDArray[np.float64]],
    colours: Mapping[str, str],
    view: View,
    scope: Scope,
) -> None:
    maps = [(name, density, colours[name]) for name, density in densities.items()]
    maps.append(("all nuclei", np.sum(list(densities.values()), axis=0), "#7a2a8c"))
    columns = int(np.ceil(np.sqrt(len(maps))))
    for index, (name, density, colour) in enumerate(maps, start=1):
        axes = panel.add_subplot(-(-len(maps) // columns), columns, index)
        shades = LinearSegmentedColormap.from_list(
            "", [(0, "white"), (0.6, colour), (1, "#202020")]
        )
        extent = (0, view.width, view.height, 0)
        image = axes.imshow(density, shades, vmin=0, vmax=max(density.max(), 1000), extent=extent)
        _show(axes, view, scope)
        axes.set_title(name)
        panel.colorbar(image, label="per mm²", shrink=0.7)


def _draw_close_up(
    axes: Axes,
    number: int,
    box: Box,
    view: View,
    points: Mapping[str, Points],
    colours: Mapping[str, str],
) -> None:
    sharp = view.at(view.mpp / 2)  # shows a 40x scan's own detail
    fine = Box(*(2 * edge for edge in box))
    left, top, right, bottom = (np.reshape(fine, (2, 2)) * sharp.scale / view.scale).ravel()
    axes.imshow(sharp.read(fine), extent=(left, right, bottom, top))
    for name, own in points.items():
        placed = own / view.scale
        placed = placed[((placed >= box[:2]) & (placed < box[2:])).all(axis=1)]
        axes.scatter(
            placed[:, 0], placed[:, 1], 20, colours[name], edgecolors="black", linewidths=0.5
        )
    x, y = np.multiply(box[:2], view.scale)
    axes.set(
        xlim=(box.left, box.right),
        ylim=(box.bottom, box.top),
        title=f"{number}: x {x:.0f}, y {y:.0f}",
    )
    draw_scale_bar(axes, view.mpp)


def _draw_outlines(
    axes: Axes, box: Box, run: Run, nuclei: pd.DataFrame, colours: Mapping[str, str]
) -> None:
    """Traced again, since a whole slide's outlines are too many to keep for four close-ups."""
    if run.outliner is None:
        return
    view, reach = run.view, 2 * LONGEST_UM / run.view.mpp
    placed = points_of(nuclei) / view.scale
    near = nuclei[((placed + reach >= box[:2]) & (placed - reach < box[2:])).all(axis=1)]
    traced = pd.concat(examine_nuclei(view, points_of(near), run.outliner, NO_JOURNAL, ""))
    rings = [shapely.get_coordinates(s) / view.scale for s in traced[OUTLINE].sort_index()]
    axes.add_collection(LineCollection(rings, colors=[colours[c] for c in near["class"]]))
