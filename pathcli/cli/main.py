"""The `pathcli` command."""

import atexit
import gc
import io
import signal
import sys
import warnings
from typing import Annotated

import typer

from pathcli import __version__
from pathcli.cli.classify import classify
from pathcli.cli.detect import detect
from pathcli.cli.display import Notes, say
from pathcli.cli.eval import evaluate
from pathcli.cli.sample import sample
from pathcli.cli.subtype import subtype
from pathcli.cli.train import train
from pathcli.errors import PathcliError, UsageError
from pathcli.runtime.allocator import keep_freed_memory
from pathcli.runtime.progress import log

app = typer.Typer(
    help="Find and type nuclei in H&E, and subtype papillary RCC. For research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(detect)
app.command()(classify)
app.command()(subtype)
app.command()(train)
app.command("eval")(evaluate)
app.command()(sample)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pathcli {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    keep_freed_memory()


def main() -> None:
    # Leaving by an exception removes temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected Windows console is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # a file that it cannot read gets our error
    # Sweeping torch's half a million objects, as they load and again on leaving, takes a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    log.handlers[:] = [Notes()]
    try:
        if "" in sys.argv[1:]:  # it would mean the current folder, or no option at all
            raise UsageError("an argument is empty; check the variable that should have filled it")
        app(prog_name="pathcli")
    except (PathcliError, OSError) as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
