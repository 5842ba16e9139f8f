"""One picture of a call: the region, the nuclei that were attended to, and their patches."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from pathcli.formats.annotations import Annotation
from pathcli.nuclei.patches import read_patches
from pathcli.nuclei.table import points_of
from pathcli.plots.figures import OUTLINE_COLOUR, figure_at, hatch_left_out, show_slide
from pathcli.slides.view import View

PATCH_GRID = (6, 4)
MOST_MARKS = 4000
HALO = [withStroke(linewidth=3, foreground="black")]


class Call(NamedTuple):
    report: dict[str, Any]
    thumbnail: NDArray[np.uint8]
    left_out: Mapping[str, Any]
    annotations: list[Annotation]
    nuclei: pd.DataFrame  # in µm, with the `attention` paid to each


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
    show_slide(axes, view, call.thumbnail, corners.reshape(2, 2))
    if hatched := hatch_left_out(axes, call.left_out):
        axes.legend(handles=hatched, loc="lower right")
    for annotation, own in zip(call.annotations, call.report.get("regions", ()), strict=False):
        for ring in shapely.get_rings(shapely.get_parts(annotation.shape)):
            axes.plot(*ring.xy, color=OUTLINE_COLOUR, lw=2)
        label = f" {annotation.name}: {own['label']}"
        x, y = annotation.shape.bounds[:2]
        axes.text(x, y, label, color="white", va="top", path_effects=HALO, clip_on=True, size=12)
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
