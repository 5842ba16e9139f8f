"""Where results go, and what they may replace."""

import filecmp
import json
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from pathcli.errors import InputError, UsageError
from pathcli.files import PathLike, fingerprint
from pathcli.nuclei.write import FORMATS, NUCLEI, Kind, format_of, is_result
from pathcli.slides.opening import files_of, name_of

SUMMARY, REGIONS = "summary.csv", "regions.csv"
CLASSIFIED = ".classified"


class Outputs(NamedTuple):
    """The record is put in place last, since it vouches for the others."""

    result: Path | None
    preview: Path | None
    record: Path | None

    def named(self) -> dict[str, str]:
        """As a report names them."""
        paths = {"output": self.result, "preview": self.preview}
        return {name: str(path) for name, path in paths.items() if path}


@dataclass(frozen=True)
class Destination:
    folder: Path
    format: str
    file: Path | None
    kind: Kind
    namesakes: dict[str, int]  # the batch's slides that share a name: each one's turn, from 1

    @classmethod
    def choose(
        cls, given: PathLike | None, format: str | None, inputs: list[Path], kind: Kind = NUCLEI
    ) -> "Destination":
        if not inputs:
            raise UsageError("name at least one slide, image or folder")
        if format is not None and format not in FORMATS:
            raise UsageError(f"--format is one of {', '.join(FORMATS)}, not '{format}'")
        out, namesakes = Path(given or ""), _namesakes(inputs)
        folders = [*out.parents] if out.suffix else [out, *out.parents]
        if blocking := next(filter(Path.is_file, folders), None):
            raise UsageError(f"--out needs {blocking} to be a folder, but it is a file")
        if out.is_dir() or not out.suffix:
            return cls(out, format or FORMATS[0], None, kind, namesakes)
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
        destination = cls(out.parent, named, out, kind, namesakes)
        destination.spare(inputs[0])
        return destination

    def spare(self, given: Path) -> None:
        """Names an input that no result may replace."""
        if self.file and _same_file(self.file, given):
            raise UsageError(f"--out {self.file} is an input; choose another name")

    def absolute(self) -> Self:
        return replace(self, folder=self.folder.absolute(), file=self.file and self.file.absolute())

    def base(self, slide: Path) -> Path:
        """The result's path, less its extension."""
        return self.folder / (stem_of_result(self.file) if self.file else name_of(slide) or "slide")

    def outputs_for(self, slide: Path, preview: bool, cells: Path | None = None) -> Outputs:
        """A name that the user typed may replace any file; one derived from a slide's may not."""
        stem = self.base(slide).name
        if cells and not self.file:
            while self._is_taken(stem, cells):
                stem += CLASSIFIED
        result, picture, record = (
            self.folder / f"{stem}.{end}" for end in (self.format, "preview.png", "run.json")
        )
        if not self.file:
            self._check_free(slide, result, record)
        return Outputs(self.file or result, picture if preview else None, record)

    def _check_free(self, slide: Path, result: Path, record: Path) -> None:
        if other := self._other_slide(record, slide):
            raise InputError(
                f"{slide} has the same name as {other}; rename one, or give it its own --out"
            )
        if result.name.casefold() in (SUMMARY, REGIONS):
            raise InputError(
                f"the result of {slide} would be named {result.name}; give it its own --out"
            )
        if result.exists() and not is_result(result, self.kind):
            raise InputError(
                f"{result} exists and is not a pathcli result of this kind; "
                "move it, or choose another --out"
            )

    def _other_slide(self, record: Path, slide: Path) -> str | None:
        """The slide of an earlier result, unless it is this one, perhaps moved or saved again."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier, own = json.loads(record.read_bytes()), origin(slide)
            path = earlier["input_path"]
            moved = earlier["input_fingerprint"] == own["input_fingerprint"]
            if path == own["input_path"]:
                return None
            if moved and Path(path).is_file():  # two pictures may differ only in the middle
                moved = filecmp.cmp(path, slide)
            if path in self.namesakes or not moved:
                return path
        return None

    def _is_taken(self, stem: str, cells: Path) -> bool:
        """Typed cells replace only an earlier typing of the same cells."""
        result, record = (self.folder / f"{stem}.{end}" for end in (self.format, "run.json"))
        if _same_file(result, cells):
            return True
        try:
            return not _same_file(Path(json.loads(record.read_bytes())["cells"]), cells)
        except (OSError, ValueError, KeyError, TypeError):
            return result.exists() or record.exists()


def stem_of_result(path: Path) -> str:
    return path.name[: -len(f".{format_of(path)}")] or "nuclei"


def origin(slide: Path) -> dict[str, str]:
    """By which a record knows its slide again."""
    own = fingerprint(files_of(slide)[0])
    return {"input_path": os.path.realpath(slide), "input_fingerprint": own}


def _namesakes(slides: list[Path]) -> dict[str, int]:
    by_name = defaultdict(list)
    for slide in slides:
        by_name[name_of(slide).casefold()].append(os.path.realpath(slide))
    return {p: n for same in by_name.values() if same[1:] for n, p in enumerate(same, start=1)}


def _same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
