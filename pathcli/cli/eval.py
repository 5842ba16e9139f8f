"""pathcli eval"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pathcli
from pathcli.cli import options
from pathcli.cli.display import figure, print_json, print_table, say, showing_progress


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
    model: options.Model = None,
    mpp: options.Mpp = None,
    threshold: options.Threshold = None,
    rename: options.Rename = None,
    type_names: options.TypeNames = None,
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
            mpp=mpp,
            threshold=threshold,
            rename=options.renames(rename),
            type_names=options.names(type_names),
            device=device,
            progress=progress,
        ).scores
    if scores["paper"] is None:
        say("an image has too many nuclei for the paper protocol; only the gated one is scored")
    if json:
        print_json(scores)
        return
    columns = {
        f"{name} (95% interval)": _column(scores[name])
        for name in ("paper", "gated")
        if scores[name]
    }
    labels = [
        "F_d",
        "mean F_c",
        *(f"F_c {name}" for name in scores["gated"]["f_c"]),
        "TP",
        "FP",
        "FN",
    ]
    title = f"{scores['split']}, {scores['images']} images"
    print_table([title, *columns], zip(labels, *columns.values(), strict=True))


def _column(scores: dict[str, Any]) -> list[str]:
    values, intervals = (
        [s["f_d"], s["mean_f_c"], *s["f_c"].values()] for s in (scores, scores["ci95"])
    )
    cells = [
        figure(value) + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
        for value, interval in zip(values, intervals, strict=True)
    ]
    return cells + [f"{scores[name]:,}" for name in ("tp", "fp", "fn")]
