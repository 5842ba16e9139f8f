"""Scoring a model, or a folder of predictions, on a labelled set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from pathcli.errors import InputError, UsageError
from pathcli.files import PathLike
from pathcli.runtime import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp
from pathcli.training.examples import Example, has_outlines, load_examples
from pathcli.training.layouts import choose_split, find_layout
from pathcli.training.nucleus_scores import read_predictions, run_model, score_nuclei
from pathcli.training.recipe import Source
from pathcli.training.regions.layouts import has_regions

if TYPE_CHECKING:
    from pathcli.model import Model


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
    outlines: PathLike | bool = False,
    folds: int | None = None,
    mpp: float | None = None,
    threshold: float | None = None,
    rename: Mapping[str, str] | None = None,
    type_names: Sequence[str] = (),
    device: str = "auto",
    progress: Progress = no_progress,
) -> Evaluation:
    """Score nuclei or the calls of regions. The arguments are those of `pathcli eval`."""
    check_mpp(mpp)
    folder = None if out is None else Path(out)
    if folder and folder.is_file():
        raise UsageError(f"--out {out} is a file; give a folder")
    if folds is not None and folds < 2:
        raise UsageError("--folds is at least 2")
    source = Source(path=str(data), mpp=mpp, rename=dict(rename or {}), type_names=list(type_names))
    if predictions is not None:
        if model is not None or threshold is not None or outlines or folds:
            raise UsageError(
                "--predictions are scored as they are; "
                "drop --model, --threshold, --outlines and --folds"
            )
        examples, origin = _load_split(source, split)
        classes, found = read_predictions(examples, Path(predictions), source)
        origin["predictions"] = str(predictions)
        return Evaluation(*score_nuclei(examples, classes, found, origin, folder))

    # Scoring a folder of predictions need not wait for torch.
    from pathcli.model import DEFAULT_SUBTYPER, IViTModel, load_model, load_stage
    from pathcli.pipelines.detection import check_threshold

    check_threshold(threshold)
    if model is None and has_regions(Path(data)):
        model = DEFAULT_SUBTYPER
    loaded = load_model(model, device)
    if isinstance(loaded, IViTModel):
        from pathcli.training.regions.evaluation import evaluate_regions

        if threshold is not None or outlines:
            raise UsageError("--threshold and --outlines go with nucleus models, not with i-ViT")
        return Evaluation(*evaluate_regions(source, loaded, split, folds, folder, progress))
    if folds:
        raise UsageError("--folds goes with an i-ViT model and labelled regions")

    examples, origin = _load_split(source, split)
    if outlines and not all(map(has_outlines, examples)):
        raise InputError(f"--outlines needs labels with outlines, but {data} has points")
    stage = load_stage(loaded, device, outlines)
    threshold = loaded.config.threshold if threshold is None else threshold
    classes, found = run_model(examples, source.rename, stage, threshold, progress)
    origin |= {"model": loaded.name, "model_sha256": loaded.sha256, "threshold": threshold}
    if stage.outliner:
        origin["outliner"] = stage.outliner.name
    return Evaluation(*score_nuclei(examples, classes, found, origin, folder))


def _load_split(source: Source, asked: str | None) -> tuple[list[Example], dict[str, Any]]:
    layout = find_layout(Path(source.path))
    split = choose_split(asked, [name for name, own in layout.images.items() if own], source.path)
    examples = load_examples(source, layout, split)
    return examples, {"data": source.path, "split": split, "images": len(examples)}
