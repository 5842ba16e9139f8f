"""The batches of a training run. Batch k depends on the seed and k alone, so a run can resume."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from pathcli.errors import InputError
from pathcli.nuclei.table import Points, points_of
from pathcli.slides.slide import open_slide
from pathcli.slides.view import View
from pathcli.training.augment import random_crop
from pathcli.training.examples import Example, allowed_classes
from pathcli.training.recipe import Recipe

MAX_IMAGE_PIXELS = 100_000_000  # at the model's scale; 25 mm² at 0.5 µm/px


class Scaled(NamedTuple):
    """An example at the model's pixel size."""

    image: Image.Image
    points: Points
    allowed: NDArray[np.bool_]
    tumour: NDArray[np.float64]


class Batch(NamedTuple):
    """The labels of all images end to end, so that a batch crosses processes as few tensors."""

    images: Tensor
    points: Tensor
    allowed: Tensor
    tumour: Tensor
    counts: list[int]


class Crops(Dataset[Batch]):
    def __init__(self, recipe: Recipe, sets: Sequence[Sequence[Example]]) -> None:
        self.recipe = recipe
        self.examples: list[Scaled] = []
        chances = []
        for source, examples in zip(recipe.data, sets, strict=True):
            scaled = [_rescale(example, recipe) for example in examples]
            areas = np.array([one.image.width * one.image.height for one in scaled])
            # Crowded images teach more, but an empty one still has its say.
            worth = np.sqrt(areas * ([len(one.points) for one in scaled] + areas / 5000))
            self.examples += scaled
            chances.append((source.weight or 1) * worth / worth.sum())
        self.chances = np.concatenate(chances) / np.concatenate(chances).sum()

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.recipe.seed, step])
        images, points, allowed, tumour = [], [], [], []
        for index in rng.choice(len(self.examples), self.recipe.batch_size, p=self.chances):
            example = self.examples[index]
            pixels, moved, visible = random_crop(
                example.image, example.points, self.recipe.crop_px, rng
            )
            images.append(pixels)
            points.append(moved[visible])
            allowed.append(example.allowed[visible])
            tumour.append(example.tumour[visible])
        return Batch(
            torch.from_numpy(np.stack(images)),
            torch.from_numpy(np.concatenate(points)).float(),
            torch.from_numpy(np.concatenate(allowed)),
            torch.from_numpy(np.concatenate(tumour)).float(),
            [len(own) for own in points],
        )

    def class_weights(self) -> Tensor:
        """Rare classes weigh more, by the square root of their rarity in the crops; mean 1."""
        seen = np.zeros(len(self.recipe.classes))
        for chance, example in zip(self.chances, self.examples, strict=True):
            certain = example.allowed[example.allowed.sum(axis=1) == 1]
            seen += chance * certain.sum(axis=0) / (example.image.width * example.image.height)
        share = np.maximum(seen / (seen.sum() or 1), 0.01)
        return torch.tensor(share**-0.5 * share.sum() / np.sqrt(share).sum()).float()

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            for part in example:
                digest.update(part.tobytes())
        return digest.hexdigest()


def _rescale(example: Example, recipe: Recipe) -> Scaled:
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, recipe.mpp)
        if view.width * view.height > MAX_IMAGE_PIXELS:
            raise InputError(
                f"{example.image} is too large to train on (the limit is {MAX_IMAGE_PIXELS:,} "
                "pixels at the model's scale); export regions in which every nucleus is labelled"
            )
        return Scaled(
            Image.fromarray(view.whole()),
            points_of(example.nuclei) / view.scale,
            allowed_classes(example.nuclei, recipe.classes, example.labels),
            example.nuclei["tumour"].to_numpy(float),
        )
