"""The table of nuclei: `x, y, class, score`, then `p_CLASS` for each class, and more."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Colour = tuple[int, int, int]
Points = NDArray[np.float64]

TUMOUR = "tumour_probability"
EXCLUDED = "excluded"  # why a given nucleus is not counted; blank if it is
OUTLINE = "outline"  # a shapely polygon
STAIN_COLUMNS = ["haematoxylin_od", "eosin_od"]
SIZE_COLUMNS = ["area_um2", "perimeter_um", "major_axis_um", "minor_axis_um"]
OUTLINE_COLUMNS = [*SIZE_COLUMNS, *STAIN_COLUMNS, OUTLINE]

# Chosen to stand out on pink and purple, and to differ for colour-blind readers.
COLOURS: list[Colour] = [
    (255, 200, 0),
    (0, 170, 90),
    (0, 160, 255),
    (230, 60, 0),
    (0, 235, 235),
    (30, 30, 30),
    (170, 255, 60),
    (140, 90, 20),
]


def make_table(
    points: Points,
    scores: NDArray[np.floating],
    probabilities: NDArray[np.floating],
    classes: Sequence[str],
    more: Mapping[str, NDArray[np.generic]] | None = None,
) -> pd.DataFrame:
    """Rounded here, once, so that every file format holds the same numbers."""
    rounded = probabilities.astype(float).round(4)
    return pd.DataFrame(
        {
            "x": points[:, 0].round(2),
            "y": points[:, 1].round(2),
            "class": pd.Categorical.from_codes(probabilities.argmax(axis=1), classes),
            "score": scores.astype(float).round(4),
            **{f"p_{name}": rounded[:, index] for index, name in enumerate(classes)},
            **(more or {}),
        }
    )


def points_of(table: pd.DataFrame) -> Points:
    return table[["x", "y"]].to_numpy(float)
