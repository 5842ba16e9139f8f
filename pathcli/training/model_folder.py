"""What every training run leaves in its folder."""

import filecmp
import os
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import tomli_w

from pathcli.errors import InputError, UsageError
from pathcli.formats.spreadsheet import write_csv
from pathcli.inference.loading import load_as
from pathcli.inference.model import CARD, CONFIG, RECIPE, WEIGHTS, Model
from pathcli.inference.stage import Stage
from pathcli.nuclei.table import COLOURS, Colour
from pathcli.plots.score_names import SCORE_NAMES
from pathcli.plots.scores import plot_learning_curve
from pathcli.runtime.files import put_in_place, write_bytes
from pathcli.runtime.workspace import workspace
from pathcli.training.loop import Row
from pathcli.training.recipe import Recipe

CHECKPOINT, HISTORY, CURVE = "checkpoint.pt", "history.csv", "learning-curve.png"
MAX_CLASSES = 64

Kind = TypeVar("Kind", bound=Model)


def check_free(folder: Path) -> None:
    if folder.is_file():
        raise UsageError(f"--out {folder} is a file; a model is a folder")
    names = (CONFIG, WEIGHTS, RECIPE, CARD, HISTORY, CURVE, *Stage._fields)
    taken = [name for name in names if os.path.lexists(folder / name)]
    if taken and not (folder / CHECKPOINT).exists():
        raise UsageError(f"training would overwrite {folder / taken[0]}; choose another --out")


def load_parent(recipe: Recipe, kind: type[Kind]) -> Kind | None:
    return load_as(kind, recipe.init, "cpu") if recipe.init else None


def choose_colours(classes: Sequence[str], parent: Model | None) -> list[Colour]:
    """A class keeps the colour that it has in the parent model."""
    if len(classes) > MAX_CLASSES:
        raise InputError(f"the labels name {len(classes)} classes, past the limit of {MAX_CLASSES}")
    if len(set(classes)) < len(classes):
        raise UsageError("the recipe names a class twice")
    inherited = {n: c for n, c in (parent.palette if parent else {}).items() if n in classes}
    spare = cycle([colour for colour in COLOURS if colour not in inherited.values()] or COLOURS)
    return [inherited.get(name) or next(spare) for name in classes]


def write_history(folder: Path, history: list[Row]) -> None:
    table = pd.json_normalize(history, sep="/").round(4)
    shown = rf"^(?!validation/)|^validation/[^/]*/({'|'.join(SCORE_NAMES)})$"
    write_csv(folder / HISTORY, table.filter(regex=shown))
    plot_learning_curve(history, folder / CURVE)


def finish(
    folder: Path,
    model: Model,
    recipe: Recipe,
    card: str,
    history: list[Row],
    scores: Mapping[str, Any],
) -> dict[str, Any]:
    """Writes the model, and gives what `pathcli train --json` prints."""
    write_history(folder, history)
    with workspace(folder / CONFIG) as drafts:
        write_bytes(drafts / RECIPE, tomli_w.dumps(recipe.model_dump(exclude_none=True)).encode())
        write_bytes(drafts / CARD, card.encode())
        model.save(drafts)
        _put_in_free_places(drafts, folder)
    for name in (f"fold-*.{CHECKPOINT}", f"patches.{CHECKPOINT}", CHECKPOINT):
        for checkpoint in folder.glob(name):
            checkpoint.unlink()
    return {
        "model": str(folder),
        "classes": model.config.classes,
        "steps": len(history),
        "threshold": model.config.threshold,
        "validation": scores,
    }


def _put_in_free_places(drafts: Path, folder: Path) -> None:
    """A file may have appeared during the run. The same bytes are from a run killed here."""
    places = {p: folder / p.relative_to(drafts) for p in drafts.rglob("[!.]*") if p.is_file()}
    for draft, place in places.items():
        if place.exists() and not filecmp.cmp(draft, place, shallow=False):
            raise UsageError(f"training would overwrite {place}; move it, and run this again")
    for draft, place in places.items():
        put_in_place(draft, place)
