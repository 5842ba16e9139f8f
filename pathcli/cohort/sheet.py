"""A cohort's table as a file, in which the user's columns lie among pathcli's."""

import csv
import io
from collections.abc import Collection
from itertools import dropwhile, pairwise, takewhile
from pathlib import Path

from pathcli.analyses.analysis import Table
from pathcli.errors import UsageError
from pathcli.formats.spreadsheet import unescaped

KEY = ("input_path", "cells")
PREFIX = "pathcli_"  # before a new column of ours whose name the user has taken

Row = dict[str | int, str]
"""pathcli's cells by the names of their columns, and the user's by position."""


class Sheet:
    """It is read with `csv`, since pandas renames blank and repeated headings."""

    def __init__(self, path: Path, table: Table, known_classes: Collection[str] = ()) -> None:
        """`known_classes` are the records', for a table from before there was a column of them."""
        self._path, self._table = path, table
        self._header, self._lines, self._mark = _read(path, table)
        # Either sign will do, since a user may have deleted a column.
        self.is_current = bool(self._cells("command") & set(table.commands)) or all(
            self._heading(name) in self._header for name in ("model_sha256", "classes")
        )
        if (
            self.is_current
            and (commands := self._cells("command"))
            and commands.isdisjoint(table.commands)
        ):
            raise UsageError(f"{path} lists {min(commands)}'s results; choose another --out")
        listed = self._cells("classes") if self.is_current else ()
        classes = "|".join(listed or known_classes or self._classes_by_place())
        spellings = f"|{classes}|{classes.replace(' ', '.')}|"  # the second is R's
        names = [*table.first, *table.last, *KEY, *(table.added if self.is_current else ())]
        names += [
            name
            for name in (heading.removeprefix(PREFIX) for heading in self._header)
            for prefix in table.by_class
            if classes and name.startswith(prefix) and f"|{name[len(prefix) :]}|" in spellings
        ]
        ours = {self._position(name): name for name in names if self._heading(name) in self._header}
        self._columns = [ours.get(position, position) for position in range(len(self._header))]
        self.rows: list[Row] = [dict(zip(self._columns, line, strict=True)) for line in self._lines]
        for row in self.rows:
            _complete(row, table, classes)

    def write(self, draft: Path, rows: list[Row]) -> None:
        """With commas, and each of the user's columns after the one that it followed."""
        table = self._table
        named = [name for name in {k: 0 for row in rows for k in row} if isinstance(name, str)]
        by_class = [k for prefix in table.by_class for k in named if k.startswith(prefix)]
        columns: list[str | int] = [*table.first, *by_class, *table.last, *KEY, *table.added]
        theirs = {self._header[column] for column in self._columns if isinstance(column, int)}
        place = 0
        for column in self._columns:
            if isinstance(column, int):
                columns.insert(place, column)
            place = columns.index(column) + 1 if column in columns else place

        def heading(column: str | int) -> str:
            if isinstance(column, int):
                return self._header[column]
            is_new = column not in (*self._columns, *table.first, *table.last, *KEY)
            return PREFIX + column if is_new and column in theirs else self._heading(column)

        with draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(self._mark)
            plain = csv.writer(file, lineterminator="\n")
            quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
            for row in [{column: heading(column) for column in columns}, *rows]:
                cells = [row.get(column, "") for column in columns]
                # csv leaves a lone carriage return unquoted unless lines end in one.
                (quoted if "\r" in "".join(cells) else plain).writerow(cells)

    def _heading(self, name: str) -> str:
        is_fixed = name in (*self._table.first, *self._table.last, *KEY)
        return PREFIX + name if PREFIX + name in self._header and not is_fixed else name

    def _cells(self, name: str) -> set[str]:
        places = [n for n, heading in enumerate(self._header) if heading == self._heading(name)]
        return {unescaped(line[n]) for line in self._lines for n in places} - {"", "NA"}

    def _classes_by_place(self) -> list[str]:
        """From the run of columns where 0.3.0 put those by class."""
        prefix = next(iter(self._table.by_class))
        rest = dropwhile(self._table.first.__contains__, self._header)
        return [own.removeprefix(prefix) for own in takewhile(lambda h: h.startswith(prefix), rest)]

    def _position(self, name: str) -> int:
        """Of several columns with its heading, ours is the one beside its usual neighbours."""
        table, header = self._table, self._header
        usual = set(pairwise([*table.first, *table.last, *KEY, *table.added]))
        places = (n for n, heading in enumerate(header) if heading == self._heading(name))
        scores = {n: len(usual & set(pairwise(header[max(n - 1, 0) : n + 2]))) for n in places}
        best, *tied = (n for n, score in scores.items() if score == max(scores.values()))
        if tied:
            raise UsageError(f"{self._path} has two columns named {name}; rename yours")
        return best


def _complete(row: Row, table: Table, classes: str) -> None:
    """Undoes R's way of saving a blank, and fills in what an earlier release left out."""
    for name in [name for name in row if isinstance(name, str)]:
        if row[name] == "NA" and not (table.per_region and name == "region"):
            row[name] = ""
        if not row[name] and name.startswith(tuple(table.by_class)):
            del row[name]  # so that a class's columns go with its last result
    if "cells" not in row and ".classified" in row.get("output", ""):
        row["cells"] = row["output"]
    if row.get("input") and not row.get("command"):
        row["command"] = table.commands[-1 if row.get("cells") else 0]
    row.setdefault("classes", classes if row.get("nuclei") else "")


def _read(path: Path, table: Table) -> tuple[list[str], list[list[str]], str]:
    """Its header, its rows, and its byte-order mark, without which Excel misreads accents."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return [], [], ""
    text = path.read_bytes().decode(errors="surrogateescape") if path.is_file() else ""
    mark = "\ufeff" * text.startswith("\ufeff")
    fault = f"its first line lacks one of the columns {', '.join(sorted(table.known_by))}"
    for delimiter in ",;\t":  # csv.Sniffer is misled by the punctuation in users' headings
        reader = csv.reader(io.StringIO(text[len(mark) :], newline=""), delimiter=delimiter)
        try:
            if table.known_by <= set(header := next(reader, [])):
                lines = [line for line in reader if any(line)]
                width = max(map(len, [header, *lines]))
                header, *lines = (line + [""] * (width - len(line)) for line in [header, *lines])
                return header, lines, mark
        except csv.Error as error:
            fault = str(error)
    raise UsageError(
        f"{path} is not this command's table: {fault}; mend it, or choose another --out"
    )
