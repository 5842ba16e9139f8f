"""How the library, which prints nothing, tells of its work."""

import logging
from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many of its steps are finished, and how many there are."""

log = logging.getLogger("pathcli")
log.addHandler(logging.NullHandler())


def no_progress(task: str, done: int, total: int) -> None:
    """The default."""
