"""STEM.run.json: how some files were made, and the proof that they are as pathcli wrote them.

A record holds the hash of each of its files, and its own. pathcli replaces nothing else.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from pathcli.errors import UsageError
from pathcli.formats import old_records
from pathcli.runtime.files import put_in_place, sha256, short_hash, write_json
from pathcli.runtime.workspace import workspace

SUFFIX, FILES, SEAL = ".run.json", "files_sha256", "record_hash"
FINGERPRINTS = ("input_fingerprint", "output_fingerprint", FILES, SEAL)
NOT_REPORTED = ("input_path", "cells_path", "in_tables", *FINGERPRINTS)

Fields = dict[str, Any]


class Record(NamedTuple):
    """A file for one result has one entry. A file that is no record has none."""

    path: Path
    entries: list[Fields]

    @classmethod
    def read(cls, path: Path) -> Self:
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            stored = json.loads(path.read_bytes()) if path.is_file() else []
            entries = stored if isinstance(stored, list) else [stored]
            if all(SEAL in entry or old_records.is_old(entry) for entry in entries):
                return cls(path, [*map(dict, entries)])
        return cls(path, [])

    def results(self) -> list[Fields]:
        """The entries that did not fail, with the fields that this release gives them."""
        good = (entry for entry in self.entries if entry.get("status") == "ok")
        return [entry if SEAL in entry else old_records.upgraded(entry) for entry in good]

    @property
    def fields(self) -> Fields:
        return next(iter(self.results()), {})

    def vouches_for(self, file: Path) -> bool:
        if not (self.entries and file.is_file()):
            return False
        if file == self.path:
            return all(
                entry == sealed(entry) if SEAL in entry else old_records.is_unchanged(entry)
                for entry in self.entries
            )
        if SEAL not in self.entries[0]:
            return old_records.vouches_for(self.entries[0], self.path, file)
        return bool(self.entries[0].get(FILES, {}).get(_name(file, self.path)) == sha256(file))

    def check_replaceable(self, files: Iterable[Path]) -> None:
        """The record itself is checked too."""
        for file in (*files, self.path):
            if os.path.lexists(file) and not self.vouches_for(file):
                raise kept(file)


def kept(file: Path) -> UsageError:
    return UsageError(
        f"{file} is not pathcli's, or has been changed since pathcli wrote it, so it is kept; "
        "move it, or choose another --out"
    )


def report_of(fields: Fields) -> Fields:
    """What `--json` prints of a record."""
    if "settings_hash" not in fields:
        return {name: fields[name] for name in ("input", "status", "error")}
    return {name: value for name, value in fields.items() if name not in NOT_REPORTED}


def _name(file: Path, record: Path) -> str:
    return file.relative_to(record.parent).as_posix()


def sealed(fields: Fields) -> Fields:
    rest = {name: value for name, value in fields.items() if name != SEAL}
    return rest | {SEAL: short_hash(json.dumps(rest, sort_keys=True))}


def write_record(path: Path, fields: Fields, files: Sequence[Path]) -> None:
    write_json(path, sealed(fields | {FILES: {_name(file, path): sha256(file) for file in files}}))


def commit(scratch: Path, record: Path, fields: Fields, files: Sequence[Path]) -> None:
    """Puts the drafts of those names in place, and their record last."""
    write_record(scratch / record.name, fields, [scratch / _name(file, record) for file in files])
    for file in (*files, record):
        put_in_place(scratch / _name(file, record), file)


@contextmanager
def drafting(place: Path, on_wait: Callable[[], object] = dict) -> Iterator[Path]:
    """A workspace for drafts. A commit that was killed half-way is finished first."""
    with workspace(place, on_wait) as scratch:
        for draft in scratch.glob(f"*{SUFFIX}"):
            names = [name for entry in Record.read(draft).entries for name in entry.get(FILES, ())]
            if names and not (scratch / names[0]).exists():
                for rest in filter(Path.exists, [*map(scratch.joinpath, names), draft]):
                    put_in_place(rest, scratch.parent / _name(rest, draft))
            draft.unlink(missing_ok=True)
        yield scratch
