"""Where results go, and what they may replace."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pathcli.errors import InputError, UsageError
from pathcli.files import write_json
from pathcli.nuclei.write import FORMATS, NUCLEI, Kind, format_of, is_result
from pathcli.slides.slide import identity, list_slides

SUMMARY = "summary.csv"
CLASSIFIED = ".classified"
END_BYTES = 1 << 16


class Outputs(NamedTuple):
    result: Path
    record: Path
    preview: Path


def expand_inputs(inputs: Iterable[Path]) -> list[Path]:
    """Folders become their slides. An empty one stays, to fail as an input of its own."""
    found: dict[str, Path] = {}
    for given in inputs:
        for path in (list_slides(given) if given.is_dir() else []) or [given]:
            found.setdefault(identity(path), path)
    return list(found.values())


@dataclass
class Destination:
    folder: Path
    format: str
    file: Path | None = None
    kind: Kind = NUCLEI

    _written: dict[str, Path] = field(default_factory=dict)  # by stem; file systems may ignore case

    @classmethod
    def choose(
        cls, out: Path | None, format: str | None, inputs: list[Path], kind: Kind = NUCLEI
    ) -> "Destination":
        if not inputs:
            raise UsageError("name at least one slide, image or folder")
        if format is not None and format not in FORMATS:
            raise UsageError(f"--format is one of {', '.join(FORMATS)}, not '{format}'")
        out = out or Path()
        folders = [*out.parents] if out.suffix else [out, *out.parents]
        if blocking := next(filter(Path.is_file, folders), None):
            raise UsageError(f"--out needs {blocking} to be a folder, but it is a file")
        if out.is_dir() or not out.suffix:
            return cls(out, format or FORMATS[0], None, kind)
        named = format_of(out)
        if named is None:
            raise UsageError(
                f"--out {out} has an unknown extension; "
                f"use .{', .'.join(FORMATS)}, or none for a folder"
            )
        if format not in (None, named):
            raise UsageError(f"--format {format} contradicts --out {out}; drop one of them")
        if len(inputs) > 1 and kind == NUCLEI:
            raise UsageError(
                f"--out {out} is one file, but there are {len(inputs)} inputs; give a folder"
            )
        destination = cls(out.parent, named, out, kind)
        destination.spare(inputs[0])
        return destination

    def spare(self, given: Path) -> None:
        """Names an input that no result may replace."""
        if self.file and _same_file(self.file, given):
            raise UsageError(f"--out {self.file} is an input; choose another name")

    def outputs_for(self, slide: Path, cells: Path | None = None) -> Outputs:
        """A name that the user typed may replace any file; one derived from a slide's may not."""
        stem = self.file.name[: -len(self.format) - 1] if self.file else slide.stem
        if cells and not self.file:
            while self._is_taken(stem, cells):
                stem += CLASSIFIED
        paths = (self.folder / f"{stem}.{end}" for end in (self.format, "run.json", "preview.png"))
        outputs = Outputs(*paths)
        if self.file:
            return outputs._replace(result=self.file)
        if other := self._written.get(stem.casefold()) or _other_slide(outputs.record, slide):
            raise InputError(
                f"{slide} has the same name as {other}; rename one, or give it its own --out"
            )
        if outputs.result.name.casefold() == SUMMARY:
            raise InputError(
                f"the result of {slide} would be named {SUMMARY}; give it its own --out"
            )
        if outputs.result.exists() and not is_result(outputs.result, self.kind):
            raise InputError(
                f"{outputs.result} exists and is not a pathcli result of this kind; "
                "move it, or choose another --out"
            )
        return outputs

    def _is_taken(self, stem: str, cells: Path) -> bool:
        """Typed cells replace only an earlier typing of the same cells."""
        result, record = (self.folder / f"{stem}.{end}" for end in (self.format, "run.json"))
        if _same_file(result, cells):
            return True
        try:
            return not _same_file(Path(json.loads(record.read_bytes())["cells"]), cells)
        except (OSError, ValueError, KeyError, TypeError):
            return result.exists() or record.exists()

    def record(self, slide: Path, outputs: Outputs, report: dict[str, Any]) -> None:
        origin = {"input_path": str(slide.resolve()), "input_fingerprint": _fingerprint(slide)}
        write_json(outputs.record, report | origin)
        self._written[slide.stem.casefold()] = slide


def _same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _other_slide(record: Path, slide: Path) -> str | None:
    """The slide of an earlier run, unless it is this one, perhaps moved or saved again."""
    try:
        earlier = json.loads(record.read_bytes())
        if earlier["input_path"] == str(slide.resolve()):
            return None
        return (
            None if earlier["input_fingerprint"] == _fingerprint(slide) else earlier["input_path"]
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _fingerprint(slide: Path) -> str:
    """A hash of the file's size and its two ends."""
    size = slide.stat().st_size
    with slide.open("rb") as file:
        start = file.read(END_BYTES)
        file.seek(max(0, size - END_BYTES))
        return hashlib.sha256(b"%d" % size + start + file.read()).hexdigest()
