"""Running a model on examples, and choosing its threshold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli.datasets.examples import Example, has_outlines
from pathcli.evaluation import metrics
from pathcli.evaluation.scoring import count, overlap
from pathcli.inference.predictor import Predictor
from pathcli.inference.stage import Stage
from pathcli.nuclei.table import points_of
from pathcli.slides.opening import open_slide
from pathcli.slides.view import View
from pathcli.survey.survey import Input, survey

THRESHOLDS = np.arange(20, 81, 2) / 100


class Prediction(NamedTuple):
    nuclei: pd.DataFrame
    left_out: NDArray[np.bool_]  # for each label
    refusal: str | None


def predict(
    example: Example, stage: Stage, threshold: float, outlines: bool = False, unchecked: bool = True
) -> Prediction:
    """As `detect` would. Training scores all that is labelled, so it is `unchecked`."""
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, stage.detector.config.mpp)
        surveyed = survey(Input(example.image, unchecked=unchecked), view, stage)
        tables = stage.run(surveyed.view, surveyed.area, threshold, outlines)
        left_out = surveyed.reasons(points_of(example.nuclei)) != ""
        refusal = None if unchecked else surveyed.refusal
        return Prediction(pd.concat(tables, ignore_index=True), left_out | bool(refusal), refusal)


def validate(
    model: Predictor, sets: Mapping[str, Sequence[Example]]
) -> tuple[float, dict[str, dict[str, Any]]]:
    """The threshold with the best mean gated F_d over the sets, and each set's scores at it."""
    classes = model.config.classes
    found = {
        name: [predict(example, Stage(model), THRESHOLDS[0]).nuclei for example in examples]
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
        if model.draws_outlines and all(map(has_outlines, sets[name])):
            # Drawn anew, since nuclei under the threshold would have cut their neighbours.
            drawn = (
                (own, predict(own, Stage(model), threshold, True).nuclei) for own in sets[name]
            )
            overlaps = np.stack([overlap(*pair) for pair in drawn])
            scores[name] |= metrics.summarise_outlines(overlaps.sum(axis=0))
    return threshold, scores
