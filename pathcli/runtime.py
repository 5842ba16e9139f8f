"""The machine that a run has, and how a run reports its progress."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from pathcli.errors import UsageError

if TYPE_CHECKING:
    import torch

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many of its steps are finished, and how many there are."""


def no_progress(task: str, done: int, total: int) -> None:
    """The default: the library prints nothing."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_device(name: str) -> "torch.device":
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if name != "cpu" else []
    present = ["cpu", "cuda", *gpus] if gpus and torch.cuda.is_available() else ["cpu"]
    if name == "auto":
        return torch.device("cuda" if "cuda" in present else "cpu")
    if name not in present:
        raise UsageError(f"there is no device '{name}' here; use --device {' or '.join(present)}")
    return torch.device(name)
