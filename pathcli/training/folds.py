"""Fitting i-ViT to fields, on all of them or fold by fold."""

import copy
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from pathcli.evaluation.fields import Field
from pathcli.evaluation.folds import Learner, cross_validate, patient_folds, usable
from pathcli.inference.ivit import IViTModel
from pathcli.inference.model import RECIPE
from pathcli.inference.windows import Evidence
from pathcli.nets.ivit import IViT
from pathcli.runtime.progress import Progress
from pathcli.training.loop import Trainer
from pathcli.training.model_folder import CHECKPOINT
from pathcli.training.recipe import IViTRecipe, make_recipe
from pathcli.training.tasks.ivit import RegionTask


def new_trainer(
    start: IViTModel, recipe: IViTRecipe, fields: Sequence[Field], checkpoint: Path
) -> Trainer[IViT]:
    """Starts from random weights, except for a patch CNN that was trained beforehand."""
    fields = usable(fields, start.config.classes, 1)
    torch.manual_seed(recipe.seed)
    net = start.config.blank_network()
    if recipe.pretraining or recipe.init:
        net.cnn = copy.deepcopy(start.net.cnn).requires_grad_(False)
    measured = pd.concat([field.chosen[recipe.selection.measurements] for field in fields])
    net.measurement_mean.copy_(torch.tensor(measured.mean().to_numpy(float)))
    net.measurement_spread.copy_(torch.tensor(measured.std(ddof=0).to_numpy(float).clip(0.05)))
    return Trainer(net.to(start.device), RegionTask(recipe, fields), checkpoint)


def ivit_learner(start: IViTModel, recipe: IViTRecipe, folder: Path, progress: Progress) -> Learner:
    def learn(training: list[Field], held_out: list[Field], fold: int) -> list[Evidence]:
        trainer = new_trainer(start, recipe, training, folder / f"fold-{fold}.{CHECKPOINT}")
        model = replace(start, net=trainer.run(progress, f"fold {fold}"))
        return [field.evidence(model) for field in held_out]

    return learn


def retrain_by_folds(
    count: int, progress: Progress, model: IViTModel, fields: Sequence[Field], notes: list[str]
) -> tuple[NDArray[np.intp], list[Evidence]]:
    """Each field's fold, and its evidence from the model's recipe trained afresh without that."""
    recipe = make_recipe(IViTRecipe, model.folder / RECIPE, {}, None)
    if recipe.init:
        notes.append(f"every fold has the patch CNN of {recipe.init}, whatever that has seen")
    usable(fields, model.config.classes, 2)
    folds = patient_folds(fields, count, recipe.seed)
    with tempfile.TemporaryDirectory() as scratch:
        learner = ivit_learner(model, recipe, Path(scratch), progress)
        return folds, cross_validate(fields, folds, learner)
