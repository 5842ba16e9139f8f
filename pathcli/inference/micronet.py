"""Micro-Net as a predictor: an outline for each nucleus, and the class that its pixels vote for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from pathcli.inference.model import LoadPart, ModelConfig
from pathcli.inference.predictor import Found, Predictor, Wanted
from pathcli.nets.micronet import STRIDE_PX, MicroNet, MicroNetConfig
from pathcli.nuclei import outlines
from pathcli.nuclei.table import Points


class MicroNetModelConfig(ModelConfig, frozen=True):
    architecture: Literal["micronet"] = "micronet"
    network: MicroNetConfig


@dataclass(frozen=True)
class MicroNetModel(Predictor):
    config: MicroNetModelConfig
    net: MicroNet

    description = "a Micro-Net, such as micronet-narrow"
    draws_outlines = True
    margin_um = outlines.LONGEST_UM
    size_step_px = STRIDE_PX

    @classmethod
    def untrained(cls, fields: dict[str, Any], load_part: LoadPart) -> Self:
        config = MicroNetModelConfig.model_validate(fields)
        return cls(config, MicroNet(config.network, len(config.classes)))

    def nothing(self, wanted: Wanted) -> Found:
        return super().nothing(Wanted(outlines=True))  # its classes rest on them

    @torch.inference_mode()
    def predict(
        self, images: NDArray[np.uint8], given: Sequence[Points] | None, wanted: Wanted
    ) -> list[Found]:
        found = [self._segment(own, given[n] if given else None) for n, own in enumerate(images)]
        return found if given else [own.only(own.scores >= wanted.threshold) for own in found]

    def _segment(self, pixels: NDArray[np.uint8], seeds: Points | None) -> Found:
        output = self.net.segment(self._on_device(pixels))
        self.check_finite(output)
        chances, mpp = output.cpu().numpy(), self.config.mpp
        inside = 1 - chances[..., 0]
        centres = outlines.find_centres(inside, mpp) if seeds is None else seeds
        rays = outlines.trace(inside, centres, mpp)
        votes = outlines.mean_inside(chances, centres, rays)[:, 1:] + 1e-12
        scores = votes.sum(axis=1)
        stains = outlines.stain_densities(pixels, centres, rays)
        return Found(centres, scores, votes / scores[:, None], None, rays, stains)
