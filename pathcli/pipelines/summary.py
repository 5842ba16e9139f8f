"""summary.csv: a row for each input that was ever sent to a folder."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import spreadsheet_text, write_csv

FIRST_COLUMNS = ["input", "status", "error", "output", "nuclei", "tissue_mm2", "mpp"]


def read_summary(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists():
        return {}
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if not file.readline().startswith(",".join(FIRST_COLUMNS)):
            raise UsageError(
                f"{path} exists and is not pathcli's; move it, or choose another --out"
            )
        file.seek(0)
        return {row["input"]: row for row in csv.DictReader(file)}


def add_to_summary(path: Path, report: Mapping[str, Any]) -> None:
    row = {name: report.get(name) for name in FIRST_COLUMNS}
    row |= {f"count_{name}": count for name, count in report.get("counts", {}).items()}
    row |= {f"per_mm2_{name}": value for name, value in report.get("densities_per_mm2", {}).items()}
    rows = read_summary(path) | {spreadsheet_text(report["input"]): row}
    write_csv(path, pd.DataFrame(rows.values(), dtype=object))
