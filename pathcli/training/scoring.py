"""Scoring one image's predictions against its labels."""

from collections.abc import Callable, Sequence

import pandas as pd

from pathcli.nuclei.matching import Pairs, match_gated, match_paper
from pathcli.nuclei.table import Points, points_of
from pathcli.training import metrics
from pathcli.training.examples import Example, allowed_classes

RADIUS_UM = 3.0
PROTOCOLS: dict[str, Callable[[Points, Points, float], Pairs]] = {
    "paper": match_paper,
    "gated": match_gated,
}


def count(
    example: Example, found: pd.DataFrame, classes: Sequence[str], protocol: str
) -> metrics.Counts:
    truths, calls = (
        metrics.class_indices(allowed_classes(table, classes, example.labels))
        for table in (example.nuclei, found)
    )
    to_um = (example.pixel_size.x, example.pixel_size.y)
    pairs = PROTOCOLS[protocol](
        points_of(example.nuclei) * to_um, points_of(found) * to_um, RADIUS_UM
    )
    return metrics.confusion(truths, calls, pairs, len(classes))
