"""Trains the shipped pixel-size estimator on randomly rescaled crops of the sets in data/.

python recipes/pixel_size.py models/pixel-size.safetensors
"""

import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageFilter

from pathcli.cli.display import showing_progress
from pathcli.datasets.augment import degrade, restain
from pathcli.datasets.layouts import find_layout
from pathcli.datasets.regions import find_regions
from pathcli.datasets.source import Source
from pathcli.nets.pixel_size import CROP_PX, PixelSizeNet, laplace_loss
from pathcli.runtime.allocator import keep_freed_memory
from pathcli.training.loop import Task, Trainer
from pathcli.training.recipe import Recipe

# Each set's µm/px, and its share of the crops.
SETS = {
    "ocelot": (0.5, 0.45),
    "monuseg": (0.25, 0.2),
    "brca-m2c": (0.5, 0.15),
    "consep-40x": (0.25, 0.08),
    "crchisto": (0.5, 0.06),
    "glas": (0.62, 0.06),
}
# Shares of the crops, and the log2 of µm/px that they reach: most lie where nuclei can be found.
SHARES, OCTAVES = (0, 0.08, 0.85, 1), (-3.3, -2.6, 0.8, 4)


def training_images(name):
    """Without the patients of prcc-fields, on which the estimate is checked."""
    if name == "glas":
        return [r.image for r in find_regions(Source(path="data/glas"), []) if r.split == "train"]
    unseen = {region.patient for region in find_regions(Source(path="data/prcc-fields"), [])}
    images = find_layout(Path("data", name)).images["train"]
    return [path for path in images if not any(patient in path.name for patient in unseen)]


class Rescaled(Task):
    recipe, steps = Recipe(batch_size=24, learning_rate=3e-3), 16000

    def __init__(self):
        self.sets = [
            (mpp, [Image.open(path).convert("RGB") for path in training_images(name)])
            for name, (mpp, _) in SETS.items()
        ]

    def __getitem__(self, step):
        rng = np.random.default_rng(step)
        truths = np.interp(rng.random(self.recipe.batch_size), SHARES, OCTAVES)
        crops = np.stack([self.crop(2**truth, rng) for truth in truths])
        return torch.from_numpy(crops), torch.from_numpy(truths).float()

    def crop(self, wanted, rng):
        mpp, images = self.sets[rng.choice(len(SETS), p=[share for _, share in SETS.values()])]
        image, factor = images[rng.integers(len(images))], wanted / mpp
        # A coarse crop must be filled by mirroring; others are too, or mirroring would mean coarse.
        side = CROP_PX if rng.random() < 0.8 else rng.uniform(24, CROP_PX)
        size = np.minimum(image.size, side * factor)
        start = rng.uniform(0, image.size - size)
        # Programs shrink pictures with different filters, some of which alias.
        resample = rng.choice([Image.BICUBIC, Image.LANCZOS, Image.BILINEAR, Image.BOX])
        box, scaled = (*start, *(start + size)), tuple((size / factor).round().astype(int))
        crop = image.resize(scaled, resample if factor > 1 else Image.BICUBIC, box)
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
        pixels = np.rot90(np.pad(pixels, [*missing, (0, 0)], "symmetric"), rng.integers(4))
        return pixels[:: rng.choice([-1, 1])]

    def losses(self, net, batch, step):
        return {"size": laplace_loss(*net(batch[0]), batch[1])}

    def fingerprint(self):
        return str([len(images) for _, images in self.sets])


if __name__ == "__main__":
    keep_freed_memory()
    torch.manual_seed(0)
    out = Path(sys.argv[1])
    trainer = Trainer(PixelSizeNet(), Rescaled(), out.with_suffix(".checkpoint.pt"))
    with showing_progress(quiet=False) as progress:
        safetensors.torch.save_file(trainer.run(progress).state_dict(), out)
    trainer.checkpoint.unlink()
