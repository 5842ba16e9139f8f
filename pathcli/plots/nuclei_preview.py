"""One picture of a result: the analysed area, each class's density, and close-ups."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from pathcli.nuclei.outlines import LONGEST_UM
from pathcli.nuclei.table import Colour, Points
from pathcli.plots.figures import (
    OUTLINE_COLOUR,
    draw_scale_bar,
    figure_at,
    hatch_left_out,
    show_slide,
)
from pathcli.slides.view import Box, View

CLOSE_UPS = 4
CLOSE_UP_UM = 130


class Scene(NamedTuple):
    view: View
    thumbnail: NDArray[np.uint8]
    borders: list[Points]  # of the analysed area; like all that is drawn, in slide pixels
    left_out: Mapping[str, Any]  # shapely geometries, by reason
    area_mm2: float | None  # if the pixel size is known


def draw_preview(
    path: Path,
    scene: Scene,
    points: Mapping[str, Points],
    palette: Mapping[str, Colour],
    outline: Callable[[Points], Any] | None,
) -> None:
    """`points` are by class. `outline` gives the polygons of some of them."""
    view, total = scene.view, sum(map(len, points.values()))
    colours = {name: to_hex((r / 255, g / 255, b / 255)) for name, (r, g, b) in palette.items()}
    densities = {name: _density(own, view) for name, own in points.items()}
    boxes = _choose_close_ups(points, densities, view)

    with figure_at(path, (16, 12 if boxes else 8)) as figure:
        title, mpp = f"{view.slide.path.name}: {total:,} nuclei", view.pixel_size.mpp
        area = "" if scene.area_mm2 is None else f" in {scene.area_mm2:.3g} mm², {mpp:.3g} µm/px"
        figure.suptitle(title + area, fontsize=16)
        grid = figure.add_gridspec(3 if boxes else 2, 2)
        overview = figure.add_subfigure(grid[:2, 0]).subplots()
        _draw_overview(overview, scene, boxes)
        hatched = hatch_left_out(overview, scene.left_out)
        _draw_densities(figure.add_subfigure(grid[:2, 1]), densities, colours, scene)
        if boxes:
            panels = figure.add_subfigure(grid[2, :]).subplots(1, CLOSE_UPS)
            for axes in panels:
                axes.set_axis_off()
            for number, (axes, box) in enumerate(zip(panels, boxes, strict=False), start=1):
                corners = _draw_close_up(axes, number, box, view)
                _draw_nuclei(axes, corners, view, points, colours, outline)
        marks = [
            Line2D([], [], ls="", marker="o", ms=10, mfc=c, mec="black") for c in colours.values()
        ]
        labels = [
            f" {name}: {len(own):,} ({len(own) / max(total, 1):.0%})"
            for name, own in points.items()
        ]
        figure.legend(
            [*marks, Line2D([], [], color=OUTLINE_COLOUR), *hatched],
            [*labels, "analysed area", *(str(own.get_label()) for own in hatched)],
            loc="outside lower center",
            ncols=min(len(labels) + 1 + len(hatched), 5),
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
    size = np.array(view.size)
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


def _draw_borders(axes: Axes, scene: Scene) -> None:
    width, height = scene.view.slide.size
    axes.add_collection(LineCollection(scene.borders, colors=OUTLINE_COLOUR, linewidths=1))
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])


def _draw_overview(axes: Axes, scene: Scene, boxes: list[Box]) -> None:
    show_slide(axes, scene.view, scene.thumbnail, np.array([(0, 0), scene.view.slide.size]))
    _draw_borders(axes, scene)
    for number, box in enumerate(boxes, start=1):
        start, end = np.reshape(box, (2, 2)) * scene.view.scale
        axes.add_patch(Rectangle(start, *end - start, fill=False, color="black", lw=1.5))
        tab = {"facecolor": "black", "pad": 2, "lw": 0}
        axes.text(end[0], start[1], str(number), color="white", bbox=tab, va="bottom", clip_on=True)


def _draw_densities(
    panel: SubFigure,
    densities: Mapping[str, NDArray[np.float64]],
    colours: Mapping[str, str],
    scene: Scene,
) -> None:
    maps = [(name, density, colours[name]) for name, density in densities.items()]
    maps.append(("all nuclei", np.sum(list(densities.values()), axis=0), "#7a2a8c"))
    columns = int(np.ceil(np.sqrt(len(maps))))
    for index, (name, density, colour) in enumerate(maps, start=1):
        axes = panel.add_subplot(-(-len(maps) // columns), columns, index)
        shades = LinearSegmentedColormap.from_list(
            "", [(0, "white"), (0.6, colour), (1, "#202020")]
        )
        extent = (0, *scene.view.slide.size, 0)
        image = axes.imshow(density, shades, vmin=0, vmax=max(density.max(), 1000), extent=extent)
        _draw_borders(axes, scene)
        axes.set_title(name)
        if scene.area_mm2 is not None:
            panel.colorbar(image, label="per mm²", shrink=0.7)


def _draw_close_up(axes: Axes, number: int, box: Box, view: View) -> Points:
    """Gives its top left and bottom right corners."""
    sharp = view.at(view.mpp / 2)  # shows a 40x scan's own detail
    fine = Box(*(2 * edge for edge in box))
    corners = np.reshape(fine, (2, 2)) * sharp.scale
    left, top, right, bottom = corners.ravel()
    axes.imshow(sharp.read(fine), extent=(left, right, bottom, top))
    axes.set(xlim=(left, right), ylim=(bottom, top), title=f"{number}: x {left:.0f}, y {top:.0f}")
    draw_scale_bar(axes, view)
    return corners


def _draw_nuclei(
    axes: Axes,
    corners: Points,
    view: View,
    points: Mapping[str, Points],
    colours: Mapping[str, str],
    outline: Callable[[Points], Any] | None,
) -> None:
    reach = 2 * LONGEST_UM / view.pixel_size.mpp  # an outline depends on its neighbours
    near = [
        own[((own + reach >= corners[0]) & (own - reach < corners[1])).all(axis=1)]
        for own in points.values()
    ]
    places, shades = np.concatenate(near), np.repeat([*colours.values()], [*map(len, near)])
    if outline:
        rings = [*map(shapely.get_coordinates, outline(places))]
        axes.add_collection(LineCollection(rings, colors=shades.tolist()))
    else:
        axes.scatter(places[:, 0], places[:, 1], 20, shades, edgecolors="black", linewidths=0.5)
