"""Morphology with square windows, many times faster than scipy's on a slide's overview."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
Values = TypeVar("Values", bound=NDArray[Any])


def dilated(values: Values, radius: int) -> Values:
    return _spread(np.maximum, values, radius)


def eroded(values: Values, radius: int) -> Values:
    """The picture's own edge erodes nothing."""
    return _spread(np.minimum, values, radius)


def opened(values: Values, radius: int) -> Values:
    return dilated(eroded(values, radius), radius)


def closed(values: Values, radius: int) -> Values:
    return eroded(dilated(values, radius), radius)


def bands_of(cells: Mask, margin: int) -> list[slice]:
    """The runs of rows that have any, so that empty glass costs nothing."""
    rows = ndimage.maximum_filter1d(cells.any(axis=1), 2 * margin + 1)
    return [band for (band,) in ndimage.find_objects(ndimage.label(rows)[0])]


def _spread(pick: np.ufunc, values: Any, radius: int) -> Any:
    for _ in "yx":
        out = values.copy(order="K")
        for step in range(1, radius + 1):
            pick(out[step:], values[:-step], out=out[step:])
            pick(out[:-step], values[step:], out=out[:-step])
        values = out.swapaxes(0, 1)
    return values
