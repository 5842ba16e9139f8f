"""One picture of a call: the region, the nuclei that were attended to, and their patches."""

import textwrap
from pathlib import Path

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patheffects import withStroke

from pathcli.figures import draw_scale_bar, figure_at
from pathcli.nuclei.table import points_of
from pathcli.pipelines.preview import OUTLINE_COLOUR
from pathcli.pipelines.subtyping import Call
from pathcli.pipelines.windows import read_patches
from pathcli.slides.tissue import MASK_MPP
from pathcli.slides.view import Box, View

OVERVIEW_PX = 1200
PATCH_GRID = (6, 4)
MOST_MARKS = 4000
HALO = [withStroke(linewidth=3, foreground="black")]


def draw_call(path: Path, view: View, call: Call) -> None:
    report = call.report
    chances = ", ".join(f"{name} {p:.0%}" for name, p in report["probabilities"].items())
    title = f"{view.slide.path.name}: {report['label']} ({report['reason'] or chances})"
    with figure_at(path, (16, 10)) as figure:
        figure.suptitle(textwrap.fill(title, 130), fontsize=16)
        footer = f"{report['model']}: {report['note']}. For research use only."
        figure.supxlabel(textwrap.fill(footer, 170), fontsize=12)
        grid = figure.add_gridspec(1, 2, width_ratios=(10, 6))
        left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        axes = left.subplots()
        _draw_region(axes, view, call)
        _draw_attention(left, axes, view, call)
        _draw_patches(right, axes, view, call)


def _draw_region(axes: Axes, view: View, call: Call) -> None:
    """In slide pixels."""
    corners = shapely.total_bounds([annotation.shape for annotation in call.annotations])
    corners = corners.reshape(2, 2)
    mpp = max(view.mpp, (np.ptp(corners, axis=0) * view.pixel_size[:2]).max() / OVERVIEW_PX)
    if mpp < MASK_MPP:
        coarse = view.at(mpp)
        box = Box(*(corners / coarse.scale + [[0], [1]]).astype(int).ravel().tolist())
        pixels, (start, end) = coarse.read_large(box), np.reshape(box, (2, 2)) * coarse.scale
    else:
        pixels, start, end = call.tissue.thumbnail, (0, 0), view.slide.size
    axes.imshow(pixels, extent=(start[0], end[0], end[1], start[1]))
    for annotation, own in zip(call.annotations, call.report.get("regions", ()), strict=False):
        for ring in shapely.get_rings(shapely.get_parts(annotation.shape)):
            axes.plot(*ring.xy, color=OUTLINE_COLOUR, lw=2)
        label = f" {annotation.name}: {own['label']}"
        x, y = annotation.shape.bounds[:2]
        axes.text(x, y, label, color="white", va="top", path_effects=HALO, clip_on=True, size=12)
    axes.set(xlim=corners[:, 0], ylim=corners[::-1, 1], xticks=[], yticks=[])
    draw_scale_bar(axes, view.pixel_size.x)
    axes.set_title(f"{call.report['nuclei']:,} of {call.report['nuclei_found']:,} nuclei kept")


def _draw_attention(panel: SubFigure, axes: Axes, view: View, call: Call) -> None:
    seen = call.nuclei[call.nuclei["attention"] > 0]
    if len(seen):
        shown = seen.nlargest(MOST_MARKS, "attention")[::-1]
        relative = shown["attention"] / seen["attention"].mean()
        x, y = (points_of(shown) / view.pixel_size[:2]).T
        area = np.clip(20_000 / len(shown), 6, 30) * relative.clip(upper=4)
        marks = axes.scatter(x, y, area, relative, cmap="summer", edgecolors="black", lw=0.3)
        panel.colorbar(marks, label="attention, relative to the mean", shrink=0.5)


def _draw_patches(panel: SubFigure, region: Axes, view: View, call: Call) -> None:
    top = call.nuclei.nlargest(np.prod(PATCH_GRID), "attention")
    panel.suptitle("The nuclei most attended to" if len(top) else "No nuclei to show")
    for index, axes in enumerate(panel.subplots(*PATCH_GRID, squeeze=False).flat):
        axes.set_axis_off()
        if index < len(top):
            nucleus, number = top.iloc[[index]], str(index + 1)
            axes.imshow(read_patches(view, nucleus)[0])
            axes.text(1, 2, number, color="white", va="top", path_effects=HALO)
            place = points_of(nucleus)[0] / view.pixel_size[:2]
            region.annotate(
                number, place, (4, 4), textcoords="offset points", color="white", path_effects=HALO
            )
