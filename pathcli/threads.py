"""Using the cores that a run really has."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """A container with a CPU quota still sees all of its host's cores."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = map(int, CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores
    return min(cores, math.ceil(quota / period))


def network_threads() -> int:
    """Torch's own count, which obeys OMP_NUM_THREADS but not a CPU quota."""
    import torch

    return min(torch.get_num_threads(), usable_cores())


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map` on threads, in order, through a queue of at most two results a thread."""
    pool = ThreadPoolExecutor(threads)
    queue: deque[Future[Result]] = deque()
    try:
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) >= 2 * threads:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
