"""A folder's table, such as summary.csv: rows for each input that was ever sent there."""

import csv
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import write_csv
from pathcli.pipelines.destination import CLASSIFIED, stem_of_result
from pathcli.workspace import workspace

SAVE_SECONDS = 5
KEY = ["input_path", "cells"]  # a slide's typed cells do not replace the row of its detected ones

Row = dict[str, Any]


class Summary(AbstractContextManager["Summary"]):
    """Saved every few seconds, and when its `with` block ends. Many jobs may share the file."""

    def __init__(
        self, path: Path, first: list[str], rows_of: Callable[[Row], list[Row]], cells: str = ""
    ) -> None:
        """`first` names the columns that every row starts with; `rows_of` takes a report."""
        self._path, self._first, self._rows_of = path, first, rows_of
        self._cells = cells and os.path.realpath(cells)
        self._rows: list[Row] = []
        self._replaced: set[tuple[str, ...]] = set()
        self._saved_at = time.monotonic()
        _read(path, first)  # a file that is not ours stops the run before it starts

    def __exit__(self, *_: object) -> None:
        self._save()

    def add(self, report: Row) -> None:
        key = {"input_path": os.path.realpath(report["input"]), "cells": self._cells}
        self._rows += [row | key for row in self._rows_of(report)]
        self._replaced |= _subjects(report | key)
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            with suppress(OSError):  # Excel locks a file that it has open; the batch goes on
                self._save()

    def _save(self) -> None:
        if self._rows or (self._replaced and self._path.exists()):
            with workspace(self._path) as scratch:
                write_csv(scratch / "draft", self._merged(_read(self._path, self._first)))
                (scratch / "draft").replace(self._path)
        self._rows, self._replaced, self._saved_at = [], set(), time.monotonic()

    def _merged(self, earlier: list[Row]) -> pd.DataFrame:
        """Columns that the user has added stay with their slides."""
        by_subject = {
            (own, row.get("region") or ""): row for row in earlier for own in _subjects(row)
        }
        rows = [row for row in earlier if self._replaced.isdisjoint(_subjects(row))]
        for row in self._rows:
            olds = (by_subject.get((own, row.get("region") or ""), {}) for own in _subjects(row))
            added = {k: v for old in olds for k, v in old.items() if not _is_by_class(k)}
            rows.append(row | {k: v for k, v in added.items() if k not in row})
        rows.sort(key=lambda row: [row[name] for name in KEY])
        names = dict.fromkeys(chain(self._first, *rows, KEY))
        columns = sorted(names, key=lambda k: (k not in self._first, not _is_by_class(k), k in KEY))
        return pd.DataFrame(rows, columns=columns, dtype=object)


def _is_by_class(column: str) -> bool:
    return column.startswith(("count_", "per_mm2_", "fraction_", "p_"))


def _subjects(row: Row) -> set[tuple[str, ...]]:
    """A row gives way to one for the same input, or for the same result if its slide has moved."""
    result = {(stem_of_result(Path(row["output"])),)} if row.get("output") else set()
    return {tuple(row[name] for name in KEY), *result}


def starts_with(path: Path, columns: list[str]) -> bool:
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().startswith(",".join(columns))
    return False


def _read(path: Path, first: list[str]) -> list[Row]:
    if not path.exists():
        return []
    if not starts_with(path, first):
        raise UsageError(
            f"{path} exists and is not this command's; move it, or choose another --out"
        )
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        rows = csv.DictReader(file, restkey="more", restval="")
        return [row if set(KEY) <= set(row) else _with_key(row) for row in rows]


def _with_key(row: Row) -> Row:
    """A row from 0.2.0 or earlier. Only its result's name tells that it was of typed cells."""
    output = row.get("output") or ""
    cells = output if CLASSIFIED in output else ""
    return row | {"input_path": os.path.realpath(row["input"].removeprefix("'")), "cells": cells}
