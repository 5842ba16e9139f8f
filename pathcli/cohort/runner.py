"""Taking an analysis over many inputs."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from itertools import islice

from pathcli.analyses.analysis import Analysis, Report
from pathcli.cohort.destination import choose_destination
from pathcli.cohort.job import Job, Stopped
from pathcli.errors import UsageError
from pathcli.formats.records import report_of
from pathcli.inference.devices import usable_gpus
from pathcli.runtime.files import PathLike
from pathcli.runtime.progress import Progress
from pathcli.survey.survey import Input

SAVING_SHARE = 0.05  # of the time, at most, goes on rewriting the files that slides share


def run(
    load: Callable[[str], Analysis],
    inputs: Sequence[Input],
    out: PathLike | None,
    format: str | None,
    preview: bool,
    force: bool,
    device: str,
    progress: Progress,
    on_report: Callable[[Report], object] | None,
    scheduler: str | None = None,
    all_gpus: bool = False,
) -> list[Report]:
    """`load` gives the analysis on a device. The reports come in the inputs' order."""
    devices = _workers_devices(device, len(inputs), scheduler, all_gpus)
    analysis = load("cpu" if devices else device)  # a wrong model stops the run before any worker
    destination = choose_destination(analysis, out, format, inputs)
    destination.prepare(inputs)
    job = Job(analysis, destination, preview, force)
    if devices:
        from pathcli.cohort.cluster import run_on_cluster

        finished = run_on_cluster(job, inputs, scheduler, devices, progress)
    else:
        finished = _run_here(job, inputs, progress)

    records: dict[int, Report] = {}

    def save() -> None:
        if records:
            done = [(inputs[number], records[number]) for number in sorted(records)]
            destination.save(done, is_whole=len(records) == len(inputs))

    save_at = 0.0
    with closing(finished):
        try:
            for number, record in finished:
                records[number] = record | job.subject(inputs[number])
                if (now := time.monotonic()) > save_at and len(records) < len(inputs):
                    # Excel may have a table open. If it still has at the end, that is an error.
                    with suppress(OSError, UsageError):
                        save()
                    save_at = now + (time.monotonic() - now) / SAVING_SHARE
                if on_report:
                    on_report(report_of(records[number]))
        finally:
            save()
    return [report_of(records[number]) for number in range(len(inputs))]


def _workers_devices(device: str, slides: int, scheduler: str | None, all_gpus: bool) -> list[str]:
    """What Dask's workers run on; none, if the slides are done in this process."""
    has_dask = find_spec("distributed") is not None
    if scheduler and not has_dask:
        raise UsageError('--scheduler needs Dask; install it with pip install ".[cluster]"')
    if scheduler:
        return [device]
    spread = all_gpus and has_dask and device in ("auto", "cuda")
    gpus = [*islice(usable_gpus(), slides)] if spread else []
    return gpus if len(gpus) > 1 else []


def _run_here(
    job: Job, inputs: Sequence[Input], progress: Progress
) -> Generator[tuple[int, Report], None, None]:
    def guarded(task: str, done: int, total: int) -> None:
        try:
            progress(task, done, total)
        except Exception as error:  # the job would take it for the slide's fault
            raise Stopped(error) from error

    try:
        yield from enumerate(job.run(input, guarded) for input in inputs)
    except Stopped as stopped:
        raise stopped.args[0] from None
