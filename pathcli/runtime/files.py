"""Naming files, knowing them again, and writing them so that a reader never sees half of one."""

import hashlib
import json
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pathcli.errors import InputError, UsageError

PathLike = str | os.PathLike[str]
END_BYTES = 1 << 16


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if "" in listed:  # Path would make it the current folder
        raise UsageError("a path is empty; the current folder is '.'")
    return [Path(path) for path in listed]


def size_of(path: Path) -> int:
    """Called before a file is opened, since opening a pipe can wait for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a folder, a pipe or a device; give a file")
    return status.st_size


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def fingerprint(path: Path) -> str:
    """A hash of the file's size and its two ends."""
    size = size_of(path)
    with path.open("rb") as file:
        start = file.read(END_BYTES)
        file.seek(max(0, size - END_BYTES))
        return hashlib.sha256(b"%d" % size + start + file.read()).hexdigest()


def stamp(path: Path) -> str:
    """Changes when the file does, without all of it being read."""
    return f"{fingerprint(path)} {path.stat().st_mtime_ns}"


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(exist_ok=True)
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary name, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".pathcli-{secrets.token_hex(6)}.partial")
    try:
        yield temporary
        put_in_place(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())
