"""Joining the user's cells, from a table as it was, to its new rows."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from filecmp import cmp
from pathlib import Path

from pathcli.cohort.sheet import KEY, Row
from pathcli.formats.spreadsheet import unescaped
from pathcli.formats.writers import stem_of_result

NAMING = ("input", "region", "classification", "shape_hash", "command", *KEY)
OUTCOME = ("status", "error")

Sign = Callable[[Row], tuple[str, ...]]
"""What two rows of one subject have in common. It counts only if its first part is not blank."""


def joined(old: list[Row], new: list[Row], recorded: list[Row]) -> list[Row]:
    """`recorded` has a row for each result that has a record. Other old rows stay as they are."""
    left, partners = dict(enumerate(old)), dict[int, Row]()

    def pair(sign: Sign, among: Callable[[Row], bool] = bool) -> None:
        waiting = defaultdict(list)
        for number in filter(lambda number: among(left[number]), left):
            waiting[sign(left[number])].append(number)
        for number, row in enumerate(new):
            olds = (
                waiting[key] if waiting and number not in partners and (key := sign(row))[0] else []
            )
            if olds and not _are_namesakes(left[olds[0]], row):
                partners[number] = left.pop(olds.pop(0))

    # From the surest sign to the least sure.
    pair(lambda row: (_text(row, "shape_hash"), _result(row), _text(row, "region")))
    pair(lambda row: (_text(row, "shape_hash"), _result(row)))
    pair(lambda row: (_result(row), _text(row, "region"), _text(row, "nuclei")), _goes_by_name)
    pair(lambda row: (_result(row), _text(row, "region")), _goes_by_name)
    pair(lambda row: (*_slide(row), _text(row, "region")), _goes_by_name)
    # A slide that failed has moved since, or a spreadsheet has garbled a name.
    pair(lambda row: (Path(_slide(row)[0]).name, _slide(row)[2]), _failed_elsewhere)
    pair(lambda row: (_text(row, "tissue_mm2"), _text(row, "nuclei"), _slide(row)[2]), _is_gone)

    rows = [_updated(partners.get(number, {}), row) for number, row in enumerate(new)]
    superseded = {*map(_result, recorded), *map(_slide, recorded)}
    typed = [row for row in left.values() if not (row.get("input_path") or row.get("output"))]
    for row in (row for row in left.values() if row not in typed):
        if superseded.isdisjoint((_result(row), _slide(row))):
            rows.append(row)
        elif any(_users_cells(row).values()):  # of an annotation that is gone, say
            rows.append(_users_cells(row) | {name: row[name] for name in NAMING if name in row})
    return sorted(rows, key=lambda row: _slide(row)[:2]) + typed


def _updated(old: Row, new: Row) -> Row:
    """A row from a stored record has no status, since that is a run's to give."""
    had_figures = bool(old.get("nuclei"))
    if not new["output"]:  # a failure, where no record lies
        kept = old if had_figures else _users_cells(old)
        return new | kept | {name: new[name] for name in ("input", *OUTCOME)}
    row = _users_cells(old) | new
    if new.get("status") == "":
        failed = had_figures and old.get("status") == "failed"
        row["status"], row["error"] = ("failed", old.get("error", "")) if failed else ("ok", "")
    if new["cells"] and not Path(new["cells"]).is_absolute():  # an old record knows no more
        row["cells"] = old.get("cells") or new["cells"]
    return row


def _text(row: Row, name: str) -> str:
    return unescaped(row.get(name, ""))


def _result(row: Row) -> str:
    return _text(row, "output") and stem_of_result(Path(_text(row, "output")))


def _slide(row: Row) -> tuple[str, str, str]:
    """Rows of the first releases, and those that a user typed, have no `input_path`."""
    typed = _text(row, "input")
    path = row.get("input_path") or (typed and os.path.realpath(typed))
    return path, row.get("cells", ""), row.get("command", "")


def _goes_by_name(row: Row) -> bool:
    """An unnamed annotation's number passes to the next when it is deleted."""
    return not (row.get("shape_hash") and re.fullmatch(r"annotation \d+", _text(row, "region")))


def _is_gone(row: Row) -> bool:
    return bool(row.get("input_path")) and not os.path.lexists(row["input_path"])


def _failed_elsewhere(row: Row) -> bool:
    return row.get("status") == "failed" and not row.get("nuclei") and _is_gone(row)


def _are_namesakes(old: Row, new: Row) -> bool:
    """A result's name may have passed to another slide, and the user's cells must not."""
    first, second = (Path(row.get("input_path", "")) for row in (old, new))
    return first != second and first.is_file() and second.is_file() and not cmp(first, second)


def _users_cells(row: Row) -> Row:
    return {column: text for column, text in row.items() if isinstance(column, int)}
