"""Scoring a model, or a folder of predictions, on a labelled set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pathcli.errors import InputError, UsageError
from pathcli.files import PathLike, write_csv, write_json
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp
from pathcli.training import metrics
from pathcli.training.examples import (
    Example,
    allowed_classes,
    class_names,
    load_examples,
    read_for_image,
    rename_classes,
)
from pathcli.training.layouts import UNSPLIT, find_layout, nuclei_files
from pathcli.training.recipe import Source
from pathcli.training.scoring import PROTOCOLS, count

if TYPE_CHECKING:
    from pathcli.model import Model

MAX_PAPER_PAIRS = 10**8  # the paper protocol holds every pair of an image, and its cost is cubic


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, Any]  # what `pathcli eval --json` prints
    per_image: pd.DataFrame


def evaluate(
    data: PathLike,
    *,
    split: str | None = None,
    predictions: PathLike | None = None,
    out: PathLike | None = None,
    model: "PathLike | Model | None" = None,
    mpp: float | None = None,
    threshold: float | None = None,
    rename: Mapping[str, str] | None = None,
    type_names: Sequence[str] = (),
    device: str = "auto",
    progress: Progress = no_progress,
) -> Evaluation:
    """Score under both protocols. The arguments are those of `pathcli eval`."""
    check_mpp(mpp)
    if predictions is not None and (model is not None or threshold is not None):
        raise UsageError("--predictions are scored as they are; drop --model and --threshold")
    if out is not None and Path(out).is_file():
        raise UsageError(f"--out {out} is a file; give a folder")
    layout = find_layout(Path(data))
    split = split or next(
        name for name in ("test", "val", UNSPLIT, "train") if name in layout.images
    )
    if not layout.images.get(split):
        raise UsageError(f"{data} has no split '{split}'; it has {', '.join(layout.images)}")
    source = Source(path=str(data), mpp=mpp, rename=dict(rename or {}), type_names=list(type_names))
    examples = load_examples(source, layout, split)

    if predictions is None:
        classes, found, origin = _run_model(
            examples, source.rename, model, threshold, device, progress
        )
    else:
        classes, found = _read_predictions(examples, Path(predictions), source)
        origin = {"predictions": str(predictions)}
    pairs = list(zip(examples, found, strict=True))
    too_many = any(len(example.nuclei) * len(own) > MAX_PAPER_PAIRS for example, own in pairs)
    counts = {
        protocol: np.stack([count(example, own, classes, protocol) for example, own in pairs])
        for protocol in (["gated"] if too_many else PROTOCOLS)
    }

    pooled = {protocol: by_image.sum(axis=0) for protocol, by_image in counts.items()}
    scores = {"data": str(data), "split": split, "images": len(examples), **origin, "paper": None}
    rows = []
    for protocol, by_image in counts.items():
        scored = metrics.labelled_classes(pooled[protocol])
        scores[protocol] = metrics.summarise(pooled[protocol], classes, scored) | {
            "ci95": metrics.intervals(by_image, classes, scored)
        }
        rows += [
            {
                "image": example.image.name,
                "protocol": protocol,
                **metrics.summarise(own, classes, scored),
            }
            for example, own in zip(examples, by_image, strict=True)
        ]
    result = Evaluation(scores, pd.json_normalize(rows, sep="_"))
    if out is not None:
        from pathcli.training.plots import plot_confusion

        write_json(Path(out) / "scores.json", scores)
        write_csv(Path(out) / "per-image.csv", result.per_image)
        plot_confusion(pooled, classes, Path(out) / "confusion.png")
    return result


def _run_model(
    examples: list[Example],
    rename: Mapping[str, str],
    name: "PathLike | Model | None",
    threshold: float | None,
    device: str,
    progress: Progress,
) -> tuple[list[str], list[pd.DataFrame], dict[str, Any]]:
    # Scoring a folder of predictions need not wait for torch.
    from pathcli.model import load_model
    from pathcli.pipelines.detection import check_threshold
    from pathcli.training.validation import predict

    check_threshold(threshold)
    model = load_model(name, device)
    threshold = model.config.threshold if threshold is None else threshold
    renamed = rename_classes(pd.DataFrame({"class": model.config.classes}), rename)["class"]
    classes = [name for name in renamed.unique() if name] or ["nucleus"]
    for example in examples:
        allowed_classes(example.nuclei, classes, example.labels)
    found: list[pd.DataFrame] = []
    progress("scoring", 0, len(examples))
    for example in examples:
        found.append(rename_classes(predict(example, model, threshold), rename))
        progress("scoring", len(found), len(examples))
    origin = {"model": model.name, "model_sha256": model.sha256, "threshold": threshold}
    return classes, found, origin


def _read_predictions(
    examples: list[Example], folder: Path, source: Source
) -> tuple[list[str], list[pd.DataFrame]]:
    files = nuclei_files(folder, (example.image.stem for example in examples))
    found = [read_for_image(files[e.image.stem], e.size, e.pixel_size, source) for e in examples]
    truths = [example.nuclei for example in examples]
    labelled, called = (
        {name.casefold() for name in class_names(tables)} for tables in (truths, found)
    )
    if labelled - called and called - labelled:
        raise InputError(
            f"only the predictions have {', '.join(sorted(called - labelled))} and only the labels "
            f"have {', '.join(sorted(labelled - called))}; match them up with --rename OLD=NEW"
        )
    return class_names(truths + found) or ["nucleus"], found
