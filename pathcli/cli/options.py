"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pathcli.errors import UsageError

MODEL_HELP = "A shipped name, a model folder or hf://owner/repo."

Inputs = Annotated[
    list[Path], Argument(help="Slides, images, folders of them, or .txt lists.", readable=False)
]
Out = Annotated[
    str | None,  # a Path would lose the slash that marks a folder
    Option(
        metavar="PATH",
        help="A .geojson, .geojson.gz, .csv or .parquet file, or a folder.",
        show_default="the current folder",
    ),
]
Format = Annotated[
    str | None,
    Option(help="For a folder: geojson, geojson.gz, csv or parquet.", show_default="geojson"),
]
Preview = Annotated[bool, Option("--preview", help="Also draw STEM.preview.png.")]
Model = Annotated[str | None, Option(help=MODEL_HELP, show_default="pgt-compact")]
Outliner = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        help="A Micro-Net to draw --outlines, which it implies.",
        show_default="the model's own outlines, or else micronet-narrow",
    ),
]
Mpp = Annotated[
    float | None,
    Option(
        help="µm per pixel: about 0.25 at 40x, 0.5 at 20x.",
        show_default="the file's own, else estimated",
    ),
]
Threshold = Annotated[
    float | None, Option(help="The lowest score kept, 0 to 1.", show_default="the model's own")
]
Roi = Annotated[
    Path | None, Option(help="Only within these QuPath annotations; or a folder of STEM.geojson.")
]
NoMask = Annotated[bool, Option("--no-mask", help="Analyse the whole image, not only its tissue.")]
Unchecked = Annotated[
    bool, Option("--unchecked", help="Analyse what the quality checks would refuse or leave out.")
]
Force = Annotated[bool, Option("--force", help="Do finished inputs again.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Send the slides to this Dask scheduler.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Rename = Annotated[
    list[str] | None, Option(metavar="OLD=NEW", help="Rename a class of the labels; repeatable.")
]
TypeNames = Annotated[
    str | None, Option(metavar="A,B,...", help="What types 1, 2, ... of .mat labels stand for.")
]


def renames(pairs: list[str] | None) -> dict[str, str]:
    if wrong := [pair for pair in pairs or () if "=" not in pair]:
        raise UsageError(f"--rename takes OLD=NEW, not '{wrong[0]}'")
    return {old.strip(): new.strip() for old, new in (pair.rsplit("=", 1) for pair in pairs or ())}


def names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []
