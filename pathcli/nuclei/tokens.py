"""Which nuclei of a region become i-ViT's tokens, and what is known of each."""

from collections.abc import Mapping
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from scipy.spatial import KDTree

from pathcli.nuclei.table import TUMOUR, Points, points_of

Measurement = Literal["area", "major_axis", "minor_axis", "spacing_1", "spacing_3", "spacing_8"]
MEASUREMENTS: list[Measurement] = list(get_args(Measurement))
TUMOUR_BINS = (0.5, 0.75, 0.9)  # the probabilities from which the grade slot is 1, 2 and 3
FARTHEST_UM = 60.0  # a missing neighbour counts as this far away


class Selection(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    keep: Literal["tumour", "all"] | list[str] = "tumour"  # or the names of classes
    window_um: float = Field(default=160, ge=20, le=2000)
    top: int = Field(default=96, ge=1, le=4096)  # the paper's N, for each window
    measurements: list[Measurement] = MEASUREMENTS


def choose_nuclei(
    nuclei: pd.DataFrame,
    um_per_px: tuple[float, float],
    grades: Mapping[str, int],
    selection: Selection,
) -> pd.DataFrame:
    """The kept nuclei, by grade and then size, with logarithms of their measurements.

    `x` and `y` are in µm. Without `grades`, the binned tumour probability stands in for them.
    """
    if grades:
        grade = np.array([grades.get(name, 0) for name in nuclei["class"]], int)
    else:
        grade = np.digitize(nuclei.get(TUMOUR, np.zeros(len(nuclei))), TUMOUR_BINS)
    table = pd.DataFrame(points_of(nuclei) * um_per_px, nuclei.index, ["x", "y"]).assign(
        grade=grade,
        area=np.log(nuclei["area_um2"]) / 2,  # of a length, as the others are
        major_axis=np.log(nuclei["major_axis_um"]),
        minor_axis=np.log(nuclei["minor_axis_um"]),
    )
    if selection.keep != "all":
        table = table[
            grade > 0 if selection.keep == "tumour" else nuclei["class"].isin(selection.keep)
        ]
    points = points_of(table)
    spacings = np.log(KDTree(points).query(points, [2, 4, 9])[0].clip(1, FARTHEST_UM))
    table = table.assign(**dict(zip(MEASUREMENTS[3:], spacings.T, strict=True)))
    return table.sort_values(["grade", "area"], ascending=False, kind="stable")


def resized(chosen: pd.DataFrame, factor: float) -> pd.DataFrame:
    """The same nuclei, had each pixel been `factor` times as long."""
    lengths = {name: chosen[name] + np.log(factor) for name in MEASUREMENTS}
    return chosen.assign(x=chosen["x"] * factor, y=chosen["y"] * factor, **lengths)


def in_windows(points: Points, window_um: float) -> list[NDArray[np.intp]]:
    """Cuts the points' extent into equal windows of at most that side; gives each one's rows."""
    start, extent = points.min(axis=0), np.ptp(points, axis=0) + 1e-6
    counts = np.ceil(extent / window_um - 1e-6).clip(1)
    column, row = ((points - start) / extent * counts).astype(int).T
    return list(pd.Series(row).groupby([row, column]).indices.values())
