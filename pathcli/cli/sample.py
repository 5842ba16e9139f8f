"""pathcli sample"""

from pathlib import Path
from typing import Annotated

from typer import Argument

import pathcli
from pathcli.cli.display import say


def sample(
    path: Annotated[Path, Argument(help="The file to write.")] = Path("sample.tiff"),
) -> None:
    """Write a small slide to try pathcli on."""
    say(f"wrote {pathcli.write_sample(path)}; now run: pathcli detect {path} --preview")
