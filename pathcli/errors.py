"""Every error that pathcli raises on purpose. A message names the cause and the cure."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class PathcliError(Exception):
    """The base of the three below."""


class UsageError(PathcliError):
    """The call itself is wrong: an option, a recipe, an output path."""


class InputError(PathcliError):
    """A slide, a label file or a data set cannot be used."""


class ModelError(PathcliError):
    """A model cannot be loaded, or gave numbers that are not finite."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_invalid(error: "ValidationError") -> str:
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
        for fault in error.errors()
    )
