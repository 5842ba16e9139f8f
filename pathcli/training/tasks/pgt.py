"""PGT learns from crops and the points in them."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathcli.datasets.augment import Random, random_crop
from pathcli.datasets.copy_paste import copy_paste, neighbour_disagreement
from pathcli.datasets.crops import Crops, Scaled
from pathcli.errors import ModelError, first_line
from pathcli.nets.pgt.int8 import measure_ranges
from pathcli.nets.pgt.loss import Truth, pgt_losses
from pathcli.nets.pgt.model import PGT
from pathcli.training.loop import Batch, Task
from pathcli.training.recipe import PGTRecipe

TYPICAL_BATCHES = 32


class PGTTask(Task[PGT]):
    recipe: PGTRecipe

    def __init__(self, recipe: PGTRecipe, crops: Crops) -> None:
        self.recipe, self.steps, self._crops = recipe, recipe.steps.total, crops
        self._class_weights = crops.class_weights()
        self._average: PGT | None = None

    def __getitem__(self, step: int) -> Batch:
        """The labels of all images end to end, so that a batch crosses processes as few tensors."""
        rng = np.random.default_rng([self.recipe.seed, step])
        drawn = [self._crops.examples[i] for i in self._crops.pick(self.recipe.batch_size, rng)]
        samples = [self._sample(example, rng) for example in drawn]
        images, *labels = zip(*samples, strict=True)
        return (
            torch.from_numpy(np.stack(images)),
            torch.tensor([len(points) for points in labels[0]]),
            self._class_weights,
            *(torch.from_numpy(np.concatenate(field)) for field in labels),
        )

    def _sample(self, example: Scaled, rng: Random) -> tuple[NDArray[np.generic], ...]:
        recipe, (image, points, allowed, tumour) = self.recipe, example
        count = round(recipe.grafts * len(points))
        image, places, copied = copy_paste(image, points, allowed, count, recipe.mpp, rng)
        crop = random_crop(image, np.concatenate([points, places]), recipe.crop_px, rng)
        rows = np.concatenate([np.arange(len(points)), copied])[crop.visible]
        points = crop.points[crop.visible].astype(np.float32)
        weights = 1 + recipe.odd_weight * neighbour_disagreement(points * recipe.mpp, allowed[rows])
        return crop.pixels, points, allowed[rows], *np.array([tumour[rows], weights], np.float32)

    def typical_images(self) -> Iterator[Tensor]:
        """Batches from which to measure the network's activations."""
        return (self[step][0] for step in range(min(self.steps, TYPICAL_BATCHES)))

    def losses(self, net: PGT, batch: Batch, step: int) -> dict[str, Tensor]:
        images, counts, class_weights, *labels = batch
        by_image = zip(*(field.split(counts.tolist()) for field in labels), strict=True)
        truths = [Truth(*own) for own in by_image]
        teacher = self._average if step >= (1 - self.recipe.steadying) * self.steps else None
        return pgt_losses(net, images, truths, class_weights, self.recipe.mpp, teacher)

    def measure(self, net: PGT) -> dict[str, Any]:
        return {"input_ranges": measure_ranges(net, self.typical_images())}

    def fingerprint(self) -> str:
        return self._crops.fingerprint()

    def enter(self, step: int, *nets: PGT) -> str:
        phase, self._average = self.recipe.steps.phase_at(step), nets[-1]
        for net in nets:
            net.prompted = phase != "pretune"
            net.backbone.requires_grad_(net.training and phase != "prompt")
        return phase

    def learning_rate(self, parameter_name: str) -> float:
        in_backbone = parameter_name.startswith("backbone.")
        return self.recipe.backbone_learning_rate if in_backbone else self.recipe.learning_rate


def load_backbone(net: PGT, name: str) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import timm

    try:
        net.backbone.load_timm(timm.create_model(name, pretrained=True).state_dict())
    except Exception as error:  # from timm, the hub or a backbone of another shape
        raise ModelError(
            f"cannot start from timm's {name} ({first_line(error)}); it is downloaded once and "
            "must fit the network's size. `--init pgt-compact` needs no download"
        ) from error
