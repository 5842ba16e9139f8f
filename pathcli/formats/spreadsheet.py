"""Writing CSV in which text stays text."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from pathcli.runtime.files import write_bytes

FORMULA_START = r"[=+\-@\t\r]"
_FORMULA = re.compile(rf"(?![-+][\d.,]+([eE][-+]?\d+)?\Z){FORMULA_START}")  # -1.5 is a number


def escaped(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unescaped(text: str) -> str:
    return re.sub(f"^'(?={FORMULA_START})", "", text)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_bytes(path, csv_bytes(table))


def csv_bytes(table: pd.DataFrame, header: bool = True) -> bytes:
    safe = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = pd.Series(map(escaped, table[name].tolist()), table.index, object)
    text = safe.rename(columns=escaped).to_csv(header=header, index=False, lineterminator="\n")
    return text.encode(errors="surrogateescape")
