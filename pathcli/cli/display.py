"""Results on standard output; progress and messages on standard error."""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

from pathcli.runtime.progress import Progress, no_progress

LOG_SECONDS = 15


def printable(text: object) -> str:
    """Control characters in a name are shown, not obeyed."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], str(text))


def say(message: object) -> None:
    _print(printable(message), sys.stderr, OSError)


def print_line(text: str) -> None:
    _print(text, sys.stdout, BrokenPipeError)


def print_json(value: Any) -> None:
    print_line(json.dumps(value, allow_nan=False))


def _print(text: str, stream: TextIO, harmless: type[OSError]) -> None:
    """The work goes on when nobody listens any more, as after `| head`."""
    try:
        print(text, file=stream, flush=True)
    except harmless:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"note: {record.getMessage()}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(printable(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    # Wide enough that no name is ever cut.
    console = Console(width=10_000, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print_line(captured.get().removesuffix("\n"))


def announcer(json: bool, quiet: bool) -> Callable[[dict[str, Any]], None]:
    """What is said as each input of a batch ends."""

    def announce(report: dict[str, Any]) -> None:
        if "error" in report:
            say(f"error: {report['error']}")
        for warning in report.get("warnings", ()):
            if not (quiet and warning["kind"] == "no_tissue"):
                say(f"{report['input']}: {warning['message']}")
        if report.get("skipped") and not quiet:
            say(f"{report['input']}: already done with these settings (--force does it again)")
        if json:
            print_json(report)

    return announce


def conclude(
    reports: list[dict[str, Any]], json: bool, show: Callable[[list[dict[str, Any]]], None]
) -> None:
    """Shows the inputs that succeeded, and fails if any did not."""
    done = [report for report in reports if report["status"] == "ok"]
    if done and not json:
        show(done)
    if len(done) < len(reports):
        sys.exit(1)


def print_counts(reports: list[dict[str, Any]]) -> None:
    def row(name: str, own: dict[str, Any], area_mm2: float | None, output: str) -> list[str]:
        counts = (f"{count:,}" for count in (own["nuclei"], *own["counts"].values()))
        density = f"{own['nuclei'] / area_mm2:,.0f}" if area_mm2 and "cells" not in own else "-"
        return [name, *counts, figure(area_mm2), density, output]

    rows = []
    for report in reports:
        rows.append(row(report["input"], report, report["tissue_mm2"], report["output"]))
        regions = report.get("regions", ())
        rows += [row(f"  {own['region']}", own, own["area_mm2"], "") for own in regions]
    print_table(["input", "nuclei", *reports[0]["counts"], "mm²", "per mm²", "output"], rows)


def figure(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"


@contextmanager
def showing_progress(quiet: bool) -> Iterator[Progress]:
    if quiet:
        yield no_progress
    elif sys.stderr.isatty():
        with _progress_bar() as progress:
            yield progress
    else:
        yield _ProgressLines()


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        row = bar.add_task("starting", total=None)

        def show(task: str, done: int, total: int) -> None:
            if printable(task) != bar.tasks[0].description:
                bar.reset(row, description=printable(task), completed=done, total=total)
            bar.update(row, completed=done, total=total)

        yield show


class _ProgressLines:
    """A plain line now and then, for a log file."""

    def __init__(self) -> None:
        self._task = ""
        self._first = 0
        self._started = self._shown = 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task or done <= self._first:
            self._task, self._first, self._started, self._shown = task, done, now, now
            say(f"{task}: {done}/{total}")
        elif done == total or now - self._shown > LOG_SECONDS:
            self._shown = now
            left = (now - self._started) / (done - self._first) * (total - done)
            say(f"{task}: {done}/{total}, ETA {timedelta(seconds=round(left))}")
