"""A module for each output format, named for its extension, with `write(path, content)`."""

import pkgutil
from importlib import import_module
from pathlib import Path

from pathcli.formats.content import Content

FORMATS = [module.name.replace("_", ".") for module in pkgutil.iter_modules(__path__)]


def format_of(path: Path) -> str:
    """Blank if no writer has its extension."""
    return next((name for name in FORMATS if path.name.lower().endswith(f".{name}")), "")


def stem_of_result(path: Path) -> str:
    return path.name[: -len(format_of(path)) - 1] or "nuclei"


def write_result(path: Path, content: Content) -> None:
    import_module(f"{__name__}.{format_of(path).replace('.', '_')}").write(path, content)
