"""Using the cores that a run really has."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import loky

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def usable_cores() -> int:
    """Unlike Python's own count, it heeds a container's CPU quota."""
    return loky.cpu_count()


def network_threads() -> int:
    """Torch's own count, which obeys OMP_NUM_THREADS but not a CPU quota."""
    import torch

    return min(torch.get_num_threads(), usable_cores())


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """`map` on threads, two results a thread ahead. `Executor.map` would read a whole slide."""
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
