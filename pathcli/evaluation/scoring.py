"""Scoring one image's predictions against its labels."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from pathcli.datasets.examples import Example, allowed_classes, read_instances
from pathcli.evaluation import metrics
from pathcli.nuclei.matching import Pairs, match_gated, match_paper
from pathcli.nuclei.outlines import rasterise
from pathcli.nuclei.table import OUTLINE, Points, points_of

RADIUS_UM = 3.0
PROTOCOLS: dict[str, Callable[[Points, Points, float], Pairs]] = {
    "paper": match_paper,
    "gated": match_gated,
}


def pair(example: Example, found: pd.DataFrame, protocol: str) -> Pairs:
    truths, calls = (points_of(own) * example.pixel_size[:2] for own in (example.nuclei, found))
    return PROTOCOLS[protocol](truths, calls, RADIUS_UM)


def count(
    example: Example, found: pd.DataFrame, classes: Sequence[str], protocol: str
) -> metrics.Counts:
    truths, calls = (
        metrics.class_indices(allowed_classes(table, classes, example.labels))
        for table in (example.nuclei, found)
    )
    return metrics.confusion(truths, calls, pair(example, found, protocol), len(classes))


def overlap(example: Example, found: pd.DataFrame) -> metrics.Scores:
    drawn = rasterise(np.array(found.get(OUTLINE, []), object), example.size)
    return metrics.overlaps(read_instances(example), drawn, len(found))
