"""Running a job on many slides."""

from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from pathcli.errors import UsageError
from pathcli.pipelines.job import Job, Report
from pathcli.pipelines.summary import Summary
from pathcli.runtime import Progress
from pathcli.slides.pixel_size import check_mpp

Finished = Generator[tuple[Path, Report], None, None]


def run_batch(
    job: Job[Any],
    slides: list[Path],
    summaries: Sequence[Summary],
    device: str,
    progress: Progress,
    on_report: Callable[[Report], object] | None,
    scheduler: str | None = None,
    all_gpus: bool = False,
) -> list[Report]:
    """The reports come in the slides' order; `on_report` hears them as they finish."""
    check_mpp(job.mpp)
    reports = {}
    with ExitStack() as stack:
        finished = _start(job, slides, device, progress, scheduler, all_gpus)
        for summary in summaries:
            stack.enter_context(summary)
        for slide, report in stack.enter_context(closing(finished)):
            reports[slide] = report
            for summary in summaries:
                summary.add(report)
            if on_report:
                on_report(report)
    return [reports[slide] for slide in slides]


def _start(
    job: Job[Any],
    slides: list[Path],
    device: str,
    progress: Progress,
    scheduler: str | None,
    all_gpus: bool,
) -> Finished:
    has_dask = find_spec("distributed") is not None
    if scheduler and not has_dask:
        raise UsageError('--scheduler needs Dask; install it with pip install "pathcli[cluster]"')
    spread = all_gpus and has_dask and device in ("auto", "cuda")
    gpus = [f"cuda:{n}" for n in range(torch.cuda.device_count() if spread else 0)][: len(slides)]
    if scheduler or len(gpus) > 1:
        from pathcli.pipelines.cluster import run_on_cluster

        job.load("cpu")  # a wrong model stops the run here, not on every worker
        return run_on_cluster(job, slides, scheduler, [device] if scheduler else gpus, progress)
    loaded = job.load(device)
    return ((slide, job.run(slide, loaded, progress)) for slide in slides)
