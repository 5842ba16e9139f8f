"""One slide's files: whether they are finished, and what they may replace."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathcli.analyses.analysis import Report
from pathcli.formats.old_records import is_untouched_plot
from pathcli.formats.records import SUFFIX, Record, commit, kept
from pathcli.runtime.files import fingerprint

AREAS = "areas"  # a folder of its own, so that results/*.geojson is all nuclei


class Outputs(NamedTuple):
    """A slide that is only listed in a shared file, or printed, has no result or record file."""

    earlier: Report  # what the last run recorded
    preview: Path | None
    result: Path | None = None
    record: Record | None = None
    named_by_user: Path | None = None  # the one file that may be replaced whatever it holds
    in_tables: bool = True

    @property
    def areas(self) -> Path | None:
        """It goes with the preview."""
        return self._areas_path() if self.preview else None

    def named(self) -> Report:
        """As a report names them."""
        paths = {
            "output": self.result or self.named_by_user,
            "preview": self.preview,
            "areas": self.areas,
            "record": self.record and self.record.path,
        }
        return {name: str(path) for name, path in paths.items() if path}

    def recorded_files(self) -> list[Path]:
        names = (self.earlier[name] for name in ("output", "preview") if name in self.earlier)
        files = [self.result.with_name(Path(name).name) for name in names if self.result]
        return [
            path
            for path in (*files, "areas" in self.earlier and self._areas_path())
            if path and path.exists()
        ]

    def are_finished(self, settings_hash: str) -> bool:
        with suppress(OSError, KeyError):
            earlier, result, preview = self.earlier, self.result, self.preview
            return (
                earlier["settings_hash"] == settings_hash
                and (not result or earlier["output_fingerprint"] == fingerprint(result))
                and (not preview or ("preview" in earlier and preview.exists()))
            )
        return False

    def check_free(self) -> None:
        if self.record:
            self.record.check_replaceable(set(self._files()) - {self.named_by_user})
        elif self.preview and self.preview.exists() and not is_untouched_plot(self.preview):
            raise kept(self.preview)

    def commit(self, scratch: Path, report: Report) -> Report:
        """Puts the drafts in `scratch` in place."""
        if not (self.result and self.record):
            if self.preview:
                shutil.move(scratch / self.preview.name, self.preview)
            return report
        # Again, since the work may have taken hours.
        self._replace(record=Record.read(self.record.path)).check_free()
        report["output_fingerprint"] = fingerprint(scratch / self.result.name)
        report["in_tables"] = self.in_tables
        for stale in set(self.recorded_files()) - set(self._files()):
            if self.record.vouches_for(stale):  # a preview of the result that is replaced
                stale.unlink()
        commit(scratch, self.record.path, report, self._files())
        return report

    def _files(self) -> list[Path]:
        return [path for path in (self.result, self.preview, self.areas) if path]

    def _areas_path(self) -> Path | None:
        path = self.record and self.record.path
        return path.parent / AREAS / f"{path.name.removesuffix(SUFFIX)}.geojson" if path else None
