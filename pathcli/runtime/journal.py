"""The steps of the work on one slide: reported as they finish, and kept so that it can resume.

The same input and settings take the same steps in the same order, so a journal is only a list of
their results. Each is a length and a zlib block, whose checksum shows where a kill cut it off.
"""

import os
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, BinaryIO, TypeVar

import safetensors.numpy
from numpy.typing import NDArray

from pathcli.runtime.progress import Progress, no_progress

SYNC_SECONDS = 2  # a killed process loses nothing that it wrote; a lost machine loses this much
LENGTH_BYTES = 4

Item = TypeVar("Item")
Arrays = dict[str, NDArray[Any]]
Steps = Generator[Arrays, None, None]


class Journal:
    def __init__(self, progress: Progress = no_progress, file: BinaryIO | None = None) -> None:
        """`file` is open to read and write, at its start. Without one, nothing is kept."""
        self._progress, self._file = progress, file
        self._replaying, self._synced_at = True, time.monotonic()

    def steps(
        self, task: str, items: Sequence[Item], work: Callable[[Sequence[Item]], Steps]
    ) -> Steps:
        """A result for each item. `work` gets those that have none yet. No `task`, no progress."""
        progress, kept = self._progress if task else no_progress, 0
        while kept < len(items) and (arrays := self._replay()) is not None:
            yield arrays
            kept += 1
        progress(task, kept, len(items))
        with closing(work(items[kept:])) as results:
            for done, arrays in enumerate(results, start=kept + 1):
                self._append(arrays)
                progress(task, done, len(items))
                yield arrays

    def _replay(self) -> Arrays | None:
        if not (self._file and self._replaying):
            return None
        start = self._file.tell()
        try:
            block = self._file.read(int.from_bytes(self._file.read(LENGTH_BYTES)))
            return safetensors.numpy.load(zlib.decompress(block))
        except zlib.error:
            self._replaying = False
            self._file.truncate(self._file.seek(start))
            return None

    def _append(self, arrays: Arrays) -> None:
        if self._file:
            in_order = {name: array.copy(order="C") for name, array in arrays.items()}
            block = zlib.compress(safetensors.numpy.save(in_order), 1)
            self._file.write(len(block).to_bytes(LENGTH_BYTES) + block)
            self._file.flush()
            if time.monotonic() - self._synced_at > SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()


NO_JOURNAL = Journal()
