"""Scoring a nucleus model, or a folder of predictions, on a set of labelled nuclei."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pathcli.datasets.examples import (
    Example,
    allowed_classes,
    class_names,
    has_outlines,
    read_for_image,
    rename_classes,
)
from pathcli.datasets.layouts import nuclei_files
from pathcli.datasets.source import Source
from pathcli.errors import InputError
from pathcli.evaluation import metrics
from pathcli.evaluation.evaluation import Evaluation
from pathcli.evaluation.scoring import PROTOCOLS, count, overlap
from pathcli.nuclei.table import OUTLINE
from pathcli.runtime.progress import Progress

if TYPE_CHECKING:
    from pathcli.inference.stage import Stage

MAX_PAPER_PAIRS = 10**8  # the paper protocol holds every pair of an image, and its cost is cubic


def score_nuclei(
    examples: list[Example],
    classes: list[str],
    found: list[pd.DataFrame],
    origin: Mapping[str, Any],
) -> Evaluation:
    pairs = list(zip(examples, found, strict=True))
    too_many = any(len(example.nuclei) * len(own) > MAX_PAPER_PAIRS for example, own in pairs)
    counts = {
        protocol: np.stack([count(example, own, classes, protocol) for example, own in pairs])
        for protocol in (["gated"] if too_many else PROTOCOLS)
    }
    pooled = {protocol: by_image.sum(axis=0) for protocol, by_image in counts.items()}
    scores: dict[str, Any] = {**origin, "paper": None}
    outlined: list[dict[str, Any]] = [{}] * len(examples)
    if any(OUTLINE in own for own in found) and all(map(has_outlines, examples)):
        overlaps = np.stack([overlap(*pair) for pair in pairs])
        outlined = [metrics.summarise_outlines(own) for own in overlaps]
        scores["outlines"] = metrics.summarise_outlines(overlaps.sum(axis=0))
        scores["outlines"]["ci95"] = metrics.outline_intervals(overlaps)

    rows = []
    for protocol, by_image in counts.items():
        scored = metrics.labelled_classes(pooled[protocol])
        scores[protocol] = metrics.summarise(pooled[protocol], classes, scored)
        scores[protocol]["ci95"] = metrics.intervals(by_image, classes, scored)
        rows += [
            {"image": example.image.name, "protocol": protocol}
            | metrics.summarise(own, classes, scored)
            | more
            for example, own, more in zip(examples, by_image, outlined, strict=True)
        ]

    def plot(path: Path) -> None:
        from pathcli.plots.scores import plot_confusion

        plot_confusion(pooled, classes, path)

    return Evaluation(scores, pd.json_normalize(rows, sep="_"), plot)


def score_model(
    examples: list[Example],
    rename: Mapping[str, str],
    stage: "Stage",
    threshold: float,
    outlines: bool,
    unchecked: bool,
    origin: Mapping[str, Any],
    progress: Progress,
) -> Evaluation:
    """Labels that the checks leave out count as missed. `analysed` has the scores without them."""
    from pathcli.evaluation.validation import predict  # predictions from files need no torch

    own = pd.DataFrame({"class": stage.detector.config.classes})
    classes = [name for name in rename_classes(own, rename)["class"].unique() if name] or [
        "nucleus"
    ]
    for example in examples:
        allowed_classes(example.nuclei, classes, example.labels)
    found, analysed, refused, left_out = [], [], dict[str, str](), 0
    progress("scoring", 0, len(examples))
    for example in examples:
        prediction = predict(example, stage, threshold, outlines, unchecked)
        found.append(rename_classes(prediction.nuclei, rename))
        analysed.append(replace(example, nuclei=example.nuclei[~prediction.left_out]))
        refused |= {example.image.name: prediction.refusal} if prediction.refusal else {}
        left_out += int(prediction.left_out.sum())
        progress("scoring", len(found), len(examples))
    evaluation = score_nuclei(examples, classes, found, origin)
    points = [own.drop(columns=OUTLINE, errors="ignore") for own in found]
    without = score_nuclei(analysed, classes, points, {}) if left_out else evaluation
    evaluation.scores["analysed"] = {protocol: without.scores[protocol] for protocol in PROTOCOLS}
    evaluation.scores["left_out"] = {"labels": left_out, "refused": refused}
    return evaluation


def read_predictions(
    examples: list[Example], folder: Path, source: Source
) -> tuple[list[str], list[pd.DataFrame]]:
    files = nuclei_files(folder, (example.image.stem for example in examples))
    found = [read_for_image(files[e.image.stem], e.size, e.pixel_size, source) for e in examples]
    truths = [example.nuclei for example in examples]
    labelled, called = (
        {name.casefold() for name in class_names(tables)} for tables in (truths, found)
    )
    if labelled - called and called - labelled:
        raise InputError(
            f"only the predictions have {', '.join(sorted(called - labelled))} and only the labels "
            f"have {', '.join(sorted(labelled - called))}; match them up with --rename OLD=NEW"
        )
    return class_names(truths + found) or ["nucleus"], found
