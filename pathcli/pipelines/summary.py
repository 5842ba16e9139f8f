"""summary.csv: a row for each input that was ever sent to a folder."""

import csv
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import spreadsheet_text, write_csv
from pathcli.pipelines.destination import CLASSIFIED

SAVE_SECONDS = 5

Row = dict[str, Any]


class Summary(AbstractContextManager["Summary"]):
    """Saved every few seconds, and when its `with` block ends. With no path it does nothing."""

    def __init__(self, path: Path | None, first: list[str], row_of: Callable[[Row], Row]) -> None:
        """`first` names the columns that every row starts with; `row_of` takes a report."""
        self._path, self._first, self._row_of = path, first, row_of
        self._rows: list[Row] = []
        self._saved_at = time.monotonic()
        if path:
            _read(path, first)  # a file that is not ours stops the run before it starts

    def __exit__(self, *_: object) -> None:
        self._save()

    def add(self, report: Row) -> None:
        self._rows.append(self._row_of(report))
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            with suppress(OSError):  # Excel locks a file that it has open; the batch goes on
                self._save()

    def _save(self) -> None:
        if self._path and self._rows:
            rows = {_subject(row): row for row in _read(self._path, self._first) + self._rows}
            write_csv(self._path, pd.DataFrame(rows.values(), dtype=object))
            self._rows, self._saved_at = [], time.monotonic()


def _subject(row: Row) -> tuple[Path, int]:
    """A slide's typed cells do not replace the row of its detected ones."""
    return Path(spreadsheet_text(row["input"])).resolve(), str(row.get("output")).count(CLASSIFIED)


def _read(path: Path, first: list[str]) -> list[Row]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if not file.readline().startswith(",".join(first)):
            raise UsageError(
                f"{path} exists and is not this command's; move it, or choose another --out"
            )
        file.seek(0)
        return list(csv.DictReader(file))
