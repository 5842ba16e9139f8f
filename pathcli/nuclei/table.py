"""The table of nuclei: `x, y, class, score`, then `p_CLASS` for each class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Colour = tuple[int, int, int]
Points = NDArray[np.float64]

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
        }
    )


def empty_table(classes: Sequence[str]) -> pd.DataFrame:
    return make_table(np.empty((0, 2)), np.empty(0), np.empty((0, len(classes))), classes)


def points_of(table: pd.DataFrame) -> Points:
    return table[["x", "y"]].to_numpy(float)
