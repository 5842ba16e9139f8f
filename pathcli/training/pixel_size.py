"""Training the pixel-size estimator, from sets of images to a model folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pathcli import __version__
from pathcli.inference.pixel_size import PixelSizeConfig, PixelSizeModel
from pathcli.nets.pixel_size import PixelSizeNet
from pathcli.runtime.progress import Progress
from pathcli.training.card import LIMITS, TERMS
from pathcli.training.loop import Trainer
from pathcli.training.model_folder import CHECKPOINT, finish, load_parent, write_history
from pathcli.training.recipe import PixelSizeRecipe
from pathcli.training.tasks.pixel_size import PixelSizeTask


def train_pixel_size(
    recipe: PixelSizeRecipe, folder: Path, device: torch.device, progress: Progress
) -> dict[str, Any]:
    task = PixelSizeTask(recipe)
    torch.manual_seed(recipe.seed)
    model = load_parent(recipe, PixelSizeModel) or PixelSizeModel(PixelSizeConfig(), PixelSizeNet())
    trainer = Trainer(model.net.to(device), task, folder / CHECKPOINT)
    net = trainer.run(progress, report=lambda: write_history(folder, trainer.history))
    card = (
        f"# A pixel-size estimator\n\nTrained by pathcli {__version__} for {task.steps:,} steps; "
        f"see `recipe.toml`. It has not been scored.\n\n{TERMS}\n\n{LIMITS}\n"
    )
    result = finish(folder, replace(model, net=net), recipe, card, trainer.history, {})
    return result | {"threshold": None}
