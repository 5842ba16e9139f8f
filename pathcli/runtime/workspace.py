"""A hidden folder beside a result, which one job holds at a time and success removes."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pathcli.errors import InputError
from pathcli.runtime.files import short_hash

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def workspace(result: Path, on_wait: Callable[[], object] = dict) -> Iterator[Path]:
    """What an interrupted job leaves in it is there for the next. A bad input leaves nothing."""
    folder = result.with_name(f".pathcli-{short_hash(result.name.casefold())}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.with_suffix(".lock"), on_wait):
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
        try:
            yield folder
        except BaseException as error:
            if (is_new and isinstance(error, InputError)) or not any(folder.iterdir()):
                shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


@contextmanager
def _locked(path: Path, on_wait: Callable[[], object]) -> Iterator[None]:
    # A soft lock would outlive a killed job, and its slide would wait for ever.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        lock.acquire()
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    try:
        yield
    finally:
        with suppress(OSError):  # filelock leaves its file; a waiter notices that it has gone
            path.unlink()
        lock.release()
