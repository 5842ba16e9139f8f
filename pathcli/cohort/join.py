"""Joining the user's cells, from a table as it was, to its new rows."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from filecmp import cmp
from pathlib import Path

from pathcli.analyses.analysis import Table
from pathcli.cohort.sheet import KEY, Row
from pathcli.formats.spreadsheet import unescaped
from pathcli.formats.writers import stem_of_result

NAMING = ("input", "region", "classification", "command", *KEY)
OUTCOME = ("status", "error")


def joined(table: Table, old: list[Row], new: list[Row], recorded: list[Row]) -> list[Row]:
    """`recorded` has a row for each result that has a record. Other old rows stay as they are."""

    def slide(row: Row) -> tuple[str, str, str]:
        """Rows of earlier releases, and those that a user typed, lack some of these."""
        typed, output = _text(row, "input"), _text(row, "output")
        cells = row.get("cells") or output * (".classified" in output and not row.get("command"))
        command = row.get("command") or table.commands[-1 if cells else 0]
        return row.get("input_path") or (typed and os.path.realpath(typed)), cells, command

    # A slide may have moved, and annotations may share a name.
    identities: list[Callable[[Row], Hashable]] = [
        lambda row: _result(row) and (_result(row), _text(row, "region"), row.get("nuclei")),
        lambda row: _result(row) and (_result(row), _text(row, "region")),
        lambda row: (slide(row), _text(row, "region")),
    ]
    left, partners = dict(enumerate(old)), dict[int, Row]()
    for identity in identities:
        waiting = defaultdict[Hashable, deque[int]](deque)
        for number, row in left.items():
            waiting[identity(row)].append(number)
        for number, row in enumerate(new):
            olds = waiting[key] if number not in partners and (key := identity(row)) else None
            if olds and not _are_namesakes(left[olds[0]], row):
                partners[number] = left.pop(olds.popleft())

    rows = [_updated(partners.get(number, {}), row) for number, row in enumerate(new)]
    superseded = {*map(_result, recorded), *map(slide, recorded)}
    for row in left.values():
        if superseded.isdisjoint((_result(row), slide(row))):
            rows.append(row)
        elif any(_users_cells(row).values()):  # of an annotation that is gone, say
            rows.append(_users_cells(row) | {name: row.get(name, "") for name in NAMING})
    return sorted(rows, key=lambda row: (not slide(row)[0], slide(row)[:2]))


def _are_namesakes(old: Row, new: Row) -> bool:
    """A result's name may have passed to another slide, and the user's cells must not."""
    first, second = (Path(row.get("input_path", "")) for row in (old, new))
    return first != second and first.is_file() and second.is_file() and not cmp(first, second)


def _updated(old: Row, new: Row) -> Row:
    if not new["output"]:  # a failure, where no record lies
        return new | old | {name: new[name] for name in ("input", *OUTCOME)}
    if new.get("status") == "":  # not of this run, so the failure of an earlier rerun stands
        failed = old.get("error") and old.get("nuclei")
        new["status"], new["error"] = ("failed", old["error"]) if failed else ("ok", "")
    if new["cells"] and not Path(new["cells"]).is_absolute():  # an old record knows no more
        new["cells"] = old.get("cells") or new["cells"]
    return _users_cells(old) | new


def _text(row: Row, name: str) -> str:
    return unescaped(row.get(name, ""))


def _result(row: Row) -> str:
    return _text(row, "output") and stem_of_result(Path(_text(row, "output")))


def _users_cells(row: Row) -> Row:
    return {column: text for column, text in row.items() if isinstance(column, int)}
