"""Scoring an i-ViT on labelled regions, beside the baseline."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli.datasets.layouts import UNSPLIT, choose_split
from pathcli.datasets.regions import find_regions, shared_patients
from pathcli.datasets.source import Source
from pathcli.evaluation.calls import likeliest, score_calls
from pathcli.evaluation.evaluation import Evaluation
from pathcli.evaluation.fields import Field, load_fields
from pathcli.evaluation.folds import baseline_learner, cross_validate, fit_logit_scale
from pathcli.inference.ivit import INDETERMINATE, IViTModel, IViTModelConfig
from pathcli.inference.windows import Evidence, decide
from pathcli.runtime.progress import Progress

Retrain = Callable[[IViTModel, list[Field], list[str]], tuple[NDArray[np.intp], list[Evidence]]]
"""Gives each field's fold and its held-out evidence, and may add to the notes."""


def evaluate_regions(
    source: Source,
    model: IViTModel,
    split: str | None,
    retrain: Retrain | None,
    unchecked: bool,
    progress: Progress,
) -> Evaluation:
    notes: list[str] = []
    regions, classes = find_regions(source, notes), model.config.classes
    splits = list(dict.fromkeys(region.split for region in regions))
    if retrain and split in (None, UNSPLIT):
        wanted = [name for name in splits if split or name != "test"] or splits
    else:
        wanted = [choose_split(split, splits, source.path)]
    fields = load_fields([r for r in regions if r.split in wanted], model, unchecked, progress)

    if refused := [field for field in fields if field.refusal]:
        notes.append(
            f"{len(refused)} images are refused and count as wrong, such as "
            f"{refused[0].region.image}: {refused[0].refusal}"
        )
    if model.config.nucleus_grades and any(field.region.masks for field in fields):
        notes.append("these scores rest on the archive's own nuclei; `subtype` runs the grader")
    if retrain:
        folds, evidence = retrain(model, fields, notes)
        baseline: list[Evidence] | None = cross_validate(fields, folds, baseline_learner(classes))
        configs = _calibrated(model.config, fields, evidence, folds)
    else:
        notes += shared_patients([r for r in regions if r.split in ("train", *wanted)])
        if seen := len({f.digest for f in fields} & set(model.config.training_images)):
            notes.append(
                f"the model was trained on {seen} of these {len(fields)} images, so these scores "
                "say nothing of new ones; use --folds"
            )
        evidence, configs, baseline = [], [model.config] * len(fields), None
        for field in fields:
            evidence.append(field.evidence(model))
            progress("scoring", len(evidence), len(fields))
        if "train" in splits and wanted != ["train"]:
            training = load_fields(
                [r for r in regions if r.split == "train"], model, unchecked, progress
            )
            baseline = baseline_learner(classes)(training, fields, 0)

    table = pd.DataFrame(map(_row, fields, evidence, configs))
    called = table[table["call"] != INDETERMINATE]
    scores = {
        "data": source.path,
        "split": " and ".join(wanted),
        "images": len(fields),
        "folds": len(set(folds)) if retrain else None,
        **model.provenance(),
        **score_calls(fields, evidence, classes),
        "calls": {
            "right": int((called["call"] == called["label"]).sum()),
            "wrong": int((called["call"] != called["label"]).sum()),
            INDETERMINATE: len(table) - len(called),
        },
        "baseline": baseline and score_calls(fields, baseline, classes),
        "notes": notes,
    }

    def plot(path: Path) -> None:
        from pathcli.plots.scores import plot_calls

        plot_calls(table, classes, path)

    return Evaluation(scores, table, plot)


def _calibrated(
    config: IViTModelConfig,
    fields: Sequence[Field],
    evidence: Sequence[Evidence],
    folds: NDArray[np.intp],
) -> list[IViTModelConfig]:
    """For each field, the model as calibrated on the other folds."""
    others = (folds != fold for fold in range(folds.max() + 1))
    scales = [fit_logit_scale([*compress(fields, x)], [*compress(evidence, x)]) for x in others]
    return [config.model_copy(update={"logit_scale": scales[fold]}) for fold in folds]


def _row(field: Field, evidence: Evidence, config: IViTModelConfig) -> dict[str, Any]:
    chances, reason = decide(config, evidence)
    best = [*config.classes, ""][likeliest([evidence])[0]]
    return {
        "image": str(field.region.image),
        "patient": field.region.patient,
        "label": config.classes[field.label],
        "likeliest": best,
        "call": INDETERMINATE if reason else best,
        "nuclei": evidence.kept,
        **{f"p_{name}": round(p, 4) for name, p in zip(config.classes, chances, strict=True)},
    }
