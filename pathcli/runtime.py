"""The device that a run uses, and how it reports its progress."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from pathcli.errors import UsageError, first_line

if TYPE_CHECKING:
    import torch

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many of its steps are finished, and how many there are."""


def no_progress(task: str, done: int, total: int) -> None:
    """The default: the library prints nothing."""


def choose_device(name: str) -> "torch.device":
    import torch

    if name == "cpu":
        return torch.device("cpu")
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UsageError(f"--device is auto, cpu, cuda or cuda:N, not '{name}'")
    try:
        # A GPU may be present yet too old for this build of torch: only running on it tells.
        return torch.ones(1, device="cuda" if name == "auto" else name).add(1).device
    except (RuntimeError, AssertionError) as error:
        if name == "auto":
            return torch.device("cpu")
        raise UsageError(f"cannot use {name} ({first_line(error)}); try --device cpu") from error
