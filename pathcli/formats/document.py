"""A GeoJSON file, a feature at a time: parsed whole, it takes ten times its size in memory.

`json` parses each feature. ijson refuses the NaN that QuPath and Python write, and long integers.
"""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from pathcli.formats.source import check_bytes

READ_CHARS = 1 << 20
MAX_FEATURE_CHARS = 500_000_000  # a MultiPoint may hold all of a slide's nuclei
LONGEST_TOKEN = 64  # a number or a word this near the buffer's end may go on after it

Feature = dict[str, Any]

_NEXT = re.compile(r"\S")
_decode = json.JSONDecoder().raw_decode


def is_geojson(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".geojson", ".json"))


class Document:
    """A FeatureCollection, a list, one feature or a bare geometry. It may be read again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.members: dict[str, Any] = {}  # a collection's other ones, once it has been read

    def __iter__(self) -> Iterator[Feature]:
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding="utf-8-sig") as file:
            text = _Text(file)
            for entry in self._entries(text):
                if not isinstance(entry, dict):
                    raise ValueError("it lists something other than GeoJSON features")
                feature = entry if "geometry" in entry else {"type": "Feature", "geometry": entry}
                feature["properties"] = dict(feature.get("properties") or {})
                yield feature
            if text.peek():
                raise text.fault("more follows the end of the JSON")

    def _entries(self, text: "_Text") -> Iterator[Any]:
        if text.peek() == "[":
            yield from (text.value() for _ in text.items("[]"))
            return
        members, is_collection = {}, False
        for _ in text.items("{}"):
            name = text.value()
            text.take(":")
            if name == "features":
                is_collection = True
                yield from (text.value() for _ in text.items("[]"))
            else:
                members[name] = text.value()
        if is_collection:
            self.members = {name: value for name, value in members.items() if name != "type"}
        elif {"type", "geometry"} & set(members):
            yield members
        else:
            raise ValueError("it is JSON, but not GeoJSON; export the nuclei as GeoJSON or CSV")


class _Text:
    """A window that slides over JSON text."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._buffer, self._at = file, "", 0
        self._chars_read = self._lines_passed = 0

    def peek(self) -> str:
        """The next character that is not a space; nothing at the end."""
        while not (found := _NEXT.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, choices: str) -> str:
        if not (char := self.peek()) or char not in choices:
            raise self.fault(f"expected {' or '.join(choices)}" if char else "it is cut short")
        self._at += 1
        return char

    def items(self, brackets: str) -> Iterator[None]:
        """Stops before each item between the brackets, for the caller to take it."""
        self.take(brackets[0])
        if self.peek() == brackets[1]:
            self.take(brackets[1])
            return
        yield
        while self.take("," + brackets[1]) == ",":
            yield

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + LONGEST_TOKEN > len(self._buffer) or "Unterminated" in error.msg
                if not (cut and self._read_more()):
                    self._at = error.pos
                    raise self.fault(error.msg.removesuffix(" at")) from error
                continue
            if end + LONGEST_TOKEN <= len(self._buffer) or not self._read_more():
                self._at = end
                return value

    def fault(self, cause: str) -> ValueError:
        line = 1 + self._lines_passed + self._buffer.count("\n", 0, self._at)
        return ValueError(f"line {line} is not valid JSON ({cause}); export it again")

    def _read_more(self) -> bool:
        """Doubling keeps a huge feature from being parsed more than a few times."""
        if (held := len(self._buffer) - self._at) > MAX_FEATURE_CHARS:
            raise ValueError(f"a feature is past the limit of {MAX_FEATURE_CHARS / 1e6:g} MB")
        if more := self._file.read(max(READ_CHARS, held)):
            self._chars_read += len(more)
            check_bytes(self._chars_read)
            self._lines_passed += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
