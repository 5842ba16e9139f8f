"""Writing files so that a reader never sees half of one."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
END_BYTES = 1 << 16
FORMULA_START = r"[=+\-@\t\r]"
_FORMULA = re.compile(rf"(?![-+][\d.,]+([eE][-+]?\d+)?\Z){FORMULA_START}")  # -1.5 is a number


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def fingerprint(path: Path) -> str:
    """A hash of the file's size and its two ends."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(END_BYTES)
        file.seek(max(0, size - END_BYTES))
        return hashlib.sha256(b"%d" % size + start + file.read()).hexdigest()


def stamp(path: Path) -> str:
    """Changes when the file does, without all of it being read."""
    return f"{fingerprint(path)} {path.stat().st_mtime_ns}"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".pathcli-{secrets.token_hex(6)}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    write_bytes(path, csv_bytes(table))


def csv_bytes(table: "pd.DataFrame", header: bool = True) -> bytes:
    import pandas as pd

    safe = table.copy(deep=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = pd.Series(map(spreadsheet_text, table[name].tolist()), table.index, object)
    safe = safe.rename(columns=spreadsheet_text)
    text = safe.to_csv(header=header, index=False, lineterminator="\n")
    return text.encode(errors="surrogateescape")


def spreadsheet_text(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
