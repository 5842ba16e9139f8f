"""PGT learns from crops and the points in them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathcli.datasets.augment import Random, random_crop
from pathcli.datasets.copy_paste import copy_paste, neighbour_disagreement
from pathcli.datasets.crops import Crops
from pathcli.datasets.examples import Example, has_outlines
from pathcli.datasets.masks import Masks
from pathcli.errors import ModelError, first_line
from pathcli.nets.pgt.consistency import Teacher
from pathcli.nets.pgt.int8 import measure_ranges
from pathcli.nets.pgt.loss import Truth, pgt_losses
from pathcli.nets.pgt.model import PGT
from pathcli.nets.pgt.outline import MASK_ZOOM
from pathcli.training.loop import Batch, Task
from pathcli.training.recipe import PGTRecipe

TYPICAL_BATCHES = 32
OUTLINE_RATE = 3


class PGTTask(Task[PGT]):
    recipe: PGTRecipe

    def __init__(self, recipe: PGTRecipe, crops: Crops, examples: Sequence[Example]) -> None:
        self.recipe, self.steps, self._crops = recipe, recipe.steps.total, crops
        self._class_weights = crops.class_weights()
        self._masks = Masks(crops, {n: e for n, e in enumerate(examples) if teaches_outlines(e)})
        self._average: PGT | None = None

    def __getitem__(self, step: int) -> Batch:
        """The labels of all images end to end, so that a batch crosses processes as few tensors."""
        rng = np.random.default_rng([self.recipe.seed, step])
        drawn = self._crops.pick(self.recipe.batch_size, rng)
        samples = [self._sample(index, rng) for index in drawn]
        images, sharp, masks, *labels = zip(*samples, strict=True)
        return (
            *(torch.from_numpy(np.stack(field)) for field in (images, sharp, masks)),
            torch.tensor([len(points) for points in labels[0]]),
            self._class_weights,
            *(torch.from_numpy(np.concatenate(field)) for field in labels),
        )

    def _sample(self, index: int, rng: Random) -> tuple[NDArray[np.generic], ...]:
        recipe, (image, points, allowed, tumour) = self.recipe, self._crops.examples[index]
        count = round(recipe.grafts * len(points))
        image, places, copied = copy_paste(image, points, allowed, count, recipe.mpp, rng)
        everywhere, blur_px = np.concatenate([points, places]), recipe.blur_um / recipe.mpp
        crop = random_crop(image, everywhere, recipe.crop_px, rng, blur_px)
        rows = np.concatenate([np.arange(len(points)), copied])[crop.visible]
        instances = np.zeros(len(everywhere), np.int32)  # a pasted nucleus has no outline
        mask = np.zeros((MASK_ZOOM * recipe.crop_px,) * 2, np.int32)
        if index in self._masks:
            instances[: len(points)] = 1 + np.arange(len(points))
            mask = self._masks.under(index, crop, MASK_ZOOM)
        points = crop.points[crop.visible].astype(np.float32)
        weights = 1 + recipe.odd_weight * neighbour_disagreement(points * recipe.mpp, allowed[rows])
        floats = np.array([tumour[rows], weights], np.float32)
        return (
            crop.pixels,
            crop.sharp,
            mask,
            points,
            allowed[rows],
            *floats,
            instances[crop.visible],
        )

    def typical_images(self) -> Iterator[Tensor]:
        """Batches from which to measure the network's activations."""
        return (self[step][0] for step in range(min(self.steps, TYPICAL_BATCHES)))

    def losses(self, net: PGT, batch: Batch, step: int) -> dict[str, Tensor]:
        images, sharp, masks, counts, class_weights, *labels = batch
        by_image = zip(*(field.split(counts.tolist()) for field in labels), strict=True)
        truths = [Truth(*own) for own in by_image]
        teacher = None
        if self._average and step >= (1 - self.recipe.steadying) * self.steps:
            teacher = Teacher(self._average, sharp)
        return pgt_losses(net, images, masks, truths, class_weights, self.recipe.mpp, teacher)

    def measure(self, net: PGT) -> dict[str, Any]:
        return {"input_ranges": measure_ranges(net, self.typical_images())}

    def fingerprint(self) -> str:
        return self._masks.fingerprint()

    def enter(self, step: int, *nets: PGT) -> str:
        phase, self._average = self.recipe.steps.phase_at(step), nets[-1]
        for net in nets:
            net.prompted = phase != "pretune"
            net.backbone.requires_grad_(net.training and phase != "prompt")
        return phase

    def learning_rate(self, parameter_name: str) -> float:
        if parameter_name.startswith("outliner."):  # it often starts from nothing
            return OUTLINE_RATE * self.recipe.learning_rate
        in_backbone = parameter_name.startswith("backbone.")
        return self.recipe.backbone_learning_rate if in_backbone else self.recipe.learning_rate


def teaches_outlines(example: Example) -> bool:
    return bool(len(example.nuclei)) and has_outlines(example)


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
