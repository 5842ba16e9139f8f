"""A folder's tables, such as summary.csv: built from its records, with the user's cells joined."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from pathcli.analyses.analysis import Report, Table, checks_of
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
        classes = {name: None for own in stored for name in _classes(tables[0], own)}
        sheets = {}
        for table in tables:
            try:
                sheets[table.name] = Sheet(folder / table.name, table, classes)
            except UsageError:  # the user's own may stay, if it is not in the way
                if not table.per_region or any("regions" in own for own in run):
                    raise
        shown = (row for sheet in sheets.values() for row in sheet.rows)
        records = _with_run(stored, run, {Path(row.get("output", "")).name for row in shown})
        for table in (table for table in tables if table.name in sheets):
            sheet, path = sheets[table.name], folder / table.name
            rows = [row for own in records for row in _rows(table, own)]
            if rows or path.exists():
                recorded = [_cells(table, own) for own in records if "output" in own]
                sheet.write(scratch / table.name, joined(sheet.rows, rows, recorded))
                put_in_place(scratch / table.name, path)
    if is_whole:
        _tell_of_mixed_settings(folder / tables[0].name, records, run[0]["command"])


def _stored_records(folder: Path) -> list[Report]:
    """Oldest first, without those that have been renamed or have lost their results."""
    dated, present = [], set(os.listdir(folder))  # noqa: PTH208
    for path in (folder / name for name in present if name.endswith(SUFFIX)):
        with suppress(OSError, KeyError, TypeError, ValueError):
            (own,) = Record.read(path).results()
            result = folder / Path(own["output"]).name  # the folder may have moved
            is_own = path.name.removesuffix(SUFFIX) in (result.name, stem_of_result(result))
            if own["in_tables"] and is_own and result.name in present:
                fields = {name: value for name, value in own.items() if name not in OUTCOME}
                dated.append((path.stat().st_mtime_ns, fields | {"output": str(result)}))
    return [own for _, own in sorted(dated, key=itemgetter(0))]


def _with_run(stored: list[Report], run: list[Report], shown: set[str]) -> list[Report]:
    """One for each result, in the format last asked for. A failure keeps its result's figures."""
    done = {Path(own["output"]).name: own for own in run if "output" in own}
    others = [own for own in stored if Path(own["output"]).name not in done]
    others.sort(key=lambda own: Path(own["output"]).name in shown)
    latest = (*others, *done.values())
    by_stem = {(stem_of_result(Path(own["output"])), own["command"]): own for own in latest}
    records = [by_stem[key] for key in sorted(by_stem)]
    failures = [own for own in run if "output" not in own]

    def subject(own: Report, moved: bool) -> tuple[str, ...]:
        return (
            Path(own["input_path"]).name if moved else own["input_path"],
            own["cells_path"],
            own["command"],
        )

    places = {
        subject(own, moved): number
        for number, own in enumerate(records if failures else ())
        for moved in (False, not os.path.lexists(own["input_path"]))
    }
    for failure in failures:
        place = places.get(subject(failure, False), places.get(subject(failure, True)))
        if place is None:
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
    shown = record | checks_of(record)
    values = table.row(record) | {name: shown.get(name) for name in table.added}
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
