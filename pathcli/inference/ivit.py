"""i-ViT as a model: its rules for a call, and the nucleus stage that it was trained with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt

from pathcli.inference.model import CARD, CONFIG, WEIGHTS, LoadPart, Model, ModelConfig, Part
from pathcli.inference.stage import Stage
from pathcli.nets.ivit import IViT, IViTConfig
from pathcli.nuclei.tokens import Selection
from pathcli.runtime.files import write_bytes

INDETERMINATE = "indeterminate"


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


@dataclass(frozen=True)
class IViTModel(Model):
    config: IViTModelConfig
    net: IViT
    stage: Stage = field(kw_only=True)

    description = "an i-ViT, such as ivit-prcc"

    @classmethod
    def untrained(cls, fields: dict[str, Any], load_part: LoadPart) -> Self:
        config = IViTModelConfig.model_validate(fields)
        outliner = load_part("outliner", config.outliner) if config.outliner else None
        stage = Stage(load_part("detector", config.detector), outliner)
        return cls(config, config.blank_network(), stage=stage)

    def save(self, folder: Path) -> None:
        """With its nucleus stage, to outlive a moved grader and a later release's models."""
        for role, part in self.stage._asdict().items():
            for name in (CONFIG, WEIGHTS, CARD) if part else ():
                if (part.folder / name).exists():
                    write_bytes(folder / role / name, (part.folder / name).read_bytes())
        super().save(folder)
