"""Training PGT or Micro-Net, from sets of labelled nuclei to a model folder."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from pathcli.datasets.crops import Crops
from pathcli.datasets.examples import (
    Example,
    allowed_classes,
    class_names,
    load_examples,
    load_training_split,
    read_instances,
)
from pathcli.datasets.layouts import find_layout
from pathcli.errors import InputError, UsageError
from pathcli.evaluation.validation import predict, validate
from pathcli.inference.micronet import MicroNetModel, MicroNetModelConfig
from pathcli.inference.model import Model
from pathcli.inference.pgt import PGTModel, PGTModelConfig
from pathcli.inference.predictor import Predictor
from pathcli.inference.stage import Stage
from pathcli.nets.micronet import MicroNet, MicroNetConfig
from pathcli.nets.pgt.config import SIZES
from pathcli.nets.pgt.model import PGT
from pathcli.runtime.progress import Progress
from pathcli.slides.opening import open_slide
from pathcli.slides.view import View
from pathcli.survey.normalisation import normalise
from pathcli.survey.survey import Input, refuse, survey
from pathcli.training.card import nucleus_card
from pathcli.training.loop import Row, Task, Trainer
from pathcli.training.model_folder import (
    CHECKPOINT,
    choose_colours,
    finish,
    load_parent,
    write_history,
)
from pathcli.training.offsets import fit_class_offsets, fit_tumour_offset
from pathcli.training.pruning import pruned, thinner
from pathcli.training.recipe import MicroNetRecipe, PGTRecipe, Recipe
from pathcli.training.tasks.micronet import MicroNetTask
from pathcli.training.tasks.pgt import PGTTask, load_backbone, teaches_outlines

HELD_OUT_SHARE = 0.15
LONGEST_RAY_UM = 12.0

Sets = dict[str, list[Example]]
Kind = TypeVar("Kind", PGTModel, MicroNetModel)


def train_pgt(
    recipe: PGTRecipe, folder: Path, device: torch.device, progress: Progress
) -> dict[str, Any]:
    if recipe.steps.joint + recipe.steps.prompt == 0:
        raise UsageError(
            "pre-tuning alone leaves the classifier untrained; add joint or prompt steps"
        )
    sizes = recipe.changed(SIZES[recipe.size])
    training, validation = _load_sets(recipe)
    parent = load_parent(recipe, PGTModel)
    sizes = thinner(parent.config.network, recipe) if parent else sizes
    settled = _settle(recipe, training, validation, parent)
    examples = list(chain(*training.values()))
    if not sizes.outline_reach_px and any(map(teaches_outlines, examples)):
        sizes = replace(sizes, outline_reach_px=round(LONGEST_RAY_UM / settled["mpp"]))
    if strange := set(recipe.class_offsets or ()) - set(settled["classes"]):
        raise UsageError(f"class_offsets names {', '.join(sorted(strange))}, which is no class")
    crop_px = -(-recipe.crop_px // sizes.size_step_px) * sizes.size_step_px
    recipe = recipe.model_copy(update=settled | {"crop_px": crop_px})
    config = PGTModelConfig(
        network=sizes,
        colors=choose_colours(recipe.classes, parent),
        threshold=0.5,
        predicts_tumour=any(e.nuclei["tumour"].notna().any() for e in examples),
        class_offsets=recipe.class_offsets or {},
        tumour_offset=recipe.tumour_offset or 0,
        **settled,
    )
    task = PGTTask(recipe, _crops(recipe, training), examples)
    torch.manual_seed(recipe.seed)
    model = PGTModel(config, PGT(sizes, len(config.classes)))
    if parent:
        _inherit(model, replace(parent, net=pruned(parent.net, sizes, task.typical_images())))
    elif recipe.backbone and not (folder / CHECKPOINT).exists():
        load_backbone(model.net, recipe.backbone)
    start = recipe.init or (f"timm's {recipe.backbone}" if recipe.backbone else "random weights")
    model.net.to(device)
    return _fit(model, task, start, training, validation, folder, progress)


def train_micronet(
    recipe: MicroNetRecipe, folder: Path, device: torch.device, progress: Progress
) -> dict[str, Any]:
    sizes = recipe.changed(MicroNetConfig())
    training, validation = _load_sets(recipe)
    for example in chain(*validation.values()):  # labels without outlines must fail now
        read_instances(example)
    parent = load_parent(recipe, MicroNetModel)
    settled = _settle(recipe, training, validation, parent)
    recipe = recipe.model_copy(update=settled)
    config = MicroNetModelConfig(
        network=parent.config.network if parent else sizes,
        colors=choose_colours(recipe.classes, parent),
        threshold=0.5,
        **settled,
    )
    task = MicroNetTask(recipe, _crops(recipe, training), list(chain(*training.values())))
    torch.manual_seed(recipe.seed)
    model = MicroNetModel(config, MicroNet(config.network, len(config.classes)))
    if parent:
        _inherit(model, parent)
    model.net.to(device)
    start = recipe.init or "random weights"
    return _fit(model, task, start, training, validation, folder, progress)


def _fit(
    model: Predictor,
    task: Task[Any],
    start: str,
    training: Sets,
    validation: Sets,
    folder: Path,
    progress: Progress,
) -> dict[str, Any]:
    trainer = Trainer(model.net, task, folder / CHECKPOINT)
    model = replace(model, net=trainer.average)

    def validation_row() -> Row:
        threshold, scores = validate(model, validation)
        return {"threshold": threshold, "validation": scores}

    trainer.run(
        progress, "training", validation_row, lambda: write_history(folder, trainer.history)
    )
    last = trainer.history[-1]
    model = _with(model, threshold=last["threshold"], **task.measure(trainer.average))
    scores = last["validation"]
    if isinstance(task.recipe, PGTRecipe):
        model = _with(model, **_offsets(model, task.recipe, validation))
        threshold, scores = validate(model, validation)  # as it will be used, in 8 bits too
        model = _with(model, threshold=threshold)
    card = nucleus_card(model.config, task.steps, start, training, scores)
    return finish(folder, model, task.recipe, card, trainer.history, scores)


def _with(model: Predictor, **settings: Any) -> Predictor:
    return replace(model, config=model.config.model_copy(update=settings))


def _offsets(model: Predictor, recipe: PGTRecipe, validation: Sets) -> dict[str, Any]:
    """Those that the recipe leaves open."""
    stage, config, fitted = Stage(model), model.config, dict[str, Any]()
    sets = [
        [(e, predict(e, stage, config.threshold).nuclei) for e in own]
        for own in validation.values()
    ]
    if recipe.class_offsets is None:
        fitted["class_offsets"] = fit_class_offsets(sets, config.classes)
    if recipe.tumour_offset is None:
        fitted["tumour_offset"] = fit_tumour_offset(sets)
    return fitted


def _inherit(model: Kind, parent: Kind) -> None:
    if parent.config.classes == model.config.classes:
        model.net.load_state_dict(parent.net.state_dict(), strict=False)  # it may lack a head
    else:
        model.net.adopt(parent.net)


def _crops(recipe: Recipe, training: Sets) -> Crops:
    prepare = None if recipe.normalisation == "none" else normalise
    return Crops(recipe.data, list(training.values()), recipe.classes, recipe.mpp, prepare)


def _load_sets(recipe: Recipe) -> tuple[Sets, Sets]:
    """Training and validation examples. With no val split anywhere, some images are held out."""
    training: Sets = {}
    validation: Sets = {}
    folder_names = [Path(source.path).resolve().name for source in recipe.data]
    for number, (source, name) in enumerate(zip(recipe.data, folder_names, strict=True), start=1):
        name = name if folder_names.count(name) == 1 else f"{name} {number}"
        layout, training[name] = find_layout(Path(source.path)), load_training_split(source)
        if source.validates and "val" in layout.images:
            validation[name] = load_examples(source, layout, "val")
    if not validation:
        rng = np.random.default_rng(recipe.seed)
        for source, (name, examples) in zip(recipe.data, list(training.items()), strict=True):
            if source.validates and len(examples) > 1:
                shuffled = [examples[index] for index in rng.permutation(len(examples))]
                held = max(1, round(HELD_OUT_SHARE * len(examples)))
                validation[name], training[name] = shuffled[:held], shuffled[held:]
    if not validation:
        raise InputError("choosing the threshold needs a val split, or a second image to hold out")
    for example in () if recipe.unchecked else chain(*training.values(), *validation.values()):
        _check(example)
    return training, validation


def _check(example: Example) -> None:
    """Labelled nuclei teach even when blurred or faded, but not at a wrong size or stain."""
    with open_slide(example.image) as slide:
        surveyed = survey(Input(example.image), View(slide, example.pixel_size, 1), [])
    doubts = surveyed.quality.doubts
    refuse(example.image, doubts.get("not_he") or doubts.get("wrong_mpp"))


def _settle(
    recipe: Recipe, training: Sets, validation: Sets, parent: Model | None
) -> dict[str, Any]:
    """What the data and the parent model decide."""
    tables = [example.nuclei for example in chain(*training.values())]
    if not any(map(len, tables)):
        raise InputError("the training labels hold no nuclei")
    classes = recipe.classes or class_names(tables) or ["nucleus"]
    if parent and not recipe.classes and set(classes) == set(parent.config.classes):
        classes = parent.config.classes
    for example in chain(*validation.values()):  # a strange class must fail now, not in an hour
        allowed_classes(example.nuclei, classes, example.labels)
    usual = parent.config.normalisation if parent else "white-and-stain"
    mpp = parent.config.mpp if parent else recipe.mpp
    return {"classes": classes, "mpp": mpp, "normalisation": recipe.normalisation or usual}
