"""The pixel-size estimator learns from randomly rescaled crops, and needs no labels."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from PIL.Image import Resampling
from torch import Tensor

from pathcli.datasets.augment import Random, degrade, restain
from pathcli.datasets.layouts import UNSPLIT, find_layout
from pathcli.datasets.regions import find_regions
from pathcli.datasets.source import Source
from pathcli.errors import InputError
from pathcli.nets.pixel_size import CROP_PX, PixelSizeNet, laplace_loss
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import pixel_size
from pathcli.slides.slide import MAX_HELD_PIXELS
from pathcli.training.loop import Batch, Task
from pathcli.training.recipe import PixelSizeRecipe

# Shares of the crops, and the log2 of µm/px that they reach: most lie where nuclei can be found.
SHARES, OCTAVES = (0, 0.08, 0.85, 1), (-3.3, -2.6, 0.8, 4)
# Programs shrink pictures with different filters, some of which alias.
FILTERS = (Resampling.BICUBIC, Resampling.LANCZOS, Resampling.BILINEAR, Resampling.BOX)

Picture = tuple[Image.Image, float]  # and its µm/px


class PixelSizeTask(Task[PixelSizeNet]):
    def __init__(self, recipe: PixelSizeRecipe) -> None:
        self.recipe, self.steps = recipe, recipe.steps
        self._sets = [_load(source, recipe.leave_out) for source in recipe.data]
        weights = np.array([source.weight or 1 for source in recipe.data])
        self._shares = weights / weights.sum()

    def __getitem__(self, step: int) -> Batch:
        rng, crops = np.random.default_rng([step, self.recipe.seed]), []
        truths = np.interp(rng.random(self.recipe.batch_size), SHARES, OCTAVES)
        for truth in truths:
            pictures = self._sets[rng.choice(len(self._sets), p=self._shares)]
            image, mpp = pictures[rng.integers(len(pictures))]
            crops.append(_crop(image, 2**truth / mpp, rng))
        return torch.from_numpy(np.stack(crops)), torch.from_numpy(truths).float()

    def losses(self, net: PixelSizeNet, batch: Batch, step: int) -> dict[str, Tensor]:
        readings, precisions = net(batch[0])
        return {"size": laplace_loss(readings, precisions, batch[1])}

    def fingerprint(self) -> str:
        parts = (hashlib.sha256(image.tobytes()).digest() for own in self._sets for image, _ in own)
        return hashlib.sha256(b"".join(parts)).hexdigest()


def _load(source: Source, leave_out: list[str]) -> list[Picture]:
    root, splits, pictures = Path(source.path), ("train", UNSPLIT), []
    if (root / "labels.csv").is_file():
        listed = [(own.image, own.mpp) for own in find_regions(source, []) if own.split in splits]
    else:
        images = find_layout(root).images
        listed = [(path, source.mpp) for split in splits for path in images.get(split, ())]
    for path, mpp in listed:
        if not any(name in path.name for name in leave_out):
            with open_slide(path) as slide:
                if slide.size[0] * slide.size[1] > MAX_HELD_PIXELS:
                    raise InputError(f"{path} is too large to hold in memory; cut fields from it")
                size = pixel_size(slide, mpp, in_batch=True)
                pictures.append((slide.read((0, 0), 0, slide.size), size.mpp))
    if not pictures:
        raise InputError(f"{root} has no training images; check its splits, and leave_out")
    return pictures


def _crop(image: Image.Image, shrink: float, rng: Random) -> NDArray[np.uint8]:
    # A coarse crop must be filled by mirroring; others are too, or mirroring would mean coarse.
    side = CROP_PX if rng.random() < 0.8 else rng.uniform(24, CROP_PX)
    size = np.minimum(image.size, side * shrink)
    left, top = rng.uniform(0, image.size - size)
    resample, box = FILTERS[rng.choice(len(FILTERS))], (left, top, left + size[0], top + size[1])
    scaled = (size / shrink).round().astype(int).clip(1).tolist()
    crop = image.resize(scaled, resample if shrink > 1 else Resampling.BICUBIC, box)
    if rng.random() < 0.2:  # scanners differ in focus and in sharpening
        crop = crop.filter(ImageFilter.UnsharpMask(rng.uniform(0.7, 2), 100, 0))
    elif rng.random() < 0.15:
        crop = crop.filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 1.2)))
    pixels = np.asarray(crop)
    if rng.random() < 0.8:
        pixels = restain(pixels, rng)
    if rng.random() < 0.2:
        pixels = (pixels + rng.normal(0, rng.uniform(0, 4), pixels.shape)).clip(0, 255)
    pixels = np.asarray(degrade(Image.fromarray(pixels.astype(np.uint8)), rng))
    missing = [(0, CROP_PX - side) for side in pixels.shape[:2]]
    pixels = np.rot90(np.pad(pixels, [*missing, (0, 0)], "symmetric"), int(rng.integers(4)))
    return pixels[:: rng.choice([-1, 1])]
