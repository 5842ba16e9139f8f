"""PGT as a predictor: a point, a class, a tumour probability and an outline for each nucleus."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NegativeFloat, PositiveFloat

from pathcli.inference.model import LoadPart, ModelConfig
from pathcli.inference.predictor import Found, Predictor, Wanted
from pathcli.nets.pgt import int8
from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.model import PGT
from pathcli.nuclei import outlines
from pathcli.nuclei.table import Points

OWN_NUCLEUS_UM = 3.0  # a proposal this near a given point is the same nucleus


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


@dataclass(frozen=True)
class PGTModel(Predictor):
    config: PGTModelConfig
    net: PGT

    description = "a PGT"
    margin_um = 8.0

    @classmethod
    def untrained(cls, fields: dict[str, Any], load_part: LoadPart) -> Self:
        config = PGTModelConfig.model_validate(fields)
        net = PGT(config.network, len(config.classes))
        if strange := set(config.input_ranges) - set(int8.dense_layers(net).values()):
            raise ValueError(f"it has no dense layer {strange.pop()}")
        return cls(config, net)

    @property
    def size_step_px(self) -> int:
        return self.config.network.size_step_px

    @property
    def draws_outlines(self) -> bool:
        return self.net.outliner is not None

    @cached_property
    def optimised(self) -> Self:
        if self.device.type == "cpu" and self.config.input_ranges and int8.is_available():
            return replace(self, net=int8.quantised(self.net, self.config.input_ranges))
        return self

    def nothing(self, wanted: Wanted) -> Found:
        tumour = np.empty(0) if self.config.predicts_tumour else None
        return super().nothing(wanted)._replace(tumour=tumour)

    @torch.inference_mode()
    def predict(
        self, images: NDArray[np.uint8], given: Sequence[Points] | None, wanted: Wanted
    ) -> list[Found]:
        net, config = self.net, self.config
        features = net.encode(self._on_device(images))
        queries = net.propose(features)
        # The proposals stay as context, so a nucleus's type hardly depends on the others given.
        for index, own in enumerate(given or ()):
            points = torch.from_numpy(own).to(queries[index])
            others = (torch.cdist(queries[index], points) > OWN_NUCLEUS_UM / config.mpp).all(dim=1)
            queries[index] = torch.cat([points, queries[index][others]])
        out = net.decode(features, queries)[-1]
        offsets = out.points.new_tensor([config.class_offsets.get(k, 0) for k in config.classes])
        columns = (
            out.points.double(),
            out.nucleus_logits.sigmoid(),
            (out.class_logits + offsets).softmax(dim=-1),
            (out.tumour_logits + config.tumour_offset).sigmoid(),
        )
        self.check_finite(features.centre_logits, *columns)
        arrays = [column.cpu().numpy() for column in columns[: 3 + config.predicts_tumour]]

        def of_image(index: int) -> Found:
            found = Found(*(x[index, : len(queries[index])] for x in arrays))
            if given:  # they stay where they were given, and their outlines go round that
                rows = np.arange(len(given[index]))
                found = found.only(rows)._replace(points=given[index])
            else:
                found = found.only(rows := np.flatnonzero(found.scores >= wanted.threshold))
            if not wanted.outlines:
                return found
            points = torch.from_numpy(found.points).to(out.points)
            self.check_finite(
                lengths := net.outline(features, index, out.queries[index, rows], points)
            )
            shortest = outlines.SHORTEST_UM / config.mpp
            rays = outlines.parted(lengths.cpu().numpy(), found.points, shortest)
            stains = outlines.stain_densities(images[index], found.points, rays)
            return found._replace(rays=rays, stains=stains)

        return [of_image(index) for index in range(len(images))]
