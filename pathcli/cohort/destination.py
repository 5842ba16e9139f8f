"""Where a run's results go: a folder, a file that the user named, or nowhere."""

import filecmp
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pathcli.analyses.analysis import Analysis, Report
from pathcli.cohort.outputs import Outputs
from pathcli.cohort.tables import check_tables, save_tables
from pathcli.errors import InputError, UsageError
from pathcli.formats.records import SUFFIX, Record, drafting, report_of, sealed
from pathcli.formats.writers import FORMATS, format_of, stem_of_result, write_result
from pathcli.runtime.files import PathLike, put_in_place, short_hash, write_json
from pathcli.slides.opening import name_of
from pathcli.survey.survey import Input

Done = Sequence[tuple[Input, Report]]


@dataclass
class Destination:
    """By itself it keeps nothing but previews."""

    analysis: Analysis
    folder: Path
    format: str
    namesakes: dict[str, int]  # the batch's slides that share a name: each one's turn, from 1

    def workspace(self, slide: Path, on_wait: Callable[[], object]) -> AbstractContextManager[Path]:
        return _temporary_folder()

    def outputs(self, slide: Path, own: Report, preview: bool) -> Outputs:
        """`own` is the start of the slide's new record."""
        turn = self.namesakes.get(own["input_path"], 1)
        stem = name_of(slide) + (f"-{turn}" if turn > 1 else "")
        return Outputs({}, self._preview(stem) if preview else None)

    def prepare(self, inputs: Sequence[Input]) -> None:
        """Refuses, before any work, what would stop the results from being saved."""

    def save(self, done: Done, is_whole: bool) -> None:
        """Writes the files that the slides share. It is called now and then, and at the end."""

    def _preview(self, stem: str) -> Path:
        return self.folder / f"{stem}.{self.analysis.preview_suffix}"

    def _record_of(self, result: Path) -> Record:
        """STEM.run.json, or STEM.EXTENSION.run.json where that belongs to something else."""
        names = stem_of_result(result), result.name
        short, long = (Record.read(self.folder / f"{name}{SUFFIX}") for name in names)
        is_own = any(Path(own.get("output", "")).name == result.name for own in short.entries)
        return short if is_own or not (long.entries or os.path.lexists(short.path)) else long

    def _beside(self, result: Path, preview: bool) -> Outputs:
        record = self._record_of(result)
        picture = self._preview(record.path.name.removesuffix(SUFFIX)) if preview else None
        return Outputs(record.fields, picture, result, record)


class Folder(Destination):
    """A result for each slide, named after it, and the cohort's tables."""

    def workspace(self, slide: Path, on_wait: Callable[[], object]) -> AbstractContextManager[Path]:
        return drafting(self.folder / (name_of(slide) or "slide"), on_wait)

    def outputs(self, slide: Path, own: Report, preview: bool) -> Outputs:
        stem = name_of(slide) or "slide"
        while self._is_other_work(stem, slide, own):
            stem += f".{self.analysis.tag}"
        result = self.folder / f"{stem}.{self.format}"
        if result.name.casefold() in (table.name for table in self.analysis.tables):
            raise InputError(
                f"the result of {slide} would be named {result.name}; give it its own --out"
            )
        return self._beside(result, preview)

    def prepare(self, inputs: Sequence[Input]) -> None:
        check_tables(self.folder, self.analysis.tables, any(input.roi for input in inputs))

    def save(self, done: Done, is_whole: bool) -> None:
        save_tables(self.folder, self.analysis.tables, [record for _, record in done], is_whole)

    def _is_other_work(self, stem: str, slide: Path, own: Report) -> bool:
        """Whether another command, or other cells, have taken that name."""
        result = self.folder / f"{stem}.{self.format}"
        short = self.folder / f"{stem}{SUFFIX}"
        if not (earlier := self._record_of(result).fields or Record.read(short).fields):
            return bool(own["cells_path"]) and result.exists()
        if not self._is_same_slide(earlier, slide, own):
            if own["cells_path"]:
                return True
            raise InputError(
                f"{slide} has the same name as {earlier['input_path']}; "
                "rename one, or give it its own --out"
            )
        differs = any(earlier[name] != own[name] for name in ("command", "cells_path"))
        return differs and earlier.get("settings_hash") != own["settings_hash"]

    def _is_same_slide(self, earlier: Report, slide: Path, own: Report) -> bool:
        """It may have been moved, or saved again."""
        path = earlier["input_path"]
        if path == own["input_path"] or path in self.namesakes:
            return bool(path == own["input_path"])
        # Two pictures may differ only in the middle.
        return earlier.get("input_fingerprint") == own["input_fingerprint"] and (
            not Path(path).is_file() or filecmp.cmp(path, slide)
        )


@dataclass
class NamedFile(Destination):
    """One slide's result."""

    file: Path

    def workspace(self, slide: Path, on_wait: Callable[[], object]) -> AbstractContextManager[Path]:
        return drafting(self.folder / stem_of_result(self.file), on_wait)

    def outputs(self, slide: Path, own: Report, preview: bool) -> Outputs:
        outputs = self._beside(self.file, preview)
        # Named as a folder's result would be, it is one of them.
        listed = stem_of_result(self.file) == name_of(slide)
        return outputs._replace(named_by_user=self.file, in_tables=listed)

    def save(self, done: Done, is_whole: bool) -> None:
        tables, (record,) = self.analysis.tables, (record for _, record in done)
        if record.get("in_tables") and (self.folder / tables[0].name).exists():
            with suppress(UsageError):  # the table is the user's own
                save_tables(self.folder, tables, [record], is_whole)

    def prepare(self, inputs: Sequence[Input]) -> None:
        for input in inputs if self.file.exists() else ():
            roi = input.roi / self.file.name if input.roi and input.roi.is_dir() else input.roi
            given = (path for path in (input.slide, roi, input.cells) if path and path.exists())
            if any(map(self.file.samefile, given)):
                raise UsageError(f"--out {self.file} is an input; choose another name")


@dataclass
class SharedFile(NamedFile):
    """One file that lists all slides, built from one file that lists their records."""

    earlier: dict[str, Report] = field(default_factory=dict)  # by `input_path`

    def workspace(self, slide: Path, on_wait: Callable[[], object]) -> AbstractContextManager[Path]:
        place = short_hash(f"{self.file.name} {os.path.realpath(slide)}")
        return drafting(self.folder / place, on_wait)

    def outputs(self, slide: Path, own: Report, preview: bool) -> Outputs:
        picture = Destination.outputs(self, slide, own, preview).preview
        return Outputs(self.earlier.get(own["input_path"], {}), picture, named_by_user=self.file)

    def prepare(self, inputs: Sequence[Input]) -> None:
        super().prepare(inputs)
        (record := self._record_of(self.file)).check_replaceable([])
        self.earlier = {own["input_path"]: own for own in record.results()}

    def save(self, done: Done, is_whole: bool) -> None:
        """A slide that fails keeps its earlier call, beside the error."""
        if self.file.exists() and all(own["status"] != "ok" for _, own in done):
            return
        entries = {} if is_whole else self.earlier.copy()  # a run that ends early forgets nothing
        for _, own in done:
            path = own["input_path"]
            entries[path] = own if own["status"] == "ok" else self.earlier.get(path, own)
        with drafting(self.folder / stem_of_result(self.file)) as scratch:
            (record := self._record_of(self.file)).check_replaceable([])
            named = {"output": str(self.file)}
            write_json(record.path, [sealed(own | named) for own in entries.values()])
            if is_whole:
                listed = [(i, report_of(entries[own["input_path"]] | own)) for i, own in done]
                write_result(scratch / self.file.name, self.analysis.listing(listed))
                put_in_place(scratch / self.file.name, self.file)


def choose_destination(
    analysis: Analysis, given: PathLike | None, format: str | None, inputs: Sequence[Input]
) -> Destination:
    if format is not None and format not in FORMATS:
        raise UsageError(f"--format is one of {', '.join(FORMATS)}, not '{format}'")
    out, namesakes = Path(given or ""), _namesakes(inputs)
    # The dot in results_v0.3 starts no extension.
    is_folder = str(given).endswith(("/", os.sep)) or not re.match(r"\.[^\W\d]", out.suffix)
    if blocking := next(filter(Path.is_file, [out] * is_folder + [*out.parents]), None):
        raise UsageError(f"--out needs {blocking} to be a folder, but it is a file")
    if is_folder or out.is_dir():
        kind = Destination if analysis.lists_inputs and not given else Folder
        return kind(analysis, out, format or "geojson", namesakes)
    if not (named := format_of(out)):
        raise UsageError(
            f"--out {out} has an unknown extension; "
            f"use .{', .'.join(FORMATS)}, or end a folder's name with /"
        )
    if format not in (None, named):
        raise UsageError(f"--format {format} contradicts --out {out}; drop one of them")
    if len(inputs) > 1 and not analysis.lists_inputs:
        raise UsageError(
            f"--out {out} is one file, but there are {len(inputs)} inputs; give a folder"
        )
    named_kind = SharedFile if analysis.lists_inputs else NamedFile
    return named_kind(analysis, out.parent, named, namesakes, out)


def _namesakes(inputs: Sequence[Input]) -> dict[str, int]:
    by_name = defaultdict(list)
    for input in inputs:
        by_name[name_of(input.slide).casefold()].append(os.path.realpath(input.slide))
    return {p: n for same in by_name.values() if same[1:] for n, p in enumerate(same, start=1)}


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
