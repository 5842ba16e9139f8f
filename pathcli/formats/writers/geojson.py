"""A FeatureCollection, a feature on each line."""

import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pathcli.formats.content import Content

START = '{"type":"FeatureCollection",'


def write(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        file.writelines(collection(content))


def collection(content: Content) -> Iterator[bytes]:
    head = "".join(f"{json.dumps(k)}:{json.dumps(value)}," for k, value in content.members.items())
    yield f'{START}{head}"features":['.encode()
    for index, some in enumerate(content.features()):
        yield b",\n" if index else b"\n"
        yield some
    yield b"\n]}\n"


def is_result(path: Path) -> bool:
    """Whether pathcli wrote it."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with suppress(OSError, EOFError), opener(path, "rb") as file:
        return file.read(64).startswith(f'{START}"pathcli'.encode())
    return False
