"""Find and type every nucleus on an H&E slide. For research use only."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pathcli.errors import InputError, ModelError, PathcliError, UsageError

if TYPE_CHECKING:
    from pathcli.model import load_model
    from pathcli.pipelines.batch import detect_to_files
    from pathcli.pipelines.detection import detect
    from pathcli.slides.sample import write_sample
    from pathcli.training.evaluation import evaluate
    from pathcli.training.run import train

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "ModelError",
    "PathcliError",
    "UsageError",
    "detect",
    "detect_to_files",
    "evaluate",
    "load_model",
    "train",
    "write_sample",
]

# Imported on first use, so that `pathcli --help` does not wait for torch.
_MODULES = {
    "detect": "pipelines.detection",
    "detect_to_files": "pipelines.batch",
    "evaluate": "training.evaluation",
    "load_model": "model",
    "train": "training.run",
    "write_sample": "slides.sample",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pathcli' has no attribute {name!r}")
    return getattr(import_module(f"pathcli.{_MODULES[name]}"), name)
