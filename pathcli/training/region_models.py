"""Training i-ViT, from labelled regions to a model folder."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from pathcli.datasets.crops import Crops
from pathcli.datasets.examples import class_names, distinct, load_training_split
from pathcli.datasets.regions import Region, find_regions, shared_patients
from pathcli.errors import InputError, UsageError
from pathcli.evaluation.calls import score_calls
from pathcli.evaluation.fields import Field, load_fields
from pathcli.evaluation.folds import cross_validate, fit_logit_scale, patient_folds, usable
from pathcli.inference.ivit import IViTModel, IViTModelConfig
from pathcli.inference.loading import load_stage
from pathcli.nets.ivit import IViTConfig
from pathcli.runtime.progress import Progress
from pathcli.survey.normalisation import normalise
from pathcli.survey.survey import refuse
from pathcli.training.card import region_card
from pathcli.training.folds import ivit_learner, new_trainer
from pathcli.training.loop import Row, Trainer
from pathcli.training.model_folder import (
    CHECKPOINT,
    choose_colours,
    finish,
    load_parent,
    write_history,
)
from pathcli.training.recipe import IViTRecipe, Pretraining
from pathcli.training.tasks.ivit import PatchTask

SHARED_WITH_CONFIG = {
    "mpp",
    "threshold",
    "selection",
    "min_nuclei",
    "min_share",
    "min_grade",
    "assumes",
}


def train_ivit(
    recipe: IViTRecipe,
    folder: Path,
    device: torch.device,
    progress: Progress,
    on_note: Callable[[str], object],
) -> dict[str, Any]:
    notes: list[str] = []
    regions = [region for source in recipe.data for region in find_regions(source, notes)]
    notes += shared_patients(regions)
    regions = [region for region in regions if region.split != "test"]
    start = _starting_model(recipe, regions, device)
    classes = start.config.classes
    recipe = recipe.model_copy(update={"classes": classes})
    if any(region.masks for region in regions) and not start.config.nucleus_grades:
        notes.append("the archive's graded nuclei were not used; they need --nuclei-model GRADER")

    for note in notes:
        on_note(note)

    fields = load_fields(regions, start, recipe.unchecked, progress)
    for field in fields:
        refuse(field.region.image, field.refusal)
    validation = [field for field in fields if field.region.split == "val"]
    training = [field for field in fields if field.region.split != "val"]
    learnt = usable(training, classes, 1 if validation else 2)
    if len(learnt) < len(training):
        notes.append(f"{len(training) - len(learnt)} regions have no nuclei to learn from")
        on_note(notes[-1])
    if recipe.pretraining and not recipe.init:
        _pretrain(start, recipe, recipe.pretraining, folder, progress)

    trainer = new_trainer(start, recipe, learnt, folder / CHECKPOINT)
    model = replace(start, net=trainer.average)

    def validation_row() -> Row:
        if not validation:
            return {}
        scores = score_calls(validation, [field.evidence(model) for field in validation], classes)
        return {"validation": {"val": scores["by_region"]}}

    trainer.run(
        progress, "training", validation_row, lambda: write_history(folder, trainer.history)
    )
    if held_out := validation:
        name, evidence = "val", [field.evidence(model) for field in validation]
    else:
        held_out, folds = training, patient_folds(training, recipe.folds, recipe.seed)
        learner = ivit_learner(start, recipe, folder, progress)
        name, evidence = (
            f"{folds.max() + 1} folds",
            cross_validate(training, folds, learner),
        )
    scores = {
        f"{name}, {level.replace('_', ' ')}": own
        for level, own in score_calls(held_out, evidence, classes).items()
    }
    settled = {
        "logit_scale": fit_logit_scale(held_out, evidence),
        "trained_on": recipe.trained_on or _describe(learnt),
        "training_images": sorted(field.digest for field in learnt),
    }
    config = start.config.model_copy(update=settled)
    card = region_card(config, recipe.steps, scores, notes)
    result = finish(folder, replace(model, config=config), recipe, card, trainer.history, scores)
    return result | {"notes": notes}


def _starting_model(recipe: IViTRecipe, regions: list[Region], device: torch.device) -> IViTModel:
    classes = recipe.classes or distinct(region.label for region in regions)
    if len(classes) < 2:
        raise InputError("training needs regions of at least two classes, outside the test split")
    stage = load_stage(recipe.nuclei_model, str(device), recipe.outliner or True)
    detector, keep = stage.detector, recipe.selection.keep
    if keep == "tumour" and not detector.config.tells_tumour:
        raise UsageError(
            f"model {detector.name} does not tell tumour nuclei; give a grader, "
            'or set selection.keep = "all" in a recipe'
        )
    if isinstance(keep, list) and (strange := set(keep) - set(detector.config.classes)):
        raise UsageError(
            f"selection.keep names {min(strange)}, which is no class of {detector.name}"
        )
    parent = load_parent(recipe, IViTModel)
    config = IViTModelConfig(
        classes=classes,
        colors=choose_colours(classes, parent),
        network=recipe.changed(IViTConfig()),
        detector=detector.part,
        outliner=stage.outliner.part if stage.outliner else None,
        nucleus_grades=detector.config.grades,
        normalisation=recipe.normalisation or detector.config.normalisation,
        trained_on="",
        **recipe.model_dump(include=SHARED_WITH_CONFIG),
    )
    torch.manual_seed(recipe.seed)
    net = config.blank_network()
    if parent:
        net.cnn.load_state_dict(parent.net.cnn.state_dict())
    return IViTModel(config, net.to(device), "in training", stage=stage)


def _pretrain(
    start: IViTModel, recipe: IViTRecipe, plan: Pretraining, folder: Path, progress: Progress
) -> None:
    sets = [load_training_split(source) for source in plan.data]
    classes = class_names(example.nuclei for example in chain(*sets)) or ["nucleus"]
    prepare = None if start.config.normalisation == "none" else normalise
    task = PatchTask(recipe, plan.steps, Crops(plan.data, sets, classes, recipe.mpp, prepare))
    net = task.network(start.net.cnn).to(start.device)
    trainer = Trainer(net, task, folder / f"patches.{CHECKPOINT}")
    net.load_state_dict(trainer.run(progress, "pre-training").state_dict())


def _describe(fields: list[Field]) -> str:
    return f"{len(fields)} regions of {len({field.region.patient for field in fields})} patients"
