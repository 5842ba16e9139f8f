"""A training recipe: everything that decides what a run produces."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from pathcli.errors import UsageError, describe_invalid
from pathcli.slides.pixel_size import COARSEST_MPP, FINEST_MPP

Phase = Literal["pretune", "joint", "prompt"]


class Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A misspelt key is an error."""


class Source(Section, frozen=True):
    path: str
    mpp: float | None = Field(None, ge=FINEST_MPP, le=COARSEST_MPP)
    weight: PositiveFloat | None = None  # its share of the crops
    rename: dict[str, str] = Field(default_factory=dict)
    type_names: list[str] = Field(default_factory=list)
    validates: bool = True  # whether its val split helps to choose the threshold


class Steps(Section, frozen=True):
    """The phases, in order."""

    pretune: NonNegativeInt = 0  # no prompts and no grouping
    joint: NonNegativeInt = 0  # every part learns
    prompt: NonNegativeInt = 0  # the backbone is frozen

    @property
    def total(self) -> int:
        return self.pretune + self.joint + self.prompt

    def phase_at(self, step: int) -> Phase:
        if step < self.pretune:
            return "pretune"
        return "joint" if step < self.pretune + self.joint else "prompt"

    def scaled_to(self, total: int) -> "Steps":
        pretune, joint = (steps * total // self.total for steps in (self.pretune, self.joint))
        return Steps(pretune=pretune, joint=joint, prompt=total - pretune - joint)


class Recipe(Section, frozen=True):
    seed: NonNegativeInt = 0
    init: str | None = None
    size: Literal["compact", "paper"] = "compact"
    network: dict[str, Any] = Field(default_factory=dict)  # changes to the size's settings
    backbone: str = "swin_tiny_patch4_window7_224.ms_in1k"  # a timm name; "" for random weights
    mpp: float = Field(0.5, ge=FINEST_MPP, le=COARSEST_MPP)
    classes: list[str] = Field(default_factory=list)
    crop_px: PositiveInt = 192
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 1.5e-3
    backbone_learning_rate: PositiveFloat = 4e-4
    validations: PositiveInt = 5
    steps: Steps = Steps(pretune=800, joint=2800, prompt=400)
    data: list[Source] = Field(default_factory=list)


FINE_TUNING_STEPS = Steps(prompt=800)


def make_recipe(path: Path | None, changes: Mapping[str, Any], steps: int | None) -> Recipe:
    """A recipe file, or the defaults, with the flags' changes."""
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the recipe {path}: {error}") from error
    fields |= {name: value for name, value in changes.items() if value is not None}
    if fields.get("init"):
        fields.setdefault("steps", FINE_TUNING_STEPS)
    try:
        recipe = Recipe.model_validate(fields)
    except ValidationError as error:
        raise UsageError(f"{path or 'the options'}: {describe_invalid(error)}") from error
    if not recipe.data:
        raise UsageError(
            "there is nothing to train on; name a data folder, or a recipe with [[data]]"
        )
    if recipe.steps.total == 0 or (steps is not None and steps < 1):
        raise UsageError("training needs at least one step")
    if steps:
        recipe = recipe.model_copy(update={"steps": recipe.steps.scaled_to(steps)})
    if recipe.steps.joint + recipe.steps.prompt == 0:
        raise UsageError(
            "pre-tuning alone leaves the classifier untrained; add joint or prompt steps"
        )
    return recipe
