"""A trained model, and the folder that stores it. Each architecture's own file adds to both."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, Field, model_validator

from pathcli.errors import ModelError
from pathcli.nuclei.table import Colour
from pathcli.runtime.files import write_bytes, write_json
from pathcli.slides.normalisation import Method
from pathcli.slides.view import View

FORMAT_VERSION = 3
CONFIG, WEIGHTS, RECIPE, CARD = "config.json", "model.safetensors", "recipe.toml", "README.md"

Byte = Annotated[int, Field(ge=0, le=255)]


class Header(BaseModel, frozen=True, allow_inf_nan=False):
    """What tells how to read the rest of config.json."""

    format_version: Literal[1, 2, 3] = 3
    architecture: Literal["pgt", "micronet", "ivit", "pixel-size"] = "pgt"


class ModelConfig(Header, frozen=True):
    """What every model's config holds."""

    classes: list[str] = Field(min_length=1)
    colors: list[tuple[Byte, Byte, Byte]]
    mpp: float = Field(ge=0.05, le=2)
    threshold: float = Field(ge=0, le=1)
    weights_sha256: str | None = None  # set when it is saved; version 1 has none
    normalisation: Method = "none"  # versions 1 and 2 name none

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if not len(self.classes) == len(set(self.classes)) == len(self.colors):
            raise ValueError("each class needs a name of its own and one colour")
        return self

    def seen(self, view: View) -> View:
        """The slide as the model's training images were seen."""
        return (view.as_scanned() if self.normalisation == "none" else view).at(self.mpp)

    @property
    def grades(self) -> dict[str, int]:
        """A grader's classes are named `grade 1` to `grade 4`; other models have none."""
        found = (re.fullmatch(r"grade ?([1-4])", name, re.IGNORECASE) for name in self.classes)
        return {match[0]: int(match[1]) for match in found if match}

    @property
    def tells_tumour(self) -> bool:
        return bool(self.grades)


class Part(BaseModel, frozen=True):
    """A model that another was trained with: the copy in a folder of its role, or a shipped one."""

    name: str
    sha256: str


LoadPart = Callable[[str, Part], Any]
"""From a part's role and its entry in config.json, that model."""


@dataclass(frozen=True)
class Model(ABC):
    config: ModelConfig
    net: torch.nn.Module
    name: str = ""
    sha256: str = ""  # of config.json followed by the weights
    folder: Path = Path()
    source: str = ""  # how another machine finds the same model

    description: ClassVar[str]  # for a message that asks for this kind of model

    @classmethod
    @abstractmethod
    def untrained(cls, fields: dict[str, Any], load_part: LoadPart) -> Self:
        """From the fields of config.json."""

    @property
    def device(self) -> torch.device:
        return next(self.net.parameters()).device

    @property
    def palette(self) -> dict[str, Colour]:
        return dict(zip(self.config.classes, self.config.colors, strict=True))

    @property
    def part(self) -> Part:
        return Part(name=Path(self.name).name, sha256=self.sha256)

    def provenance(self, role: str = "model") -> dict[str, str]:
        pinned = {f"{role}_revision": self.folder.name} if self.source.startswith("hf://") else {}
        return {role: self.name, f"{role}_sha256": self.sha256, **pinned}

    def check_finite(self, *outputs: torch.Tensor) -> None:
        if not all(output.isfinite().all() for output in outputs):
            half = ", or too large for half precision: try --device cpu" * outputs[0].is_cuda
            raise ModelError(
                f"model {self.name} gave numbers that are not finite; "
                f"its weights may be damaged{half}"
            )

    def save(self, folder: Path) -> None:
        # Batch-norm statistics can pass the range of half precision.
        learnt = dict(self.net.named_parameters())
        weights = {
            name: (tensor.half() if name in learnt else tensor).cpu().contiguous()
            for name, tensor in self.net.state_dict().items()
        }
        write_bytes(folder / WEIGHTS, data := safetensors.torch.save(weights))
        saved = {"format_version": FORMAT_VERSION, "weights_sha256": hash_of(data)}
        write_json(folder / CONFIG, self.config.model_dump() | saved)


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
