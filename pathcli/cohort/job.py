"""An analysis of one slide, into its files: the same on this machine and on a cluster's worker."""

import json
import os
import platform
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathcli.analyses.analysis import Analysis, Report
from pathcli.cohort.destination import Destination
from pathcli.cohort.outputs import AREAS, Outputs
from pathcli.errors import InputError, PathcliError, UsageError, first_line
from pathcli.formats.annotations import roi_file
from pathcli.formats.records import write_record
from pathcli.formats.writers import write_result
from pathcli.runtime.files import fingerprint, short_hash, stamp
from pathcli.runtime.journal import Journal
from pathcli.runtime.progress import Progress
from pathcli.slides.opening import files_of
from pathcli.survey.survey import Input

# The oldest release whose results are this one's. Raise it with any change to what a stored model
# makes of a slide, so that earlier results are no longer skipped.
SAME_RESULTS_SINCE = "0.4.0"


class Stopped(BaseException):
    """Ends a job from outside. Like Ctrl-C, it is no slide's failure."""


def failure(error: object) -> Report:
    return {"status": "failed", "error": str(error)}


@dataclass(frozen=True)
class Job:
    analysis: Analysis
    destination: Destination
    preview: bool
    force: bool

    def subject(self, input: Input) -> Report:
        """By which a record says whose it is."""
        return {
            "input": str(input.slide),
            "command": self.analysis.command,
            "input_path": os.path.realpath(input.slide),
            "cells_path": os.path.realpath(input.cells) if input.cells else "",
        } | ({"cells": str(input.cells)} if input.cells else {})

    def run(self, input: Input, progress: Progress) -> Report:
        """The slide's record. A failure is reported, not raised, so that other slides go on."""
        slide, waiting = input.slide, f"{input.slide.name}, waiting for another job"
        try:
            with self.destination.workspace(slide, lambda: progress(waiting, 0, 1)) as scratch:
                own = self.subject(input) | self._fingerprints(input)
                outputs = self.destination.outputs(slide, own, self.preview)
                if not self.force and outputs.are_finished(own["settings_hash"]):
                    return self._skip(outputs, own)
                outputs.check_free()
                return outputs.commit(scratch, self._work(input, outputs, own, scratch, progress))
        except PathcliError as error:
            return failure(error)
        except OSError as error:
            return failure(f"cannot write the result of {slide}: {error}")
        except Exception as error:
            return failure(f"{slide}: unexpected {error!r:.300}")

    def _skip(self, outputs: Outputs, own: Report) -> Report:
        earlier, record = outputs.earlier, outputs.record
        now = earlier | own | outputs.named()
        if record and any(earlier.get(name) != own[name] for name in ("input_path", "command")):
            with suppress(UsageError):  # the slide has moved, and its record follows if it may
                record.check_replaceable(files := outputs.recorded_files())
                write_record(record.path, now, files)
        return now | {"skipped": True}

    def _work(
        self, input: Input, outputs: Outputs, own: Report, scratch: Path, progress: Progress
    ) -> Report:
        # Devices round differently, so one does not continue another's work.
        on_gpu = self.analysis.stage.detector.device.type == "cuda"
        kept = scratch / f"{own['settings_hash']}.{'cuda' if on_gpu else platform.machine()}"
        for left_over in set(scratch.iterdir()) - {kept}:
            shutil.rmtree(left_over) if left_over.is_dir() else left_over.unlink()
        kept.touch()
        started = time.monotonic()
        with kept.open("r+b") as file, self.analysis.open(input, Journal(progress, file)) as result:
            if outputs.result:
                write_result(scratch / outputs.result.name, result.content)
            if outputs.preview:
                result.draw_preview(scratch / outputs.preview.name)
            if outputs.areas:
                (scratch / AREAS).mkdir()
                write_result(scratch / AREAS / outputs.areas.name, result.areas())
            report = result.report() | {"status": "ok"} | outputs.named()
        return report | {"seconds": round(time.monotonic() - started, 2)} | own

    def _fingerprints(self, input: Input) -> Report:
        """Of the slide, and of all that decides its result."""
        slide, analysis = input.slide, self.analysis
        try:
            stamps = [*map(stamp, files_of(slide) or [slide])]
            roi = input.roi and stamp(roi_file(input.roi, slide))
            settings = {
                "mpp": input.mpp,
                "mask": input.mask,
                "roi": roi,
                "unchecked": input.unchecked,
            }
            settings |= {"format": self.destination.format} | analysis.settings(input)
        except FileNotFoundError as error:
            raise InputError(f"{error.filename} does not exist") from error
        except OSError as error:
            raise InputError(f"cannot read {slide}: {first_line(error)}") from error
        models = [model and model.sha256 for model in analysis.models()]
        key = [analysis.command, SAME_RESULTS_SINCE, models, stamps, settings]
        return {
            "settings_hash": short_hash(json.dumps(key)),
            "input_fingerprint": fingerprint(files_of(slide)[0]),
        }
