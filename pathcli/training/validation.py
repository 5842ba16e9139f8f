"""Running a model on examples, and choosing its threshold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pathcli.journal import NO_JOURNAL
from pathcli.model import MicroNetModel, NucleusModel, Stage
from pathcli.pipelines.detection import run_stage
from pathcli.slides.opening import open_slide
from pathcli.slides.tissue import find_tissue
from pathcli.slides.view import View
from pathcli.training import metrics
from pathcli.training.examples import Example
from pathcli.training.scoring import count, overlap

THRESHOLDS = np.arange(20, 81, 2) / 100


def predict(example: Example, stage: Stage, threshold: float) -> pd.DataFrame:
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, stage.detector.config.mpp)
        tables = run_stage(view, find_tissue(view), stage, threshold, NO_JOURNAL)
        return pd.concat(tables, ignore_index=True)


def validate(
    model: NucleusModel, sets: Mapping[str, Sequence[Example]]
) -> tuple[float, dict[str, dict[str, Any]]]:
    """The threshold with the best mean gated F_d over the sets, and each set's scores at it."""
    classes = model.config.classes
    found = {
        name: [predict(example, Stage(model), THRESHOLDS[0]) for example in examples]
        for name, examples in sets.items()
    }

    def kept(name: str, threshold: float) -> Iterator[tuple[Example, pd.DataFrame]]:
        tables = (table[table["score"] >= threshold] for table in found[name])
        return zip(sets[name], tables, strict=True)

    sweeps = {
        name: np.stack(
            [sum(count(*pair, classes, "gated") for pair in kept(name, t)) for t in THRESHOLDS]
        )
        for name in sets
    }
    best = np.nansum([metrics.f_d(sweep) for sweep in sweeps.values()], axis=0).argmax()
    threshold, scores = float(THRESHOLDS[best]), {}
    for name, sweep in sweeps.items():
        scores[name] = metrics.summarise(
            sweep[best], classes, metrics.labelled_classes(sweep[best])
        )
        if isinstance(model, MicroNetModel):
            overlaps = np.stack([overlap(*pair) for pair in kept(name, threshold)])
            scores[name] |= metrics.summarise_outlines(overlaps.sum(axis=0))
    return threshold, scores
