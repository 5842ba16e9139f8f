"""Sending slides to Dask's workers, which read and write the same file system."""

import io
import logging
import pickle
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, LocalCluster, get_worker

from pathcli import __version__
from pathcli.analyses.analysis import Report
from pathcli.cohort.job import Job, Stopped, failure
from pathcli.errors import ModelError, UsageError, first_line
from pathcli.inference.loading import load_model
from pathcli.inference.model import Model
from pathcli.runtime.allocator import keep_freed_memory
from pathcli.runtime.progress import Progress
from pathcli.survey.survey import Input

CONNECT_SECONDS = 15
NO_WORKER_SECONDS = 60  # a worker that is restarted is back well within this
POLL_SECONDS = 0.1

_loading = threading.Lock()


def run_on_cluster(
    job: Job, inputs: Sequence[Input], scheduler: str | None, devices: list[str], progress: Progress
) -> Generator[tuple[int, Report], None, None]:
    """Without a `scheduler`, a worker is started here for each of the `devices`."""
    last_seen = float("inf")  # the first worker may wait in a queue for hours

    def has_workers() -> bool:
        nonlocal last_seen
        with suppress(OSError):
            last_seen = time.monotonic() if client.nthreads() else last_seen
        return time.monotonic() - last_seen < NO_WORKER_SECONDS

    def send(numbers: Sequence[int]) -> Iterator[tuple[int, Report | None]]:
        """No report where the slide's workers died."""
        shared = {"job": _pack(job), "devices": devices, "version": __version__}
        futures = client.map(_run_slide, [_pack(inputs[n]) for n in numbers], pure=False, **shared)
        pending = dict(zip(numbers, futures, strict=True))
        if len(numbers) == len(inputs):
            progress("slides" if client.nthreads() else "waiting for a worker", 0, len(inputs))
        while pending and has_workers():
            time.sleep(POLL_SECONDS)
            for number in [number for number, future in pending.items() if future.done()]:
                yield number, _outcome(pending.pop(number), inputs[number].slide)
        for number in pending:
            yield (
                number,
                failure(f"the cluster has no worker left to finish {inputs[number].slide}"),
            )

    def outcomes() -> Iterator[tuple[int, Report]]:
        # Dask blames all that a dead worker held or awaited, so each of those is tried alone.
        suspects = []
        for number, report in send(range(len(inputs))):
            if report:
                yield number, report
            else:
                suspects.append(number)
        for suspect in suspects:
            died = f"each worker that took {inputs[suspect].slide} died; give them more memory"
            yield from ((number, report or failure(died)) for number, report in send([suspect]))

    with ExitStack() as stack:
        cluster = scheduler or stack.enter_context(_local_cluster(len(devices)))
        try:
            client = stack.enter_context(Client(cluster, timeout=CONNECT_SECONDS))
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise UsageError(
                f"cannot reach a Dask scheduler at {scheduler} ({first_line(error)})"
            ) from error
        for done, outcome in enumerate(outcomes(), start=1):
            yield outcome
            progress("slides", done, len(inputs))


def _outcome(future: Any, slide: Path) -> Report | None:
    try:
        return future.result()
    except KilledWorker:
        return None
    except (Exception, CancelledError) as error:
        return failure(f"the cluster did not finish {slide}: {first_line(error)}")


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


def _run_slide(input: bytes, job: bytes, devices: list[str], version: str) -> Report:
    if version != __version__:
        raise UsageError(f"a worker has pathcli {__version__}; install {version} on all of them")
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]

    def stop_if_abandoned(*_: object) -> None:
        if task.state == "cancelled":  # Dask cannot interrupt a thread
            raise Stopped

    device = devices[int(worker.name) if devices[1:] else 0]
    with _loading:
        loaded = _load_job(job, device)
    try:
        return loaded.run(_unpack(input, device), stop_if_abandoned)
    except Stopped:
        return failure("the command was stopped")


@lru_cache(maxsize=2)
def _load_job(job: bytes, device: str) -> Job:
    keep_freed_memory()
    return _unpack(job, device)


def _pack(value: object) -> bytes:
    """For another current folder and device: paths become absolute, and models their names."""

    class Packer(pickle.Pickler):
        def persistent_id(self, part: object) -> object:
            if isinstance(part, Model):
                return part.source, part.name, part.sha256
            return str(part.absolute()) if isinstance(part, Path) else None

    Packer(packed := io.BytesIO()).dump(value)
    return packed.getvalue()


def _unpack(packed: bytes, device: str) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, part: Any) -> object:
            if isinstance(part, str):
                return Path(part)
            source, name, sha256 = part
            if (model := load_model(source, device)).sha256 != sha256:
                raise ModelError(f"{source} is another model on the worker")
            return replace(model, name=name)

    return Unpacker(io.BytesIO(packed)).load()
