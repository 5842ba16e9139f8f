"""What every picture that pathcli draws has in common."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from pathcli.files import replacing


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


def draw_scale_bar(axes: Axes, um_per_unit: float) -> None:
    left, right = axes.get_xlim()
    lengths_um = [digit * 10**power for power in range(5) for digit in (1, 2, 5)]
    length = max((um for um in lengths_um if um <= (right - left) * um_per_unit / 4), default=1)
    label = f"{length} µm" if length < 1000 else f"{length // 1000} mm"
    axes.add_artist(
        AnchoredSizeBar(axes.transData, length / um_per_unit, label, "lower left", pad=0.3, sep=3)
    )
