"""i-ViT learns from windows of labelled regions, and its patch CNN from labelled nuclei."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from pathcli.datasets.augment import Random, degrade, restain
from pathcli.datasets.crops import Crops
from pathcli.evaluation.fields import Field, balanced_weights
from pathcli.inference.windows import window_tokens
from pathcli.nets.ivit import PATCH_FEATURES, PATCH_PX, IViT, PatchCNN, Tokens
from pathcli.nuclei.patches import cut_patches
from pathcli.nuclei.table import points_of
from pathcli.nuclei.tokens import FARTHEST_UM, resized
from pathcli.training.loop import Batch, Task
from pathcli.training.recipe import IViTRecipe

COLOUR_STEPS = 16
COLOUR_GRID = np.mgrid[:256:17, :256:17, :256:17].reshape(3, -1)[::-1].T.astype(np.uint8)
PRETRAINING_CROPS, PRETRAINING_CROP_PX, PATCHES_PER_CROP = 4, 256, 24


class RegionTask(Task[IViT]):
    recipe: IViTRecipe
    suits_bfloat16_cpu = False

    def __init__(self, recipe: IViTRecipe, fields: Sequence[Field]) -> None:
        self.recipe, self.steps, self._fields = recipe, recipe.steps, fields
        self._chances = balanced_weights(fields)

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.recipe.seed, step])
        drawn = rng.choice(len(self._fields), self.recipe.batch_size, p=self._chances)
        windows = [self._window(self._fields[index], rng) for index in drawn]
        labels = torch.tensor([self._fields[index].label for index in drawn])
        return (labels, *(pad_sequence(list(part), True) for part in zip(*windows, strict=True)))

    def losses(self, net: IViT, batch: Batch, step: int) -> dict[str, Tensor]:
        labels, *tokens = batch
        return {"label": F.cross_entropy(net(Tokens(*tokens))[0], labels, label_smoothing=0.1)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for field in self._fields:
            digest.update(
                f"{field.digest}{field.label}".encode() + field.chosen.to_numpy().tobytes()
            )
        return digest.hexdigest()

    def learning_rate(self, parameter_name: str) -> float:
        of_patches = parameter_name.startswith(("cnn.", "from_patch."))
        return (of_patches and self.recipe.patch_learning_rate) or self.recipe.learning_rate

    def _window(self, field: Field, rng: Random) -> Tokens:
        """Around a random nucleus, of any size that a region may be cut into."""
        recipe, selection, points = self.recipe, self.recipe.selection, points_of(field.chosen)
        factor = math.exp(rng.normal(0, recipe.scale_change))
        sides = rng.uniform(0.5, 1, 2) * selection.window_um / factor
        start = rng.choice(points) - rng.uniform(0, sides)
        start = np.maximum(np.minimum(start, points.max(axis=0) - sides), points.min(axis=0))
        rows = np.flatnonzero((np.abs(points - start - sides / 2) <= sides / 2 + 1e-6).all(axis=1))
        with field.view(recipe.mpp) as view:
            chosen = resized(field.chosen.iloc[rows[: selection.top]], factor)
            tokens = window_tokens(view.stretched(factor), chosen, selection)

        patches, positions = tokens.patches.numpy(), tokens.positions.clone()
        patches = vary_patches(patches, rng, recipe.stain_change)
        for axis in np.flatnonzero(rng.random(2) < 0.5).tolist():
            patches = np.flip(patches, 2 - axis)
            positions[:, axis] = positions[:, axis].max() - positions[:, axis]
        if rng.random() < 0.5:
            patches, positions = patches.swapaxes(1, 2), positions.flip(1)
        return tokens._replace(patches=torch.from_numpy(patches.copy()), positions=positions)


def vary_patches(patches: NDArray[np.uint8], rng: Random, strength: float) -> NDArray[np.uint8]:
    """The same change of stain and sharpness for all of a window's patches."""
    strip = Image.fromarray(patches.reshape(-1, PATCH_PX, 3))
    # Restaining a table of colours, not each pixel, is several times faster.
    table = restain(COLOUR_GRID, rng, strength).astype(np.float32) / 255
    strip = strip.filter(ImageFilter.Color3DLUT(COLOUR_STEPS, table))
    if rng.random() < 0.3:  # as if scanned at 20x
        strip = strip.reduce(2).resize(strip.size, Image.Resampling.BILINEAR)
    return np.asarray(degrade(strip, rng)).reshape(patches.shape)


class PatchTask(Task[nn.Module]):
    """From its patch: a nucleus's class, whether it is a tumour cell's, and how crowded it is."""

    recipe: IViTRecipe

    def __init__(self, recipe: IViTRecipe, steps: int, crops: Crops) -> None:
        self.recipe, self.steps, self._crops = recipe, steps, crops

    def network(self, cnn: PatchCNN) -> nn.Module:
        return nn.Sequential(cnn, nn.Linear(PATCH_FEATURES, 3 + len(self._crops.class_weights())))

    def __getitem__(self, step: int) -> Batch:
        rng, side, samples = (
            np.random.default_rng([self.recipe.seed, step]),
            PRETRAINING_CROP_PX,
            [],
        )
        for index, crop in self._crops.draw(PRETRAINING_CROPS, side, rng):
            example, inset = self._crops.examples[index], np.abs(crop.points - side / 2).max(axis=1)
            whole = np.flatnonzero(crop.visible & (inset < (side - PATCH_PX) / 2))
            rows = rng.permutation(whole)[:PATCHES_PER_CROP]
            spacings = KDTree(crop.points).query(crop.points[rows], [2, 4])[0] * self.recipe.mpp
            patches = cut_patches(restain(crop.pixels, rng), crop.points[rows])
            crowding = np.log(spacings.clip(1, FARTHEST_UM) / 10)
            samples.append((patches, example.allowed[rows], example.tumour[rows], crowding))
        return tuple(torch.from_numpy(np.concatenate(part)) for part in zip(*samples, strict=True))

    def losses(self, net: nn.Module, batch: Batch, step: int) -> dict[str, Tensor]:
        patches, allowed, tumour, crowding = batch
        spacings, is_tumour, classes = net(patches).float().split([2, 1, allowed.shape[1]], dim=1)
        known, log_p = tumour.isfinite(), classes.log_softmax(dim=1)
        terms = {
            "class": -log_p.masked_fill(~allowed, -math.inf).logsumexp(dim=1).sum(),
            "tumour": F.binary_cross_entropy_with_logits(
                is_tumour[known, 0], tumour[known].float(), reduction="sum"
            ),
            "spacing": (spacings - crowding.float()).abs().sum(),
        }
        return {name: term / max(len(patches), PATCHES_PER_CROP) for name, term in terms.items()}

    def fingerprint(self) -> str:
        return self._crops.fingerprint()
