"""A trained model, and the folder that stores it."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from pydantic import ValidationError

from pathcli.configs import (
    FORMAT_VERSION,
    IViTModelConfig,
    MicroNetModelConfig,
    ModelConfig,
    Part,
    PGTModelConfig,
)
from pathcli.errors import ModelError, UsageError, describe_invalid, first_line
from pathcli.files import PathLike, write_bytes, write_json
from pathcli.nets.ivit import IViT
from pathcli.nets.micronet import MicroNet
from pathcli.nets.pgt import int8
from pathcli.nets.pgt.model import PGT
from pathcli.runtime import choose_device

SHIPPED = Path(__file__).with_name("models")
DEFAULT_MODEL, DEFAULT_OUTLINER, DEFAULT_SUBTYPER = "pgt-compact", "micronet-narrow", "ivit-prcc"
CONFIG, WEIGHTS, RECIPE, CARD = "config.json", "model.safetensors", "recipe.toml", "README.md"


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    net: torch.nn.Module
    name: str = ""
    sha256: str = ""  # of config.json followed by the weights
    folder: Path = Path()

    @property
    def device(self) -> torch.device:
        return next(self.net.parameters()).device

    @property
    def palette(self) -> dict[str, tuple[int, int, int]]:
        return dict(zip(self.config.classes, self.config.colors, strict=True))

    @cached_property
    def optimised(self) -> Self:
        """What runs on tiles: the same model, in the form that is fastest on its device."""
        return self

    @property
    def part(self) -> Part:
        return Part(name=Path(self.name).name, sha256=self.sha256)

    def save(self, folder: Path) -> None:
        # Batch-norm statistics can pass the range of half precision.
        learnt = dict(self.net.named_parameters())
        weights = {
            name: (tensor.half() if name in learnt else tensor).cpu().contiguous()
            for name, tensor in self.net.state_dict().items()
        }
        write_bytes(folder / WEIGHTS, data := safetensors.torch.save(weights))
        saved = {"format_version": FORMAT_VERSION, "weights_sha256": _hash(data)}
        write_json(folder / CONFIG, self.config.model_dump() | saved)


@dataclass(frozen=True)
class PGTModel(Model):
    config: PGTModelConfig
    net: PGT

    @cached_property
    def optimised(self) -> Self:
        if self.device.type == "cpu" and self.config.input_ranges and int8.is_available():
            return replace(self, net=int8.quantised(self.net, self.config.input_ranges))
        return self


@dataclass(frozen=True)
class MicroNetModel(Model):
    config: MicroNetModelConfig
    net: MicroNet


NucleusModel = PGTModel | MicroNetModel


class Stage(NamedTuple):
    """What finds nuclei, and what outlines them if that is another model's job."""

    detector: NucleusModel
    outliner: MicroNetModel | None = None


@dataclass(frozen=True)
class IViTModel(Model):
    config: IViTModelConfig
    net: IViT
    stage: Stage = field(kw_only=True)


def load_model(model: PathLike | Model | None = None, device: str = "auto") -> Model:
    """Load a shipped name, a folder or `hf://owner/repo`. A loaded model is returned as it is."""
    if isinstance(model, Model):
        return model
    target = choose_device(device)
    name = DEFAULT_MODEL if model is None else str(model)
    folder = _locate(name)
    try:
        config_bytes, weights = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
        fields = json.loads(config_bytes)
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(f"model {name} comes from a later release; upgrade pathcli")
        blank = _build(fields, folder, device)
        blank.net.load_state_dict(tensors := safetensors.torch.load(weights))
    except ValidationError as error:
        raise ModelError(f"{folder / CONFIG} is not valid: {describe_invalid(error)}") from error
    except RuntimeError as error:
        raise ModelError(f"model {name}: {WEIGHTS} does not fit {CONFIG}") from error
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"model {name} needs a whole {CONFIG} and {WEIGHTS}, as `pathcli train` writes them "
            f"({error})"
        ) from error
    if blank.config.weights_sha256 not in (None, _hash(weights)):
        raise ModelError(f"model {name}: {WEIGHTS} is damaged, or another model's; copy it again")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ModelError(f"model {name}: {WEIGHTS} holds numbers that are not finite")
    blank.net.to(target).eval()
    return replace(blank, name=name, sha256=_hash(config_bytes + weights), folder=folder)


def load_nucleus_model(model: PathLike | Model | None, device: str) -> NucleusModel:
    loaded = load_model(model, device)
    if not isinstance(loaded, NucleusModel):
        raise UsageError(
            f"model {loaded.name} calls regions, not nuclei; use it with `pathcli subtype`"
        )
    return loaded


def load_stage(model: PathLike | Model | None, device: str, outlines: PathLike | bool) -> Stage:
    """`outlines` may name the Micro-Net that draws them."""
    detector = load_nucleus_model(model, device)
    if outlines is False or (outlines is True and isinstance(detector, MicroNetModel)):
        return Stage(detector)
    name = DEFAULT_OUTLINER if outlines is True else outlines
    outliner = load_model(name, str(detector.device))
    if not isinstance(outliner, MicroNetModel):
        raise UsageError(f"model {name} draws no outlines; that takes a Micro-Net")
    return Stage(detector, outliner)


def reference_to(model: PathLike | Model) -> str:
    """How a process with another current folder finds the same model."""
    name = model.name if isinstance(model, Model) else str(model)
    if name.startswith("hf://") or name in _shipped_names():
        return name
    return str((model.folder if isinstance(model, Model) else Path(name)).absolute())


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _shipped_names() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{CONFIG}"))


def _build(fields: dict[str, object], folder: Path, device: str) -> Model:
    match ModelConfig.model_validate(fields).architecture:
        case "pgt":
            pgt = PGTModelConfig.model_validate(fields)
            finder = PGT(pgt.network, len(pgt.classes))
            if strange := set(pgt.input_ranges) - set(int8.dense_layers(finder).values()):
                raise ValueError(f"it has no dense layer {strange.pop()}")
            return PGTModel(pgt, finder)
        case "micronet":
            micro = MicroNetModelConfig.model_validate(fields)
            return MicroNetModel(micro, MicroNet(micro.network, len(micro.classes)))
        case "ivit":
            ivit = IViTModelConfig.model_validate(fields)
            net = ivit.blank_network()
            return IViTModel(ivit, net, stage=_recorded_stage(ivit, folder, device))


def _recorded_stage(config: IViTModelConfig, folder: Path, device: str) -> Stage:
    def locate(role: str, part: Part) -> PathLike:
        return folder / role if (folder / role).is_dir() else SHIPPED / Path(part.name).name

    parts = {"detector": config.detector, "outliner": config.outliner}
    places = {role: locate(role, part) for role, part in parts.items() if part}
    lost = ModelError(
        f"{folder} lacks the nucleus models that it was trained with; "
        f"copy the folder whole, with {' and '.join(places)} inside it"
    )
    try:
        stage = load_stage(places["detector"], device, places.get("outliner", False))
    except (ModelError, UsageError) as error:
        raise lost from error
    if [model and model.sha256 for model in stage] != [p and p.sha256 for p in parts.values()]:
        raise lost
    return Stage(
        replace(stage.detector, name=config.detector.name),
        replace(stage.outliner, name=config.outliner.name)
        if stage.outliner and config.outliner
        else None,
    )


def _locate(name: str) -> Path:
    if name.startswith("hf://"):
        from huggingface_hub import snapshot_download

        repo, _, revision = name.removeprefix("hf://").partition("@")
        try:
            wanted = [f"*{file}" for file in (CONFIG, WEIGHTS, RECIPE)]
            return Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
        except Exception as error:  # the hub's errors share no base class
            reason = first_line(error)
            raise ModelError(
                f"cannot download {name}; check the id and the network ({reason})"
            ) from error
    shipped = _shipped_names()
    if name in shipped:
        return SHIPPED / name
    if not Path(name).is_dir():
        raise ModelError(
            f"no model '{name}'; give a model folder, hf://owner/repo, or one of: "
            + ", ".join(shipped)
        )
    return Path(name)
