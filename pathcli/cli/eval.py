"""pathcli eval"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import figure, print_json, print_line, print_table, say, showing_progress
from pathcli.plots.score_names import SCORE_NAMES


def evaluate(
    data: Annotated[Path, Argument(help="A folder of labelled images.")],
    split: Annotated[
        str | None, Option(help="train, val or test.", show_default="test, else val")
    ] = None,
    predictions: Annotated[
        Path | None, Option(help="Score this folder of STEM.csv or STEM.geojson, not a model.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A folder for scores.json, per-image.csv and confusion.png.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help=options.MODEL_HELP, show_default="pgt-compact, or ivit-prcc for regions"),
    ] = None,
    outlines: Annotated[
        bool, Option("--outlines", help="Also score what detect --outlines draws.")
    ] = False,
    outliner: options.Outliner = None,
    folds: Annotated[
        int | None, Option(help="For i-ViT: cross-validate its recipe, keeping patients apart.")
    ] = None,
    mpp: Annotated[float | None, Option(help="µm per pixel of the images.")] = None,
    threshold: options.Threshold = None,
    rename: options.Rename = None,
    type_names: options.TypeNames = None,
    unchecked: options.Unchecked = False,
    device: options.Device = "auto",
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Score a model, or another tool's predictions, against labels."""
    with showing_progress(quiet) as progress:
        scores = pathcli.evaluate(
            data,
            split=split,
            predictions=predictions,
            out=out,
            model=model,
            outlines=outliner or outlines,
            folds=folds,
            mpp=mpp,
            threshold=threshold,
            rename=options.renames(rename),
            type_names=options.names(type_names),
            unchecked=unchecked,
            device=device,
            progress=progress,
        ).scores
    for note in scores.get("notes", ()):
        say(f"note: {note}")
    if scores.get("paper", True) is None:
        say("an image has too many nuclei for the paper protocol; only the gated one is scored")
    if json:
        print_json(scores)
    elif "by_region" in scores:
        _print_regions(scores)
    else:
        _print_nuclei(scores)


def _print_nuclei(scores: dict[str, Any]) -> None:
    columns = {
        f"{name} (95% interval)": scores[name] for name in ("paper", "gated") if scores[name]
    }
    counts = (
        [key.upper(), *(f"{s[key]:,}" for s in columns.values())] for key in ("tp", "fp", "fn")
    )
    rows = [*_rows(columns, {"f_d": "F_d", "mean_f_c": "mean F_c", "f_c": "F_c"}), *counts]
    print_table([f"{scores['split']}, {scores['images']} images", *columns], rows)
    if scores.get("left_out", {}).get("labels"):
        left_out, analysed = scores["left_out"], scores["analysed"]["gated"]
        print_line(
            f"{left_out['labels']:,} labels count as missed, since they lie in tissue that was "
            f"left out or in {len(left_out['refused'])} refused images. Without them, gated F_d is "
            f"{figure(analysed['f_d'])} and mean F_c {figure(analysed['mean_f_c'])}."
        )
    if "outlines" in scores:
        columns = {"(95% interval)": scores["outlines"]}
        print_table(["outlines", *columns], _rows(columns, SCORE_NAMES))


def _print_regions(scores: dict[str, Any]) -> None:
    models = {"i-ViT": scores, "baseline": scores["baseline"]}
    names = SCORE_NAMES | {"precision": "precision,", "recall": "recall,", "f1": "F1,"}
    for level in ("region", "patient"):
        columns = {f"{name} (95% interval)": s[f"by_{level}"] for name, s in models.items() if s}
        right = ["right", *(f"{own['right']} of {own['n']}" for own in columns.values())]
        print_table([f"{scores['split']}, by {level}", *columns], [right, *_rows(columns, names)])
        print_line("")
    calls = ", ".join(f"{n} {name}" for name, n in scores["calls"].items())
    print_line(f"subtype's calls: {calls}")


def _rows(columns: dict[str, dict[str, Any]], names: dict[str, str]) -> Iterator[list[str]]:
    """A row for each named score that the columns hold, or for each class of it."""
    first = next(iter(columns.values()))
    for key in filter(first.__contains__, names):
        pairs = [(own[key], own["ci95"][key]) for own in columns.values()]
        if isinstance(first[key], dict):
            for name in first[key]:
                yield [f"{names[key]} {name}", *(_cell(x[name], ci[name]) for x, ci in pairs)]
        else:
            yield [names[key], *(_cell(*pair) for pair in pairs)]


def _cell(score: float | None, interval: list[float] | None) -> str:
    return figure(score) + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
