"""What a model's config.json holds, for each architecture."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NegativeFloat,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pathcli.nets.ivit import IViT, IViTConfig
from pathcli.nets.micronet import MicroNetConfig
from pathcli.nets.pgt.config import PGTConfig
from pathcli.nuclei.tokens import Selection

FORMAT_VERSION = 2

Byte = Annotated[int, Field(ge=0, le=255)]


class ModelConfig(BaseModel, frozen=True, allow_inf_nan=False):
    format_version: Literal[1, 2] = 2
    architecture: Literal["pgt", "micronet", "ivit"] = "pgt"
    classes: list[str] = Field(min_length=1)
    colors: list[tuple[Byte, Byte, Byte]]
    mpp: float = Field(ge=0.05, le=2)
    threshold: float = Field(ge=0, le=1)
    weights_sha256: str | None = None  # set when it is saved; version 1 has none

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if not len(self.classes) == len(set(self.classes)) == len(self.colors):
            raise ValueError("each class needs a name of its own and one colour")
        return self

    @property
    def grades(self) -> dict[str, int]:
        """A grader's classes are named `grade 1` to `grade 4`; other models have none."""
        found = (re.fullmatch(r"grade ?([1-4])", name, re.IGNORECASE) for name in self.classes)
        return {match[0]: int(match[1]) for match in found if match}

    @property
    def tells_tumour(self) -> bool:
        return bool(self.grades)


class PGTModelConfig(ModelConfig, frozen=True):
    architecture: Literal["pgt"] = "pgt"
    network: PGTConfig
    predicts_tumour: bool
    class_offsets: dict[str, float] = Field(default_factory=dict)  # added to the logits
    tumour_offset: float = 0.0
    # By layer, for 8-bit arithmetic. Without them the network runs in float32.
    input_ranges: dict[str, tuple[NegativeFloat, PositiveFloat]] = Field(default_factory=dict)

    @property
    def tells_tumour(self) -> bool:
        return self.predicts_tumour or bool(self.grades)


class MicroNetModelConfig(ModelConfig, frozen=True):
    architecture: Literal["micronet"] = "micronet"
    network: MicroNetConfig


class Part(BaseModel, frozen=True):
    """A model of the nucleus stage: the copy in the folder named for its role, or a shipped one."""

    name: str
    sha256: str


class IViTModelConfig(ModelConfig, frozen=True):
    """`threshold` is the lowest probability at which a region is called."""

    architecture: Literal["ivit"] = "ivit"
    network: IViTConfig
    selection: Selection
    detector: Part
    outliner: Part | None  # a Micro-Net detector draws its own outlines
    nucleus_grades: dict[str, Annotated[int, Field(ge=1, le=4)]]  # empty unless it is a grader
    logit_scale: NonNegativeFloat = 1.0  # fitted to held-out predictions
    min_nuclei: PositiveInt
    min_share: float = Field(ge=0, le=1)  # of all the region's nuclei
    min_grade: int = Field(ge=0, le=4)  # a nucleus of a lower grade slot counts for neither
    trained_on: str
    assumes: str = ""
    training_images: list[str] = Field(default_factory=list)  # hashes, so that `eval` can tell

    def blank_network(self) -> IViT:
        window_px = round(self.selection.window_um / self.mpp)
        return IViT(self.network, len(self.classes), window_px, len(self.selection.measurements))
