"""A part of a slide: a shape, or the tissue within one."""

import math
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from pathcli.nuclei.table import Points
from pathcli.slides.view import View
from pathcli.survey.morphology import Mask
from pathcli.survey.tissue import Tissue

NUDGE_PX = (1e-4, 1.7e-4)  # a nucleus on the border of two annotations belongs to one


class Area:
    """Its shape is a shapely geometry, in slide pixels."""

    def __init__(self, shape: Any, view: View, tissue: Tissue | None = None) -> None:
        if shape.geom_type == "GeometryCollection":  # shapes that touch also meet in lines
            shape = shape.buffer(0)
        shapely.prepare(shape)
        self.shape, self._tissue = shape, tissue
        area_px2 = tissue.area_within(shape) if tissue else shape.area
        self.area_mm2: float = area_px2 * math.prod(view.pixel_size[:2]) / 1e6

    def contains(self, points: Points) -> Mask:
        inside = shapely.intersects_xy(self.shape, points + NUDGE_PX)
        return inside & self._tissue.contains(points) if self._tissue else inside

    def touches(self, corners: NDArray[np.float64]) -> bool:
        if self._tissue and not self._tissue.touches(corners):
            return False
        return bool(self.shape.intersects(shapely.box(*corners.ravel())))

    def borders(self) -> list[Points]:
        return self._tissue.borders() if self._tissue else rings_of(self.shape)


def rings_of(shape: Any) -> list[Points]:
    return [*map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(shape)))]


def shape_of(cells: Mask, scale: NDArray[np.float64]) -> Any:
    """The outline of some cells of an overview, which has `scale` slide pixels to a cell."""
    rows, edges = np.nonzero(np.diff(cells, axis=1, prepend=False, append=False))
    runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
    return shapely.transform(shapely.union_all(runs).simplify(0), lambda xy: xy * scale)
