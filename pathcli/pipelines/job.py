"""A command's work on one slide: the same on this machine and on a cluster's worker."""

import json
import platform
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from pathcli import __version__
from pathcli.errors import InputError, PathcliError, first_line
from pathcli.files import PathLike, fingerprint, stamp, write_json
from pathcli.journal import Journal
from pathcli.model import Model, reference_to
from pathcli.pipelines.destination import Destination, Outputs, origin
from pathcli.pipelines.roi import roi_file
from pathcli.runtime import Progress
from pathcli.slides.opening import files_of
from pathcli.workspace import short_hash, workspace

Report = dict[str, Any]
Loaded = TypeVar("Loaded")
RECORD_ONLY = ("input_path", "input_fingerprint", "output_fingerprint")


def failure(slide: Path, error: object) -> Report:
    return {"input": str(slide), "status": "failed", "error": str(error)}


@dataclass(frozen=True, kw_only=True)
class Job(ABC, Generic[Loaded]):
    """The options of a command. `Loaded` is its models, which load once for all slides."""

    destination: Destination
    model: PathLike | Model | None
    mpp: float | None
    mask: bool
    preview: bool
    force: bool
    in_batch: bool
    roi: Path | None = None

    @abstractmethod
    def load(self, device: str) -> Loaded: ...

    @abstractmethod
    def models(self, loaded: Loaded) -> list[Model | None]: ...

    @abstractmethod
    def work(self, slide: Path, loaded: Loaded, outputs: Outputs, journal: Journal) -> Report:
        """Writes the result and the preview, where `outputs` names them."""

    def settings(self, slide: Path) -> dict[str, Any]:
        """What decides the result, besides the slide and the models."""
        roi = self.roi and stamp(roi_file(self.roi, slide))
        return {"mpp": self.mpp, "mask": self.mask, "roi": roi, "format": self.destination.format}

    def place(self, slide: Path) -> Path | None:
        """The name that a job holds while it works. With none, its work cannot resume."""
        return self.destination.base(slide)

    def outputs(self, slide: Path) -> Outputs:
        return self.destination.outputs_for(slide, self.preview)

    def portable(self) -> Self:
        """For a process with another current folder."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        paths: dict[str, Any] = {k: v.absolute() for k, v in values.items() if isinstance(v, Path)}
        paths["model"] = self.model and reference_to(self.model)
        return replace(self, destination=self.destination.absolute(), **paths)

    def run(self, slide: Path, loaded: Loaded, progress: Progress) -> Report:
        """A failure is reported, not raised, so that the other slides go on."""
        try:
            if (place := self.place(slide)) is None:
                return self._timed(slide, loaded, self.outputs(slide), Journal(progress))
            waiting = f"{slide.name}, waiting for another job"
            with workspace(place, lambda: progress(waiting, 0, 1)) as scratch:
                return self._skip_or_resume(slide, loaded, scratch, progress)
        except PathcliError as error:
            return failure(slide, error)
        except OSError as error:
            return failure(slide, f"cannot write the result of {slide}: {error}")
        except Exception as error:
            return failure(slide, f"{slide}: unexpected {error!r:.300}")

    def _skip_or_resume(
        self, slide: Path, loaded: Loaded, scratch: Path, progress: Progress
    ) -> Report:
        key, outputs = self._key(slide, loaded), self.outputs(slide)
        earlier = _read_record(outputs)
        if not self.force and _is_finished(earlier, outputs, key):
            report = {name: value for name, value in earlier.items() if name not in RECORD_ONLY}
            return report | outputs.named() | {"input": str(slide), "skipped": True}

        # Devices round differently, so one does not continue another's work.
        kept = scratch / f"{key}.{_arithmetic(self.models(loaded))}"
        for left_over in set(scratch.iterdir()) - {kept}:
            left_over.unlink()
        drafts = Outputs(*(path and scratch / path.name for path in outputs))
        kept.touch()
        with kept.open("r+b") as file:
            report = self._timed(slide, loaded, drafts, Journal(progress, file))
        report |= outputs.named() | {"settings_hash": key}
        assert drafts.record
        written = drafts.result and fingerprint(drafts.result)
        write_json(drafts.record, report | origin(slide) | {"output_fingerprint": written})
        if "preview" in earlier and not self.preview:  # it shows the result that is replaced
            stale = replace(self, preview=True).outputs(slide).preview
            assert stale
            stale.unlink(missing_ok=True)
        for draft, final in zip(drafts, outputs, strict=True):
            if draft and final:
                draft.replace(final)
        return report

    def _timed(self, slide: Path, loaded: Loaded, outputs: Outputs, journal: Journal) -> Report:
        started = time.monotonic()
        report = self.work(slide, loaded, outputs, journal) | {"status": "ok"} | outputs.named()
        return report | {"seconds": round(time.monotonic() - started, 2)}

    def _key(self, slide: Path, loaded: Loaded) -> str:
        try:
            inputs = [*map(stamp, files_of(slide))], self.settings(slide)
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} does not exist") from error
        except OSError as error:
            raise InputError(f"cannot read {slide}: {first_line(error)}") from error
        hashes = [model and model.sha256 for model in self.models(loaded)]
        return short_hash(json.dumps([type(self).__name__, __version__, hashes, inputs]))


def _arithmetic(models: list[Model | None]) -> str:
    on_gpu = any(model and model.device.type == "cuda" for model in models)
    return "cuda" if on_gpu else platform.machine()


def _read_record(outputs: Outputs) -> Report:
    assert outputs.record
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(outputs.record.read_bytes()))
    return {}


def _is_finished(record: Report, outputs: Outputs, key: str) -> bool:
    """Whether an earlier run had the same settings, and its files are as it left them."""
    result, preview, _ = outputs
    with suppress(OSError, KeyError):
        return (
            record["settings_hash"] == key
            and (not result or record["output_fingerprint"] == fingerprint(result))
            and (not preview or ("preview" in record and preview.exists()))
        )
    return False
