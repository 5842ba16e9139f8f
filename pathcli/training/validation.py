"""Running a model on examples, and choosing its threshold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pathcli.model import Model
from pathcli.pipelines.detection import Detection
from pathcli.runtime import no_progress
from pathcli.slides.slide import open_slide
from pathcli.slides.view import View
from pathcli.training import metrics
from pathcli.training.examples import Example
from pathcli.training.scoring import count

THRESHOLDS = np.arange(20, 81, 2) / 100


def predict(example: Example, model: Model, threshold: float) -> pd.DataFrame:
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, model.config.mpp)
        return pd.concat(Detection(view, model, threshold, no_progress), ignore_index=True)


def validate(
    model: Model, sets: Mapping[str, Sequence[Example]]
) -> tuple[float, dict[str, dict[str, Any]]]:
    """The threshold with the best mean gated F_d over the sets, and each set's scores at it."""
    classes = model.config.classes
    sweeps = {}
    for name, examples in sets.items():
        sweeps[name] = np.zeros((len(THRESHOLDS), len(classes) + 2, len(classes) + 2), np.int64)
        for example in examples:
            found = predict(example, model, THRESHOLDS[0])
            for counts, threshold in zip(sweeps[name], THRESHOLDS, strict=True):
                counts += count(example, found[found["score"] >= threshold], classes, "gated")
    best = np.nansum([metrics.f_d(sweep) for sweep in sweeps.values()], axis=0).argmax()
    return float(THRESHOLDS[best]), {
        name: metrics.summarise(sweep[best], classes, metrics.labelled_classes(sweep[best]))
        for name, sweep in sweeps.items()
    }
