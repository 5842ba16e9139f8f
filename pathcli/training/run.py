"""Training a model, from data folders to a model folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomli_w
import torch
from pydantic import TypeAdapter, ValidationError

from pathcli.errors import InputError, ModelError, UsageError, describe_invalid, first_line
from pathcli.files import PathLike, as_paths, write_bytes, write_csv
from pathcli.model import CONFIG, Model, ModelConfig, load_model
from pathcli.nets.pgt.config import SIZES, PGTConfig
from pathcli.nets.pgt.model import PGT
from pathcli.nuclei.table import COLOURS
from pathcli.runtime import Progress, choose_device, no_progress
from pathcli.threads import network_threads
from pathcli.training.card import model_card
from pathcli.training.crops import Crops
from pathcli.training.examples import Example, allowed_classes, class_names, load_examples
from pathcli.training.layouts import UNSPLIT, find_layout
from pathcli.training.loop import Row, Trainer
from pathcli.training.plots import plot_learning_curve
from pathcli.training.recipe import Recipe, make_recipe
from pathcli.training.validation import validate

HELD_OUT_SHARE = 0.15
MAX_CLASSES = 64
CHECKPOINT, RECIPE, CARD = "checkpoint.pt", "recipe.toml", "README.md"

Sets = dict[str, list[Example]]


def train(
    architecture: str,
    data: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    recipe: PathLike | None = None,
    init: PathLike | None = None,
    mpp: float | Sequence[float] = (),
    rename: Mapping[str, str] | None = None,
    type_names: Sequence[str] = (),
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Train a model into the folder `out`, resuming an unfinished run there.

    The arguments are those of `pathcli train`. Returns what `pathcli train --json` prints.
    """
    if architecture != "pgt":
        raise UsageError(f"there is no architecture '{architecture}' to train; use pgt")
    folder, target = Path(out), choose_device(device)
    _check_free(folder)
    torch.set_num_threads(network_threads())
    sources = _sources(data, mpp, {"rename": rename or {}, "type_names": list(type_names)})
    changes = {"data": sources or None, "init": str(init) if init else None, "seed": seed}
    plan = make_recipe(Path(recipe) if recipe else None, changes, steps)

    training, validation = _load_sets(plan)
    parent = load_model(plan.init, "cpu") if plan.init else None
    plan, config = _settle(plan, training, validation, parent)
    crops = Crops(plan, list(training.values()))
    net = _starting_network(plan, config, parent, resuming=(folder / CHECKPOINT).exists())
    folder.mkdir(parents=True, exist_ok=True)
    trainer = Trainer(net.to(target), crops, folder / CHECKPOINT)

    def validation_row() -> Row:
        threshold, scores = validate(Model(config, trainer.average), validation)
        return {"threshold": threshold, "validation": scores}

    trainer.run(validation_row, lambda: _write_history(folder, trainer.history), progress)

    last = trainer.history[-1]
    model = Model(config.model_copy(update={"threshold": last["threshold"]}), trainer.average)
    _write_history(folder, trainer.history)
    write_bytes(folder / RECIPE, tomli_w.dumps(plan.model_dump(exclude_none=True)).encode())
    write_bytes(folder / CARD, model_card(model, plan, training, last["validation"]).encode())
    model.save(folder)
    trainer.checkpoint.unlink()
    summary = {"model": str(folder), "classes": plan.classes, "steps": last["step"]}
    return summary | {name: last[name] for name in ("threshold", "validation")}


def _check_free(folder: Path) -> None:
    if folder.is_file():
        raise UsageError(f"--out {folder} is a file; a model is a folder")
    taken = [name for name in (CONFIG, RECIPE, CARD) if (folder / name).exists()]
    if taken and not (folder / CHECKPOINT).exists():
        raise UsageError(f"training would overwrite {folder / taken[0]}; choose another --out")


def _sources(
    data: PathLike | Sequence[PathLike], mpp: float | Sequence[float], shared: dict[str, Any]
) -> list[dict[str, Any]]:
    paths = as_paths(data)
    sizes: list[float | None] = list(mpp) if isinstance(mpp, Sequence) else [mpp]
    if not paths and (sizes or any(shared.values())):
        raise UsageError(
            "--mpp, --rename and --type-names go with data folders; a recipe has its own"
        )
    if len(sizes) not in (0, 1, len(paths)):
        raise UsageError(f"give --mpp once, or once for each of the {len(paths)} data folders")
    return [
        {"path": str(p), "mpp": size, **shared} for p, size in zip(paths, cycle(sizes or [None]))
    ]


def _load_sets(recipe: Recipe) -> tuple[Sets, Sets]:
    """Training and validation examples. With no val split anywhere, some images are held out."""
    training: Sets = {}
    validation: Sets = {}
    folder_names = [Path(source.path).resolve().name for source in recipe.data]
    for number, (source, name) in enumerate(zip(recipe.data, folder_names, strict=True), start=1):
        name = name if folder_names.count(name) == 1 else f"{name} {number}"
        layout = find_layout(Path(source.path))
        training[name] = load_examples(
            source, layout, UNSPLIT if UNSPLIT in layout.images else "train"
        )
        if not training[name]:
            raise InputError(f"{source.path} has no train split")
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
    return training, validation


def _settle(
    recipe: Recipe, training: Sets, validation: Sets, parent: Model | None
) -> tuple[Recipe, ModelConfig]:
    """Fill in what the data and the parent model decide."""
    tables = [example.nuclei for examples in training.values() for example in examples]
    if not any(map(len, tables)):
        raise InputError("the training labels hold no nuclei")
    classes = recipe.classes or class_names(tables) or ["nucleus"]
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the labels name {len(classes)} classes, past the limit of {MAX_CLASSES}")
    if parent and not recipe.classes and set(classes) == set(parent.config.classes):
        classes = parent.config.classes
    for examples in validation.values():  # a strange class must fail now, not after an hour
        for example in examples:
            allowed_classes(example.nuclei, classes, example.labels)

    inherited = (
        {name: colour for name, colour in parent.palette.items() if name in classes}
        if parent
        else {}
    )
    spare = islice(
        cycle([c for c in COLOURS if c not in inherited.values()] or COLOURS), len(classes)
    )
    try:
        sizes = dataclasses.asdict(SIZES[recipe.size])
        if strange := set(recipe.network) - set(sizes):
            raise UsageError(f"the recipe's [network] has no setting {', '.join(sorted(strange))}")
        network = TypeAdapter(PGTConfig).validate_python(sizes | recipe.network)
        config = ModelConfig(
            network=parent.config.network if parent else network,
            classes=classes,
            colors=[inherited.get(name) or next(spare) for name in classes],
            mpp=parent.config.mpp if parent else recipe.mpp,
            threshold=0.5,
            predicts_tumour=any(table["tumour"].notna().any() for table in tables),
        )
    except ValidationError as error:
        raise UsageError(f"the recipe is not valid: {describe_invalid(error)}") from error
    step = config.network.size_step_px
    settled = {"classes": classes, "mpp": config.mpp, "crop_px": -(-recipe.crop_px // step) * step}
    return recipe.model_copy(update=settled), config


def _starting_network(
    recipe: Recipe, config: ModelConfig, parent: Model | None, resuming: bool
) -> PGT:
    torch.manual_seed(recipe.seed)
    net = PGT(config.network, len(config.classes))
    if parent and parent.config.classes == config.classes:
        net.load_state_dict(parent.net.state_dict())
    elif parent:
        net.adopt(parent.net)
    elif recipe.backbone and not resuming:
        import timm

        try:
            net.backbone.load_timm(timm.create_model(recipe.backbone, pretrained=True).state_dict())
        except Exception as error:  # from timm, the hub or a backbone of another shape
            reason = first_line(error)
            raise ModelError(
                f"cannot start from timm's {recipe.backbone} ({reason}); it is downloaded once and "
                "must fit the network's size. `--init pgt-compact` needs no download"
            ) from error
    return net


def _write_history(folder: Path, history: list[Row]) -> None:
    table = pd.json_normalize(history, sep="/").round(4)
    write_csv(folder / "history.csv", table.filter(regex=r"^(?!validation/)|/f_d$|/mean_f_c$"))
    plot_learning_curve(history, folder / "learning-curve.png")
