"""The pixel-size estimator as a model."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from pathcli.inference.model import LoadPart, Model, ModelConfig
from pathcli.nets.pixel_size import PixelSizeNet


class PixelSizeConfig(ModelConfig, frozen=True):
    """It has no classes, and works at any scale, so its file leaves those fields out."""

    architecture: Literal["pixel-size"] = "pixel-size"
    classes: list[str] = Field(default=[], exclude=True)
    colors: list[tuple[int, int, int]] = Field(default=[], exclude=True)
    mpp: float = Field(default=0.5, exclude=True)
    threshold: float = Field(default=0, exclude=True)


class Reading(NamedTuple):
    octaves: float  # log2 of µm/px
    weight: float  # 1 / the error that the network expects
    spread: float  # between the crops, in octaves


@dataclass(frozen=True)
class PixelSizeModel(Model):
    config: PixelSizeConfig
    net: PixelSizeNet

    description = "the pixel-size estimator"

    @classmethod
    def untrained(cls, fields: dict[str, Any], load_part: LoadPart) -> Self:
        return cls(PixelSizeConfig.model_validate(fields), PixelSizeNet())

    @torch.inference_mode()
    def read(self, crops: NDArray[Any], shrinks: NDArray[Any] | float) -> Reading:
        """Of one picture, from (N, H, W, 3) crops that were shrunk by these factors."""
        octaves, weights = (own.numpy() for own in self.net(torch.from_numpy(crops)))
        octaves, shares = octaves - np.log2(shrinks), weights**2 / (weights**2).sum()
        mean = shares @ octaves
        return Reading(float(mean), float(shares @ weights), float(shares @ abs(octaves - mean)))
