"""A trained model, and the folder that stores it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError, model_validator

from pathcli.errors import ModelError, describe_invalid, first_line
from pathcli.files import PathLike, write_bytes, write_json
from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.model import PGT
from pathcli.runtime import choose_device

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("models")
DEFAULT_MODEL = "pgt-compact"
CONFIG, WEIGHTS = "config.json", "model.safetensors"

Byte = Annotated[int, Field(ge=0, le=255)]


class ModelConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """The contents of config.json."""

    format_version: Literal[1] = 1
    architecture: Literal["pgt"] = "pgt"
    network: PGTConfig
    classes: list[str] = Field(min_length=1)
    colors: list[tuple[Byte, Byte, Byte]]
    mpp: float = Field(ge=0.05, le=2)
    threshold: float = Field(ge=0, le=1)
    predicts_tumour: bool

    @model_validator(mode="after")
    def _check_classes(self) -> "ModelConfig":
        if not len(self.classes) == len(set(self.classes)) == len(self.colors):
            raise ValueError("each class needs a name of its own and one colour")
        return self


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    net: PGT
    name: str = ""
    sha256: str = ""  # of config.json followed by the weights

    @property
    def device(self) -> torch.device:
        return self.net.prompts.device

    @property
    def palette(self) -> dict[str, tuple[int, int, int]]:
        return dict(zip(self.config.classes, self.config.colors, strict=True))

    def save(self, folder: Path) -> None:
        weights = {name: tensor.half().cpu() for name, tensor in self.net.state_dict().items()}
        write_bytes(folder / WEIGHTS, safetensors.torch.save(weights))
        write_json(folder / CONFIG, self.config.model_dump())


def load_model(model: PathLike | Model | None = None, device: str = "auto") -> Model:
    """Load a shipped name, a folder or `hf://owner/repo`. A loaded model is returned as it is."""
    if isinstance(model, Model):
        return model
    target = choose_device(device)
    name = DEFAULT_MODEL if model is None else str(model)
    folder = SHIPPED / name if model is None else _locate(name)
    try:
        config_bytes, weights = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
        fields = json.loads(config_bytes)
        if fields["format_version"] > FORMAT_VERSION:
            raise ModelError(f"model {name} comes from a later release; upgrade pathcli")
        config = ModelConfig.model_validate(fields)
        net = PGT(config.network, len(config.classes))
        net.load_state_dict(safetensors.torch.load(weights))
    except ValidationError as error:
        raise ModelError(f"{folder / CONFIG} is not valid: {describe_invalid(error)}") from error
    except RuntimeError as error:
        raise ModelError(f"model {name}: {WEIGHTS} does not fit {CONFIG}") from error
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"model {name} needs a whole {CONFIG} and {WEIGHTS}, as `pathcli train` writes them "
            f"({error})"
        ) from error
    return Model(
        config, net.to(target).eval(), name, hashlib.sha256(config_bytes + weights).hexdigest()
    )


def _locate(name: str) -> Path:
    if name.startswith("hf://"):
        from huggingface_hub import snapshot_download

        repo, _, revision = name.removeprefix("hf://").partition("@")
        try:
            wanted = [CONFIG, WEIGHTS]
            return Path(snapshot_download(repo, revision=revision or None, allow_patterns=wanted))
        except Exception as error:  # the hub's errors share no base class
            reason = first_line(error)
            raise ModelError(
                f"cannot download {name}; check the id and the network ({reason})"
            ) from error
    shipped = sorted(path.parent.name for path in SHIPPED.glob(f"*/{CONFIG}"))
    if name in shipped:
        return SHIPPED / name
    if not Path(name).is_dir():
        raise ModelError(
            f"no model '{name}'; give a model folder, hf://owner/repo, or one of: "
            + ", ".join(shipped)
        )
    return Path(name)
