"""Scoring an i-ViT on labelled regions, beside the baseline."""

import tempfile
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.configs import IViTModelConfig
from pathcli.files import write_csv, write_json
from pathcli.model import RECIPE, IViTModel
from pathcli.pipelines.subtyping import INDETERMINATE
from pathcli.pipelines.windows import Evidence, decide
from pathcli.runtime import Progress
from pathcli.training.layouts import UNSPLIT, choose_split
from pathcli.training.plots import plot_calls
from pathcli.training.recipe import IViTRecipe, Source, make_recipe
from pathcli.training.regions import fitting
from pathcli.training.regions.fields import Field, load_fields
from pathcli.training.regions.layouts import find_regions, shared_patients
from pathcli.training.regions.scores import likeliest, score_calls


def evaluate_regions(
    source: Source,
    model: IViTModel,
    split: str | None,
    folds: int | None,
    out: Path | None,
    progress: Progress,
) -> tuple[dict[str, Any], pd.DataFrame]:
    notes: list[str] = []
    regions, classes = find_regions(source, notes), model.config.classes
    splits = list(dict.fromkeys(region.split for region in regions))
    if folds and split in (None, UNSPLIT):
        wanted = [name for name in splits if split or name != "test"] or splits
    else:
        wanted = [choose_split(split, splits, source.path)]
    fields = load_fields([r for r in regions if r.split in wanted], model, progress)

    if model.config.nucleus_grades and any(field.region.masks for field in fields):
        notes.append("these scores rest on the archive's own nuclei; `subtype` runs the grader")
    if folds:
        recipe = make_recipe(IViTRecipe, model.folder / RECIPE, {}, None)
        if recipe.init:
            notes.append(f"every fold has the patch CNN of {recipe.init}, whatever that has seen")
        evidence, baseline, configs = _by_folds(fields, model, recipe, folds, progress)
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
            training = load_fields([r for r in regions if r.split == "train"], model, progress)
            baseline = fitting.baseline_learner(classes)(training, fields, 0)

    table = pd.DataFrame(map(_row, fields, evidence, configs))
    called = table[table["call"] != INDETERMINATE]
    scores = {
        "data": source.path,
        "split": " and ".join(wanted),
        "images": len(fields),
        "folds": folds and min(folds, table["patient"].nunique()),
        "model": model.name,
        "model_sha256": model.sha256,
        **score_calls(fields, evidence, classes),
        "calls": {
            "right": int((called["call"] == called["label"]).sum()),
            "wrong": int((called["call"] != called["label"]).sum()),
            INDETERMINATE: len(table) - len(called),
        },
        "baseline": baseline and score_calls(fields, baseline, classes),
        "notes": notes,
    }
    if out:
        write_json(out / "scores.json", scores)
        write_csv(out / "per-image.csv", table)
        plot_calls(table, classes, out / "confusion.png")
    return scores, table


def _by_folds(
    fields: Sequence[Field], model: IViTModel, recipe: IViTRecipe, count: int, progress: Progress
) -> tuple[list[Evidence], list[Evidence], list[IViTModelConfig]]:
    """Trains the model's recipe afresh for each fold, and calibrates each on the other folds."""
    fitting.usable(fields, model.config.classes, 2)
    folds = fitting.patient_folds(fields, count, recipe.seed)
    with tempfile.TemporaryDirectory() as scratch:
        learner = fitting.ivit_learner(model, recipe, Path(scratch), progress)
        evidence = fitting.cross_validate(fields, folds, learner)
    baseline = fitting.cross_validate(fields, folds, fitting.baseline_learner(model.config.classes))
    configs = []
    for fold in range(folds.max() + 1):
        others = folds != fold
        scale = fitting.fit_logit_scale([*compress(fields, others)], [*compress(evidence, others)])
        configs.append(model.config.model_copy(update={"logit_scale": scale}))
    return evidence, baseline, [configs[fold] for fold in folds]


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
