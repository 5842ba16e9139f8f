"""The interface of every model that turns tiles into nuclei."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathcli.inference.model import Model
from pathcli.nuclei.outlines import RAYS, Floats
from pathcli.nuclei.table import Points


class Found(NamedTuple):
    """N nuclei, in a tile's own pixels. A model leaves out what it cannot tell."""

    points: Points
    scores: Floats
    probabilities: Floats  # (N, classes)
    tumour: Floats | None = None
    rays: Floats | None = None  # (N, RAYS)
    stains: Floats | None = None  # (N, 2)

    def only(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "Found":
        columns: list[Any] = [None if column is None else column[rows] for column in self]
        return Found(*columns)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: column for name, column in self._asdict().items() if column is not None}


class Wanted(NamedTuple):
    """What is asked of a model, so that it spends no time on the rest."""

    threshold: float = 0.0  # the least score of a nucleus that is found, not given
    outlines: bool = False  # only of a model that draws them


class Predictor(Model):
    description = "a model of nuclei, such as pgt-compact"
    margin_um: ClassVar[float]  # of context around a tile, so that its nuclei are seen whole

    @property
    @abstractmethod
    def size_step_px(self) -> int:
        """A tile's sides are multiples of this."""

    @property
    @abstractmethod
    def draws_outlines(self) -> bool: ...

    @abstractmethod
    def predict(
        self, images: NDArray[np.uint8], given: Sequence[Points] | None, wanted: Wanted
    ) -> list[Found]:
        """Each image's nuclei, or a row for each of its given points, in order."""

    def nothing(self, wanted: Wanted) -> Found:
        """No nuclei, with the fields that `predict` fills."""
        found = Found(np.empty((0, 2)), np.empty(0), np.empty((0, len(self.config.classes))))
        if wanted.outlines:
            return found._replace(rays=np.empty((0, RAYS)), stains=np.empty((0, 2)))
        return found

    @cached_property
    def optimised(self) -> Self:
        """What runs on tiles: the same model, in the form that is fastest on its device."""
        return self

    def _on_device(self, images: NDArray[np.uint8]) -> Tensor:
        tensor = torch.from_numpy(images)
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor
