"""What all readers of label files share: their limits, and their one kind of error."""

import csv
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TypeVar

import shapely

from pathcli.errors import InputError, first_line
from pathcli.runtime.files import size_of

MAX_LABEL_BYTES = 32_000_000_000  # QuPath's export of a cell, indented, takes up to 6 kB
MAX_NUCLEI = 20_000_000  # a large, dense slide has 5 million
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    shapely.errors.ShapelyError,
)

Item = TypeVar("Item")


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turns the many ways in which a label file can be wrong into one error that names it."""
    try:
        if isinstance(source, Path):
            check_bytes(size_of(source))
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text; save it with the encoding UTF-8") from error
    except KeyError as error:
        raise InputError(f"{source} has no {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{source} does not exist") from error
    except (*MALFORMED, OSError, EOFError, RuntimeError, zlib.error, csv.Error) as error:
        raise InputError(f"{source}: {first_line(error)}") from error


def in_chunks(items: Iterable[Item], size: int = 64) -> Iterator[list[Item]]:
    """Features that are held for longer keep the garbage collector busy for half of a run."""
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def check_bytes(count: int) -> None:
    if count > MAX_LABEL_BYTES:
        raise ValueError(f"it is past the limit of {MAX_LABEL_BYTES / 1e9:g} GB; split it")


def check_rows(count: int) -> None:
    if count > MAX_NUCLEI:
        raise ValueError(f"it is past the limit of {MAX_NUCLEI:,} nuclei; split it")
