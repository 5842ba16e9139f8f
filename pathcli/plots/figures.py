"""What every picture that pathcli draws has in common."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray

from pathcli.runtime.files import replacing
from pathcli.slides.view import Box, View

OUTLINE_COLOUR = "#00707a"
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
    draw_scale_bar(axes, view.pixel_size.x)


def draw_scale_bar(axes: Axes, um_per_unit: float) -> None:
    left, right = axes.get_xlim()
    lengths_um = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]
    length = max((um for um in lengths_um if um <= (right - left) * um_per_unit / 4), default=1)
    label = f"{length} µm" if length < 1000 else f"{length // 1000} mm"
    axes.add_artist(
        AnchoredSizeBar(axes.transData, length / um_per_unit, label, "lower left", pad=0.3, sep=3)
    )
