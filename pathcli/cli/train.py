"""pathcli train"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import figure, print_json, print_table, say, showing_progress
from pathcli.plots.score_names import SCORE_NAMES


def train(
    architecture: Annotated[str, Argument(help="One of pgt, micronet, ivit and pixel-size.")],
    out: Annotated[Path, Option(help="The model folder to write.")],
    data: Annotated[
        list[Path] | None, Argument(help="Folders of labelled images; they replace a recipe's.")
    ] = None,
    recipe: Annotated[Path | None, Option(help="A TOML file of settings.")] = None,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Start from this model, such as pgt-compact.")
    ] = None,
    nuclei_model: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="For ivit: what finds the nuclei, such as a grader.",
            show_default="pgt-compact",
        ),
    ] = None,
    mpp: Annotated[
        list[float] | None, Option(help="µm per pixel of the images: once, or once per folder.")
    ] = None,
    rename: options.Rename = None,
    type_names: options.TypeNames = None,
    steps: Annotated[int | None, Option(help="Steps in all; the phases keep their shares.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the crops.")] = None,
    unchecked: options.Unchecked = False,
    device: options.Device = "auto",
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a model on labelled images. The same command resumes an interrupted run."""
    with showing_progress(quiet) as progress:
        result = pathcli.train(
            architecture,
            data or (),
            out=out,
            recipe=recipe,
            init=init,
            nuclei_model=nuclei_model,
            mpp=mpp or (),
            rename=options.renames(rename),
            type_names=options.names(type_names),
            steps=steps,
            seed=seed,
            unchecked=unchecked,
            device=device,
            progress=progress,
            on_note=lambda note: say(f"note: {note}"),
        )
    if json:
        print_json(result)
    elif scores := result["validation"]:
        keys = [key for key in SCORE_NAMES if key in next(iter(scores.values()))]
        print_table(
            ["held out", *(SCORE_NAMES[key] for key in keys)],
            ([name, *(figure(own[key]) for key in keys)] for name, own in scores.items()),
        )
    if not quiet:
        say(f"wrote the model to {out}" + f"; use it with --model {out}" * bool(result["classes"]))
