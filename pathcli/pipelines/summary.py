"""summary.csv: a row for each input that was ever sent to a folder."""

import csv
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import spreadsheet_text, write_csv

FIRST_COLUMNS = ["input", "status", "error", "output", "nuclei", "tissue_mm2", "mpp"]
SAVE_SECONDS = 5

Row = dict[str, Any]


class Summary(AbstractContextManager["Summary"]):
    """Saved every few seconds, and when its `with` block ends. With no path it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._rows: list[Row] = []
        self._saved_at = time.monotonic()
        if path:
            _read(path)  # a file that is not ours stops the run before it starts

    def __exit__(self, *_: object) -> None:
        self._save()

    def add(self, report: Mapping[str, Any]) -> None:
        row = {name: report.get(name) for name in FIRST_COLUMNS}
        for prefix, field in (("count", "counts"), ("per_mm2", "densities_per_mm2")):
            row |= {f"{prefix}_{name}": value for name, value in report.get(field, {}).items()}
        self._rows.append(row)
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            with suppress(OSError):  # Excel locks a file that it has open; the batch goes on
                self._save()

    def _save(self) -> None:
        if self._path and self._rows:
            rows = {
                Path(spreadsheet_text(row["input"])).resolve(): row
                for row in _read(self._path) + self._rows
            }
            write_csv(self._path, pd.DataFrame(rows.values(), dtype=object))
            self._rows, self._saved_at = [], time.monotonic()


def _read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if not file.readline().startswith(",".join(FIRST_COLUMNS)):
            raise UsageError(
                f"{path} exists and is not pathcli's; move it, or choose another --out"
            )
        file.seek(0)
        return list(csv.DictReader(file))
