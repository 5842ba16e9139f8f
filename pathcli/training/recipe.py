"""A training recipe: everything that decides what a run produces."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from pathcli.datasets.source import Section, Source
from pathcli.errors import UsageError, describe_invalid
from pathcli.inference.loading import locate
from pathcli.nuclei.tokens import Selection
from pathcli.slides.normalisation import Method
from pathcli.slides.pixel_size import COARSEST_MPP, FINEST_MPP

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Phase = Literal["pretune", "joint", "prompt"]
Sizes = TypeVar("Sizes", bound="DataclassInstance")


class Recipe(Section, frozen=True):
    """What the recipes of all architectures hold."""

    seed: NonNegativeInt = 0
    init: str | None = None
    network: dict[str, Any] = Field(default_factory=dict)  # changes to the network's settings
    mpp: float = Field(default=0.25, ge=FINEST_MPP, le=COARSEST_MPP)
    normalisation: Method | None = None  # by default that of the model it builds on
    classes: list[str] = Field(default_factory=list)
    batch_size: PositiveInt = 4
    learning_rate: PositiveFloat = 1.5e-3
    validations: PositiveInt = 5
    unchecked: bool = False
    data: list[Source] = Field(default_factory=list)

    def lasting(self, steps: int) -> Self:
        return self.model_copy(update={"steps": steps})

    def changed(self, sizes: Sizes) -> Sizes:
        """A network's settings, with this recipe's changes."""
        fields = dataclasses.asdict(sizes)
        if strange := set(self.network) - set(fields):
            raise UsageError(f"the recipe's [network] has no setting {', '.join(sorted(strange))}")
        try:
            return TypeAdapter(type(sizes)).validate_python(fields | self.network)
        except ValidationError as error:
            raise UsageError(f"the recipe is not valid: {describe_invalid(error)}") from error


class Steps(Section, frozen=True):
    """PGT's phases, in order."""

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
        pretune, joint = (n * total // (self.total or 1) for n in (self.pretune, self.joint))
        return Steps(pretune=pretune, joint=joint, prompt=total - pretune - joint)


class PGTRecipe(Recipe, frozen=True):
    size: Literal["compact", "paper"] = "compact"
    backbone: str = "swin_tiny_patch4_window7_224.ms_in1k"  # a timm name; "" for random weights
    mpp: float = Field(default=0.5, ge=FINEST_MPP, le=COARSEST_MPP)
    crop_px: PositiveInt = 192
    backbone_learning_rate: PositiveFloat = 4e-4
    steps: Steps = Steps(pretune=800, joint=2800, prompt=400)
    grafts: float = Field(default=0, ge=0, le=1)  # the share of nuclei pasted into gaps elsewhere
    odd_weight: float = Field(default=0, ge=0)  # the extra weight of one unlike all its neighbours
    steadying: float = Field(default=0, ge=0, le=1)  # the last share of steps: the consistency loss
    blur_um: float = Field(default=1.25, ge=0, le=5)  # the greatest sigma of a crop's blur
    class_offsets: dict[str, float] | None = None  # unless they are given, both are fitted
    tumour_offset: float | None = None

    def lasting(self, steps: int) -> Self:
        return self.model_copy(update={"steps": self.steps.scaled_to(steps)})


class MicroNetRecipe(Recipe, frozen=True):
    learning_rate: PositiveFloat = 3e-3
    steps: PositiveInt = 4000


class Pretraining(Section, frozen=True):
    """Teaches the patch CNN on sets of labelled nuclei; it is frozen from then on."""

    steps: PositiveInt = 3000
    data: list[Source] = Field(min_length=1)


class IViTRecipe(Recipe, frozen=True):
    batch_size: PositiveInt = 8
    learning_rate: PositiveFloat = 1e-3
    patch_learning_rate: PositiveFloat | None = None
    steps: PositiveInt = 500
    folds: int = Field(default=5, ge=2)  # for calibration, where the data has no val split
    stain_change: float = Field(default=1.5, ge=0, le=4)
    scale_change: float = Field(default=0.05, ge=0, le=0.5)
    nuclei_model: str | None = None
    outliner: str | None = None  # a Micro-Net, in place of the nucleus model's own outlines
    selection: Selection = Selection()
    pretraining: Pretraining | None = None
    threshold: float = Field(default=0.7, ge=0, le=1)
    min_nuclei: PositiveInt = 30
    min_share: float = Field(default=0.0, ge=0, le=1)
    min_grade: int = Field(default=0, ge=0, le=4)
    trained_on: str | None = None
    assumes: str = ""


class PixelSizeRecipe(Recipe, frozen=True):
    batch_size: PositiveInt = 24
    learning_rate: PositiveFloat = 3e-3
    steps: PositiveInt = 16000
    leave_out: list[str] = Field(default_factory=list)  # images whose names hold one of these
    # It has no settings, scale or classes of its own.
    network: dict[str, Any] = Field(default={}, max_length=0, exclude=True)
    classes: list[str] = Field(default=[], max_length=0, exclude=True)
    mpp: float = Field(default=0.25, exclude=True)


FINE_TUNING_STEPS = Steps(prompt=800)
Kind = TypeVar("Kind", bound=Recipe)


def make_recipe(
    kind: type[Kind], path: Path | None, changes: Mapping[str, Any], steps: int | None
) -> Kind:
    """A recipe file, or the defaults, with the flags' changes."""
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the recipe {path}: {error}") from error
    fields |= {name: value for name, value in changes.items() if value is not None}
    for key in ("init", "nuclei_model"):  # pinned, so that the written recipe repeats the run
        if str(fields.get(key)).startswith("hf://"):
            fields[key] = locate(fields[key]).source
    if kind is PGTRecipe and fields.get("init"):
        fields.setdefault("steps", FINE_TUNING_STEPS)
    try:
        recipe = kind.model_validate(fields)
    except ValidationError as error:
        raise UsageError(f"{path or 'the options'}: {describe_invalid(error)}") from error
    if not recipe.data:
        raise UsageError(
            "there is nothing to train on; name a data folder, or a recipe with [[data]]"
        )
    if steps is not None and steps < 1:
        raise UsageError("training needs at least one step")
    return recipe.lasting(steps) if steps else recipe
