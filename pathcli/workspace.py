"""A hidden folder beside a result, which one job holds at a time and success removes."""

import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pathcli.errors import InputError

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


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
    """The system frees such a lock when its process dies, so a kill leaves none behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("ab") as file:
            try:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(file, fcntl.LOCK_EX)
                # Whoever held it has removed the file, and a third job may have made it anew.
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    continue
                if error.errno not in NO_LOCKS:
                    raise
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return
