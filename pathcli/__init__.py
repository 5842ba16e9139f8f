"""Find and type every nucleus on an H&E slide. For research use only."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pathcli.errors import InputError, ModelError, PathcliError, UsageError

if TYPE_CHECKING:
    from pathcli.model import load_model
    from pathcli.pipelines.classification import classify, classify_to_files
    from pathcli.pipelines.detect_batch import detect_to_files
    from pathcli.pipelines.detection import detect
    from pathcli.pipelines.subtype_batch import subtype_to_files
    from pathcli.pipelines.subtyping import subtype
    from pathcli.slides.sample import write_sample
    from pathcli.training.evaluation import evaluate
    from pathcli.training.run import train

__version__ = "0.3.0"
__all__ = [
    "InputError",
    "ModelError",
    "PathcliError",
    "UsageError",
    "classify",
    "classify_to_files",
    "detect",
    "detect_to_files",
    "evaluate",
    "load_model",
    "subtype",
    "subtype_to_files",
    "train",
    "write_sample",
]

# Imported on first use, so that `pathcli --help` does not wait for torch.
_MODULES = {
    "classify": "pipelines.classification",
    "classify_to_files": "pipelines.classification",
    "detect": "pipelines.detection",
    "detect_to_files": "pipelines.detect_batch",
    "evaluate": "training.evaluation",
    "load_model": "model",
    "subtype": "pipelines.subtyping",
    "subtype_to_files": "pipelines.subtype_batch",
    "train": "training.run",
    "write_sample": "slides.sample",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pathcli' has no attribute {name!r}")
    return getattr(import_module(f"pathcli.{_MODULES[name]}"), name)
