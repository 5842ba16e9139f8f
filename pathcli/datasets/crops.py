"""Labelled images at a model's pixel size, from which a task draws its crops."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from pathcli.datasets.augment import Crop, Random, random_crop
from pathcli.datasets.examples import Example, allowed_classes
from pathcli.datasets.source import Source
from pathcli.errors import InputError
from pathcli.nuclei.table import Points, points_of
from pathcli.slides.opening import open_slide
from pathcli.slides.view import View

MAX_IMAGE_PIXELS = 100_000_000  # at the model's scale; 25 mm² at 0.5 µm/px


class Scaled(NamedTuple):
    """An example at the model's pixel size."""

    image: Image.Image
    points: Points
    allowed: NDArray[np.bool_]
    tumour: NDArray[np.float64]


class Crops:
    def __init__(
        self,
        sources: Sequence[Source],
        sets: Sequence[Sequence[Example]],
        classes: Sequence[str],
        mpp: float,
        normalise: Callable[[View], View] | None,
    ) -> None:
        self.examples: list[Scaled] = []
        chances = []
        for source, examples in zip(sources, sets, strict=True):
            scaled = [_rescale(example, classes, mpp, normalise) for example in examples]
            areas = np.array([one.image.width * one.image.height for one in scaled])
            # Crowded images teach more, but an empty one still has its say.
            worth = np.sqrt(areas * ([len(one.points) for one in scaled] + areas / 5000))
            self.examples += scaled
            chances.append((source.weight or 1) * worth / worth.sum())
        self.chances = np.concatenate(chances) / np.concatenate(chances).sum()

    def pick(self, count: int, rng: Random) -> list[int]:
        return rng.choice(len(self.examples), count, p=self.chances).tolist()

    def draw(self, count: int, side: int, rng: Random) -> Iterator[tuple[int, Crop]]:
        """Random crops, each after the number of its example."""
        for index in self.pick(count, rng):
            example = self.examples[index]
            yield index, random_crop(example.image, example.points, side, rng)

    def class_weights(self) -> Tensor:
        """Rare classes weigh more, by the square root of their rarity in the crops; mean 1."""
        seen = np.zeros(self.examples[0].allowed.shape[1])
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


def whole_image(view: View) -> NDArray[np.uint8]:
    if view.width * view.height > MAX_IMAGE_PIXELS:
        raise InputError(
            f"{view.slide.path} is too large to train on (the limit is {MAX_IMAGE_PIXELS:,} "
            "pixels at the model's scale); export the labelled regions as images of their own"
        )
    return view.whole()


def _rescale(
    example: Example, classes: Sequence[str], mpp: float, normalise: Callable[[View], View] | None
) -> Scaled:
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, mpp)
        return Scaled(
            Image.fromarray(whole_image(normalise(view) if normalise else view)),
            points_of(example.nuclei) / view.scale,
            allowed_classes(example.nuclei, classes, example.labels),
            example.nuclei["tumour"].to_numpy(float),
        )
