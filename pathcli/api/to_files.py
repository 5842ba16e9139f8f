"""Each analysis joined to the runner.

All three return what the command's `--json` prints: a report for each input. One that fails gets
`status` "failed" and an `error`, and the rest go on.
"""

from collections.abc import Callable, Iterable
from functools import partial

from pathcli.analyses.analysis import Report
from pathcli.analyses.classify import Classify
from pathcli.analyses.detect import Detect
from pathcli.analyses.subtype import Subtype
from pathcli.cohort.inputs import expand_inputs
from pathcli.cohort.runner import run
from pathcli.inference.model import Model
from pathcli.runtime.files import PathLike
from pathcli.runtime.progress import Progress, no_progress


def detect_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    format: str | None = None,
    roi: PathLike | None = None,
    mask: bool = True,
    outlines: PathLike | bool = False,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    threshold: float | None = None,
    force: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
    all_gpus: bool = False,
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli detect` does, and return a report for each input."""
    load = partial(Detect, model, outlines=outlines, threshold=threshold)
    slides = expand_inputs(inputs, mpp, mask, unchecked, roi)
    return run(
        load, slides, out, format, preview, force, device, progress, on_report, scheduler, all_gpus
    )


def classify_to_files(
    slide: PathLike,
    cells: PathLike | None = None,
    out: PathLike | None = None,
    *,
    format: str | None = None,
    mask: bool = True,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    force: bool = False,
    device: str = "auto",
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli classify` does, and return a report for each input."""
    load, slides = partial(Classify, model), expand_inputs(slide, mpp, mask, unchecked, cells=cells)
    return run(load, slides, out, format, preview, force, device, progress, on_report)


def subtype_to_files(
    inputs: PathLike | Iterable[PathLike],
    out: PathLike | None = None,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    preview: bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    force: bool = False,
    device: str = "auto",
    scheduler: str | None = None,
    all_gpus: bool = False,
    progress: Progress = no_progress,
    on_report: Callable[[Report], object] | None = None,
) -> list[Report]:
    """Do what `pathcli subtype` does, and return a report for each input."""
    load, slides = partial(Subtype, model), expand_inputs(inputs, mpp, mask, unchecked, roi)
    return run(
        load, slides, out, None, preview, force, device, progress, on_report, scheduler, all_gpus
    )
