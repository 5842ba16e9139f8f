"""Finding a model by its name, folder or hub id, and loading it."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import safetensors.torch
from pydantic import ValidationError

from pathcli.errors import ModelError, UsageError, describe_invalid, first_line
from pathcli.inference.devices import choose_device
from pathcli.inference.ivit import IViTModel
from pathcli.inference.micronet import MicroNetModel
from pathcli.inference.model import (
    CONFIG,
    FORMAT_VERSION,
    RECIPE,
    WEIGHTS,
    Header,
    Model,
    Part,
    hash_of,
)
from pathcli.inference.pgt import PGTModel
from pathcli.inference.pixel_size import PixelSizeModel
from pathcli.inference.predictor import Predictor
from pathcli.inference.stage import Stage
from pathcli.runtime.files import PathLike

ARCHITECTURES: dict[str, type[Model]] = {
    "pgt": PGTModel,
    "micronet": MicroNetModel,
    "ivit": IViTModel,
    "pixel-size": PixelSizeModel,
}
DEFAULT_MODEL, DEFAULT_OUTLINER, DEFAULT_SUBTYPER = "pgt-compact", "micronet-narrow", "ivit-prcc"
# A wheel holds the models inside the package. In a checkout they lie beside it.
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"

Kind = TypeVar("Kind", bound=Model)


class Location(NamedTuple):
    folder: Path
    source: str  # gives the same model from any current folder, at any time


def load_model(model: PathLike | Model | None = None, device: str = "auto") -> Model:
    """Load a shipped name, a folder or `hf://owner/repo`. A loaded model is returned as it is."""
    if isinstance(model, Model):
        return model
    target = choose_device(device)
    name = DEFAULT_MODEL if model is None else str(model)
    folder, source = locate(name)
    try:
        config_bytes, weights = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
        fields = json.loads(config_bytes)
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(f"model {name} comes from a later release; upgrade pathcli")
        kind = ARCHITECTURES[Header.model_validate(fields).architecture]
        loaded = kind.untrained(fields, partial(_load_part, folder, str(target)))
        loaded.net.load_state_dict(tensors := safetensors.torch.load(weights))
    except ValidationError as error:
        raise ModelError(f"{folder / CONFIG} is not valid: {describe_invalid(error)}") from error
    except RuntimeError as error:
        raise ModelError(f"model {name}: {WEIGHTS} does not fit {CONFIG}") from error
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"model {name} needs a whole {CONFIG} and {WEIGHTS}, as `pathcli train` writes them "
            f"({error})"
        ) from error
    if loaded.config.weights_sha256 not in (None, hash_of(weights)):
        raise ModelError(f"model {name}: {WEIGHTS} is damaged, or another model's; copy it again")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ModelError(f"model {name}: {WEIGHTS} holds numbers that are not finite")
    loaded.net.to(target).eval()
    sha256 = hash_of(config_bytes + weights)
    return replace(loaded, name=name, sha256=sha256, folder=folder, source=source)


def load_as(kind: type[Kind], model: PathLike | Model | None, device: str) -> Kind:
    if not isinstance(loaded := load_model(model, device), kind):
        raise UsageError(
            f"model {loaded.name} is {loaded.description.partition(',')[0]}, "
            f"but this needs {kind.description}"
        )
    return loaded


def load_stage(model: PathLike | Model | None, device: str, outlines: PathLike | bool) -> Stage:
    """`outlines` may name the Micro-Net that draws them."""
    detector = load_as(Predictor, model, device)
    if outlines is False or (outlines is True and detector.draws_outlines):
        return Stage(detector)
    name = DEFAULT_OUTLINER if outlines is True else outlines
    return Stage(detector, load_as(MicroNetModel, name, str(detector.device)))


def _load_part(folder: Path, device: str, role: str, part: Part) -> Predictor:
    place = folder / role if (folder / role).is_dir() else SHIPPED / Path(part.name).name
    with suppress(ModelError, UsageError):
        if (model := load_as(Predictor, place, device)).sha256 == part.sha256:
            return replace(model, name=part.name)
    raise ModelError(
        f"{folder} lacks the nucleus models that it was trained with; "
        f"copy the folder whole, with {role} inside it"
    )


def locate(name: str) -> Location:
    if name.startswith("hf://"):
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import snapshot_download

        repo, _, revision = name.removeprefix("hf://").partition("@")
        try:
            wanted = [f"*{file}" for file in (CONFIG, WEIGHTS, RECIPE)]
            folder = Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
        except Exception as error:  # the hub's errors share no base class
            raise ModelError(
                f"cannot download {name}; check the id and the network ({first_line(error)})"
            ) from error
        return Location(folder, f"hf://{repo}@{folder.name}")  # a snapshot is named for its commit
    shipped = sorted(path.parent.name for path in SHIPPED.glob(f"*/{CONFIG}"))
    if name in shipped:
        return Location(SHIPPED / name, name)
    if not name or not Path(name).is_dir():
        raise ModelError(
            f"no model '{name}'; give a model folder, hf://owner/repo, or one of: "
            + ", ".join(shipped)
        )
    return Location(Path(name), str(Path(name).absolute()))
