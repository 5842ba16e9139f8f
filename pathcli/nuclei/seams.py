"""Keeping each nucleus once where tiles meet.

Two tiles place the same nucleus a little differently, so a sharp border would now and then give it
to both or to neither. A tile therefore keeps what lies slightly beyond its core too, less what an
earlier tile has already reported.
"""

import numpy as np
from numpy.typing import NDArray

from pathcli.nuclei.matching import match_gated
from pathcli.nuclei.table import Points


class Seams:
    """Takes tiles row by row, and remembers only the nuclei along the last row's borders."""

    def __init__(self, radius: float) -> None:
        self._radius = radius
        self._reported = np.empty((0, 2))

    def claim(self, points: Points, core: tuple[int, int, int, int]) -> NDArray[np.bool_]:
        """Which of a tile's points to report."""
        start, end = np.reshape(core, (2, 2))

        def depth(of: Points) -> NDArray[np.float64]:  # inside the core; negative outside it
            return np.minimum(of - start, end - of).min(axis=1)

        radius = self._radius
        self._reported = self._reported[self._reported[:, 1] >= start[1] - 3 * radius]
        # Points too far out to keep still take part, or a neighbour would be taken for their twin.
        on_seam = np.flatnonzero(np.abs(depth(points)) < 3 * radius)
        earlier = self._reported[depth(self._reported) > -3 * radius]
        keep = depth(points) > -radius / 2
        keep[on_seam[match_gated(points[on_seam], earlier, radius)[:, 0]]] = False
        self._reported = np.concatenate([self._reported, points[on_seam[keep[on_seam]]]])
        return keep
