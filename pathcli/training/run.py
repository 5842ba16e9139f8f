"""Training a model, from data folders to a model folder."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from pathcli.errors import UsageError
from pathcli.inference.devices import choose_device
from pathcli.inference.loading import ARCHITECTURES
from pathcli.runtime.files import PathLike, as_paths
from pathcli.runtime.progress import Progress, no_progress
from pathcli.runtime.threads import network_threads
from pathcli.training.model_folder import check_free
from pathcli.training.nucleus_models import train_micronet, train_pgt
from pathcli.training.pixel_size import train_pixel_size
from pathcli.training.recipe import (
    IViTRecipe,
    MicroNetRecipe,
    PGTRecipe,
    PixelSizeRecipe,
    make_recipe,
)


def train(
    architecture: str,
    data: PathLike | Sequence[PathLike] = (),
    *,
    out: PathLike,
    recipe: PathLike | None = None,
    init: PathLike | None = None,
    nuclei_model: PathLike | None = None,
    mpp: float | Sequence[float] = (),
    rename: Mapping[str, str] | None = None,
    type_names: Sequence[str] = (),
    steps: int | None = None,
    seed: int | None = None,
    unchecked: bool = False,
    device: str = "auto",
    progress: Progress = no_progress,
    on_note: Callable[[str], object] = str,
) -> dict[str, Any]:
    """Train a model into the folder `out`, resuming an unfinished run there.

    The arguments are those of `pathcli train`. Returns what `pathcli train --json` prints.
    `on_note` hears, before training starts, what the user should know about the data.
    """
    if architecture not in ARCHITECTURES:
        raise UsageError(
            f"there is no architecture '{architecture}' to train; "
            "use pgt, micronet, ivit or pixel-size"
        )
    if nuclei_model and architecture != "ivit":
        raise UsageError("--nuclei-model goes with ivit alone")
    folder, target = Path(out), choose_device(device)
    check_free(folder)
    torch.set_num_threads(network_threads())
    sources = _sources(data, mpp, {"rename": rename or {}, "type_names": list(type_names)})
    changes = {
        "data": sources or None,
        "init": str(init) if init else None,
        "nuclei_model": str(nuclei_model) if nuclei_model else None,
        "seed": seed,
        "unchecked": unchecked or None,
    }
    wishes = Path(recipe) if recipe else None, changes, steps
    if architecture == "pgt":
        return train_pgt(make_recipe(PGTRecipe, *wishes), folder, target, progress)
    if architecture == "micronet":
        return train_micronet(make_recipe(MicroNetRecipe, *wishes), folder, target, progress)
    if architecture == "pixel-size":
        return train_pixel_size(make_recipe(PixelSizeRecipe, *wishes), folder, target, progress)

    from pathcli.training.region_models import train_ivit  # imports scikit-learn

    return train_ivit(make_recipe(IViTRecipe, *wishes), folder, target, progress, on_note)


def _sources(
    data: PathLike | Sequence[PathLike], mpp: float | Sequence[float], shared: dict[str, Any]
) -> list[dict[str, Any]]:
    paths = as_paths(data)
    sizes: list[float | None] = list(mpp) if isinstance(mpp, Sequence) else [mpp]
    if not paths and (sizes or any(shared.values())):
        raise UsageError(
            "--mpp, --rename and --type-names go with data folders; a recipe has its own"
        )
    if len(sizes) not in (0, 1, len(paths)):
        raise UsageError(f"give --mpp once, or once for each of the {len(paths)} data folders")
    return [
        {"path": str(p), "mpp": size, **shared} for p, size in zip(paths, cycle(sizes or [None]))
    ]
