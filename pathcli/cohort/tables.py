"""A folder's tables, such as summary.csv: built from its records, with the user's cells joined."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from pathcli.analyses.analysis import Report, Table
from pathcli.cohort.join import OUTCOME, joined
from pathcli.cohort.sheet import Row, Sheet
from pathcli.errors import UsageError
from pathcli.formats.records import SUFFIX, Record
from pathcli.formats.spreadsheet import escaped
from pathcli.formats.writers import stem_of_result
from pathcli.runtime.files import put_in_place
from pathcli.runtime.progress import log
from pathcli.runtime.workspace import workspace


def check_tables(folder: Path, tables: Sequence[Table], has_regions: bool) -> None:
    """Another's file stops the run. An earlier release's is taken up while its records last."""
    for table in tables:
        if (path := folder / table.name).exists():
            try:
                if not Sheet(path, table).is_current:
                    save_tables(folder, [table], [], is_whole=False)
            except UsageError:
                if has_regions or not table.per_region:
                    raise


def save_tables(folder: Path, tables: Sequence[Table], run: list[Report], is_whole: bool) -> None:
    """`run` holds this run's records and failures. Jobs that share the folder take turns."""
    with workspace(folder / tables[0].name) as scratch:
        stored = [own for own in _stored_records(folder) if own["command"] in tables[0].commands]
        records = _with_run(stored, run)
        for table in tables:
            path, needed = folder / table.name, any("regions" in own for own in run)
            rows = [row for own in records for row in _rows(table, own)]
            if not (rows or path.exists()):
                continue
            try:
                sheet = Sheet(path, table, {k: 0 for own in stored for k in _classes(table, own)})
            except UsageError:
                if table.per_region and not needed:  # the user's own, and not in the way
                    continue
                raise
            done = [_cells(table, own) for own in records if "output" in own]
            sheet.write(scratch / table.name, joined(table, sheet.rows, rows, done))
            put_in_place(scratch / table.name, path)
    if is_whole:
        _tell_of_mixed_settings(folder / tables[0].name, records, run[0]["command"])


def _stored_records(folder: Path) -> list[Report]:
    """Oldest first."""
    dated = []
    for path in folder.glob(f"*{SUFFIX}"):
        with suppress(OSError, KeyError, TypeError, ValueError):
            (own,) = Record.read(path).results()
            if own["in_tables"]:
                # What a run says of a slide outlasts that run only in the table.
                fields = {name: value for name, value in own.items() if name not in OUTCOME}
                dated.append((path.stat().st_mtime_ns, fields))
    return [own for _, own in sorted(dated, key=lambda pair: pair[0])]


def _with_run(stored: list[Report], run: list[Report]) -> list[Report]:
    """One for each result, whatever its formats. A failure keeps the figures of its result."""
    by_file = {Path(own["output"]).name: own for own in (*stored, *run) if "output" in own}
    latest = [*by_file.values(), *(own for own in run if "output" in own)]
    by_stem = {(stem_of_result(Path(own["output"])), own["command"]): own for own in latest}
    records = [by_stem[key] for key in sorted(by_stem)]
    subject = itemgetter("input_path", "cells_path", "command")
    places = {subject(own): number for number, own in enumerate(records)}
    for failure in (own for own in run if "output" not in own):
        if (place := places.get(subject(failure))) is None:
            records.append(failure)
        else:
            records[place] = records[place] | failure
    return records


def _classes(table: Table, record: Report) -> list[str]:
    return list(next(iter(table.by_class.values()))(record))


def _rows(table: Table, record: Report) -> Iterator[Row]:
    for part in record.get("regions", ()) if table.per_region else [{}]:
        yield _cells(table, record | part)


def _cells(table: Table, record: Report) -> Row:
    values = table.row(record) | {name: record.get(name) for name in table.added}
    values |= {"input_path": record["input_path"], "cells": record["cells_path"]}
    values["classes"] = "|".join(_classes(table, record))
    return {name: "" if value is None else str(escaped(value)) for name, value in values.items()}


def _tell_of_mixed_settings(path: Path, records: list[Report], command: str) -> None:
    own = [record for record in records if record["command"] == command]
    for field, what in (("model_sha256", "models"), ("threshold", "thresholds")):
        if len(kinds := {record[field] for record in own if field in record}) > 1:
            log.warning(
                f"{path} mixes results of {len(kinds)} {what}, as its column {field} shows; "
                "run the whole cohort with one before comparing them"
            )
