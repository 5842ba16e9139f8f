"""What all readers of label files share: their limits, and their one kind of error."""

import csv
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import shapely

from pathcli.errors import InputError, first_line
from pathcli.runtime.files import size_of

MAX_LABEL_BYTES = 32_000_000_000  # QuPath's export of a cell, indented, takes up to 6 kB
MAX_NUCLEI = 20_000_000  # a large, dense slide has 5 million


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turns the many ways in which a label file can be wrong into one error that names it."""
    try:
        if isinstance(source, Path):
            check_bytes(size_of(source))
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text; save it as CSV UTF-8 or GeoJSON") from error
    except KeyError as error:
        raise InputError(f"{source} has no {error}") from error
    except FileNotFoundError as error:
        raise InputError(f"{source} does not exist") from error
    except (
        OSError,
        EOFError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        OverflowError,
        RuntimeError,
        zlib.error,
        csv.Error,
        shapely.errors.ShapelyError,
    ) as error:
        raise InputError(f"{source}: {first_line(error)}") from error


def check_bytes(count: int) -> None:
    if count > MAX_LABEL_BYTES:
        raise ValueError(f"it is past the limit of {MAX_LABEL_BYTES / 1e9:g} GB; split it")


def check_rows(count: int) -> None:
    if count > MAX_NUCLEI:
        raise ValueError(f"it is past the limit of {MAX_NUCLEI:,} nuclei; split it")
