"""What scoring gives, and the folder that it is saved in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.formats.records import Record, commit, drafting
from pathcli.formats.spreadsheet import write_csv
from pathcli.runtime.files import write_json

FILES = SCORES, PER_IMAGE, CONFUSION = "scores.json", "per-image.csv", "confusion.png"
RECORD = "scores.run.json"


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]  # what `pathcli eval --json` prints
    per_image: pd.DataFrame
    plot: Callable[[Path], None] = field(repr=False, compare=False)

    def save(self, folder: Path) -> None:
        check_free(folder)  # again, since scoring may have taken hours
        with drafting(folder / RECORD) as scratch:
            write_json(scratch / SCORES, self.scores)
            write_csv(scratch / PER_IMAGE, self.per_image)
            self.plot(scratch / CONFUSION)
            commit(scratch, folder / RECORD, {"command": "eval"}, [folder / name for name in FILES])


def check_free(folder: Path) -> None:
    if folder.is_file():
        raise UsageError(f"--out {folder} is a file; give a folder")
    if folder.is_dir():
        with drafting(folder / RECORD):
            Record.read(folder / RECORD).check_replaceable([folder / name for name in FILES])
