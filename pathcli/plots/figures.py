"""What every picture that pathcli draws has in common."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as Outline
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray
from shapely.geometry.polygon import orient

from pathcli.runtime.files import replacing
from pathcli.slides.view import Box, View

OUTLINE_COLOUR = "#00707a"
LEFT_OUT_COLOURS = {"blur": "#ff8c00", "ink": "#e6d200", "ignored": "#505050"}
OVERVIEW_PX = 1100


@contextmanager
def figure_at(path: Path, inches: tuple[float, float]) -> Iterator[Figure]:
    """A figure that is saved when the block ends. Names such as `$x$` are drawn as typed."""
    with (
        matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(inches, dpi=120, layout="constrained")
        yield figure
        with replacing(path) as temporary:
            figure.savefig(temporary, format="png")


def show_slide(
    axes: Axes, view: View, thumbnail: NDArray[np.uint8], corners: NDArray[np.float64]
) -> None:
    """The part between two corners, in slide pixels: from the thumbnail, if that is fine enough."""
    mpp = max(view.mpp, (np.ptp(corners, axis=0) * view.pixel_size[:2]).max() / OVERVIEW_PX)
    if (coarse := view.at(mpp)).width > thumbnail.shape[1]:
        cells = (corners / coarse.scale + [[0], [1]]).astype(int).clip(0, coarse.size)
        pixels, (start, end) = coarse.read_large(Box(*cells.ravel().tolist())), cells * coarse.scale
    else:
        pixels, start, end = thumbnail, (0, 0), view.slide.size
    axes.imshow(pixels, extent=(start[0], end[0], end[1], start[1]))
    axes.set(xlim=corners[:, 0], ylim=corners[::-1, 1], xticks=[], yticks=[])
    draw_scale_bar(axes, view)


def hatch_left_out(axes: Axes, shapes: Mapping[str, Any]) -> list[PathPatch]:
    """From shapely geometries, by reason. Gives what it drew, for a legend."""
    drawn = []
    for reason, shape in shapes.items():
        # Holes must run against their outer rings, or they would be filled.
        parts = (orient(part) for part in shapely.get_parts(shape) if part.area)
        rings = [Outline(ring.coords) for part in parts for ring in shapely.get_rings(part)]
        if rings:
            style = {"fill": False, "hatch": "///", "color": LEFT_OUT_COLOURS[reason]}
            patch = PathPatch(Outline.make_compound_path(*rings), label=f"left out: {reason}")
            patch.set(**style)
            drawn.append(patch)
            axes.add_patch(patch)
    return drawn


def draw_scale_bar(axes: Axes, view: View) -> None:
    if not view.pixel_size.is_known:
        return
    um_per_unit = view.pixel_size.x
    left, right = axes.get_xlim()
    lengths_um = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]
    length = max((um for um in lengths_um if um <= (right - left) * um_per_unit / 4), default=1)
    label = f"{length} µm" if length < 1000 else f"{length // 1000} mm"
    axes.add_artist(
        AnchoredSizeBar(axes.transData, length / um_per_unit, label, "lower left", pad=0.3, sep=3)
    )
