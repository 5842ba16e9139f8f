"""Sending slides to Dask's workers, which read and write the same file system."""

import logging
import pickle
import secrets
import threading
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker

from pathcli import __version__
from pathcli.allocator import keep_freed_memory
from pathcli.errors import UsageError, first_line
from pathcli.pipelines.job import Job, Report, failure
from pathcli.runtime import Progress

CONNECT_SECONDS = 15

_loading = threading.Lock()


class Abandoned(BaseException):
    """The command that sent a slide has been stopped. Like Ctrl-C, it is no slide's failure."""


def run_on_cluster(
    job: Job[Any], slides: list[Path], scheduler: str | None, devices: list[str], progress: Progress
) -> Generator[tuple[Path, Report], None, None]:
    """Without a `scheduler`, a worker is started here for each of the `devices`."""
    with ExitStack() as stack:
        cluster = scheduler or stack.enter_context(_local_cluster(len(devices)))
        try:
            client = stack.enter_context(Client(cluster, timeout=CONNECT_SECONDS))
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise UsageError(
                f"cannot reach a Dask scheduler at {scheduler} ({first_line(error)})"
            ) from error
        # The token makes a worker load the model again for each command, in case it has changed.
        packed = pickle.dumps((job.portable(), secrets.token_hex()))
        futures = client.map(
            _run_slide,
            [slide.absolute() for slide in slides],
            pure=False,
            packed=packed,
            devices=devices,
            version=__version__,
        )
        sent = dict(zip(futures, slides, strict=True))
        progress("slides", 0, len(slides))
        for done, future in enumerate(as_completed(futures), start=1):
            slide = sent[future]
            try:
                report = future.result() | {"input": str(slide)}
            except KilledWorker:
                report = failure(
                    slide, f"each worker that took {slide} died; give them more memory"
                )
            except (Exception, CancelledError) as error:
                report = failure(slide, f"the cluster did not finish {slide}: {first_line(error)}")
            yield slide, report
            progress("slides", done, len(slides))


def _local_cluster(workers: int) -> LocalCluster:
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        security=True,  # or anyone on a shared machine could run code as this user
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # for its status pages
        silence_logs=logging.ERROR,
    )


def _run_slide(slide: Path, packed: bytes, devices: list[str], version: str) -> Report:
    if version != __version__:
        raise UsageError(f"a worker has pathcli {__version__}; install {version} on all of them")
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def stop_if_abandoned(*_: object) -> None:
        if task.state == "cancelled":  # Dask cannot interrupt a thread
            raise Abandoned

    with _loading:
        job, loaded = _unpack(packed, devices[int(worker.name) if devices[1:] else 0])
    try:
        return job.run(slide, loaded, stop_if_abandoned)
    except Abandoned:
        return failure(slide, "the command was stopped")


@lru_cache(maxsize=2)
def _unpack(packed: bytes, device: str) -> tuple[Job[Any], Any]:
    keep_freed_memory()
    job, _ = pickle.loads(packed)
    return job, job.load(device)
