"""Micro-Net learns from crops and the masks of their nuclei."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from pathcli.datasets.augment import Crop
from pathcli.datasets.crops import Crops
from pathcli.datasets.examples import Example
from pathcli.datasets.masks import Masks
from pathcli.nets.micronet import WINDOW_PX, MicroNet, pixel_loss
from pathcli.nuclei.outlines import ERODED_UM, erode
from pathcli.training.loop import Batch, Task
from pathcli.training.recipe import MicroNetRecipe

GAP_UM = 1.0  # background this near two nuclei is a gap
GAP_WEIGHT = 3.0


class MicroNetTask(Task[MicroNet]):
    def __init__(self, recipe: MicroNetRecipe, crops: Crops, examples: Sequence[Example]) -> None:
        self.recipe, self.steps, self._crops = recipe, recipe.steps, crops
        self._masks = Masks(crops, dict(enumerate(examples)))
        pixels = sum(one.image.width * one.image.height for one in crops.examples)
        self._epoch_steps = pixels / (recipe.batch_size * WINDOW_PX**2)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.recipe.seed, step])
        drawn = self._crops.draw(self.recipe.batch_size, WINDOW_PX, rng)
        samples = [(crop.pixels, *self._targets(index, crop)) for index, crop in drawn]
        return tuple(torch.from_numpy(np.stack(field)) for field in zip(*samples, strict=True))

    def losses(self, net: MicroNet, batch: Batch, step: int) -> dict[str, Tensor]:
        images, *targets = batch
        main, *auxiliary = (pixel_loss(logits, *targets) for logits in net(images))
        epoch = 1 + step // self._epoch_steps
        return {"main": main, "auxiliary": torch.stack(auxiliary).sum() / epoch}

    def fingerprint(self) -> str:
        return self._masks.fingerprint()

    def _targets(self, index: int, crop: Crop) -> tuple[NDArray[np.generic], ...]:
        """Masks are eroded at 40x whatever the model's scale, so an edge pixel is partly inside."""
        example = self._crops.examples[index]
        fine = max(1, round(self.recipe.mpp / ERODED_UM))
        moved = self._masks.under(index, crop, fine)
        cells = [np.s_[y::fine, x::fine] for y in range(fine) for x in range(fine)]
        eroded = erode(moved)
        inside = np.array([eroded[cell] for cell in cells], np.float32).mean(axis=0)
        instances = np.max([moved[cell] for cell in cells], axis=0)

        reach = 2 * round(GAP_UM / self.recipe.mpp) + 1
        highest = ndimage.maximum_filter(instances, reach)
        lowest = ndimage.minimum_filter(np.where(instances, instances, highest.max()), reach)
        weights = 1 + GAP_WEIGHT * (lowest < highest) * (1 - inside)
        allowed = np.insert(example.allowed, 0, True, axis=0).T[:, instances]
        return inside, allowed, weights.astype(np.float32)
