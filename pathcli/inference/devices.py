"""Choosing a device, and running on it."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

import torch

from pathcli.errors import UsageError, first_line
from pathcli.runtime.progress import log

GPU_STREAMS = 2  # one copies a batch in or out while the other's is computed


def choose_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise UsageError(f"--device is auto, cpu, cuda or cuda:N, not '{name}'")
    if name == "auto":
        name = next(usable_gpus(), "cpu")
        if name == "cpu" and torch.cuda.device_count():
            log.warning(f"torch cannot run on the GPU ({_fault_of('cuda')}); using the CPU")
    elif name != "cpu" and (fault := _fault_of(name)):
        raise UsageError(f"cannot use {name} ({fault}); try --device cpu")
    return torch.empty(0, device=name).device


def usable_gpus() -> Iterator[str]:
    """Each is tried only when it is asked for, since that takes some of its memory."""
    gpus = (f"cuda:{number}" for number in range(torch.cuda.device_count()))
    return (gpu for gpu in gpus if not _fault_of(gpu))


def _fault_of(gpu: str) -> str:
    """A GPU or its driver may be too old for this build of torch: only running on it tells."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return ""


@contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """On a GPU, a thread gets a stream to itself, and half precision where that is fast."""
    if device.type != "cuda":
        yield
        return
    stream, fast = _streams(device).get(), torch.cuda.get_device_capability(device) >= (7, 0)
    try:
        with (
            torch.cuda.device(device),
            torch.cuda.stream(stream),
            torch.autocast("cuda", torch.float16, enabled=fast),
        ):
            yield
    finally:
        _streams(device).put(stream)


@cache
def _streams(device: torch.device) -> "SimpleQueue[torch.cuda.Stream]":
    """Kept from slide to slide, since torch caches memory by stream."""
    streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
    for _ in range(GPU_STREAMS):
        streams.put(torch.cuda.Stream(device))
    return streams
