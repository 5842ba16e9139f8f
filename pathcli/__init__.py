"""Find and type every nucleus on an H&E slide. For research use only."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pathcli.errors import InputError, ModelError, PathcliError, UsageError

if TYPE_CHECKING:
    from pathcli.analyses.classify import classify
    from pathcli.analyses.detect import detect
    from pathcli.analyses.subtype import subtype
    from pathcli.api.evaluate import evaluate
    from pathcli.api.to_files import classify_to_files, detect_to_files, subtype_to_files
    from pathcli.inference.loading import load_model
    from pathcli.slides.sample import write_sample
    from pathcli.training.run import train

__version__ = "0.4.0"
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
    "classify": "analyses.classify",
    "classify_to_files": "api.to_files",
    "detect": "analyses.detect",
    "detect_to_files": "api.to_files",
    "evaluate": "api.evaluate",
    "load_model": "inference.loading",
    "subtype": "analyses.subtype",
    "subtype_to_files": "api.to_files",
    "train": "training.run",
    "write_sample": "slides.sample",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pathcli' has no attribute {name!r}")
    return getattr(import_module(f"pathcli.{_MODULES[name]}"), name)
