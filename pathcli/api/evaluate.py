"""Scoring a model, or a folder of predictions, on a labelled set."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathcli.datasets.examples import Example, has_outlines, load_examples
from pathcli.datasets.layouts import choose_split, find_layout
from pathcli.datasets.regions import has_regions
from pathcli.datasets.source import Source
from pathcli.errors import InputError, UsageError
from pathcli.evaluation.evaluation import Evaluation, check_free
from pathcli.evaluation.nuclei import read_predictions, score_model, score_nuclei
from pathcli.runtime.files import PathLike
from pathcli.runtime.progress import Progress, no_progress
from pathcli.slides.pixel_size import check_mpp

if TYPE_CHECKING:
    from pathcli.inference.model import Model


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
    unchecked: bool = False,
    threshold: float | None = None,
    rename: Mapping[str, str] | None = None,
    type_names: Sequence[str] = (),
    device: str = "auto",
    progress: Progress = no_progress,
) -> Evaluation:
    """Score nuclei or the calls of regions. The arguments are those of `pathcli eval`."""
    check_mpp(mpp)
    if folds is not None and folds < 2:
        raise UsageError("--folds is at least 2")
    if out is not None:
        check_free(Path(out))
    source = Source(path=str(data), mpp=mpp, rename=dict(rename or {}), type_names=list(type_names))
    if predictions is None:
        evaluation = _score_model(
            source, split, model, outlines, folds, threshold, unchecked, device, progress
        )
    elif model is not None or threshold is not None or outlines or folds:
        raise UsageError(
            "--predictions are scored as they are; "
            "drop --model, --threshold, --outlines and --folds"
        )
    else:
        examples, origin = _load_split(source, split)
        classes, found = read_predictions(examples, Path(predictions), source)
        origin["predictions"] = str(predictions)
        evaluation = score_nuclei(examples, classes, found, origin)
    if out is not None:
        evaluation.save(Path(out))
    return evaluation


def _score_model(
    source: Source,
    split: str | None,
    model: "PathLike | Model | None",
    outlines: PathLike | bool,
    folds: int | None,
    threshold: float | None,
    unchecked: bool,
    device: str,
    progress: Progress,
) -> Evaluation:
    # Scoring a folder of predictions need not wait for torch.
    from pathcli.analyses.detect import Detect
    from pathcli.inference.ivit import IViTModel
    from pathcli.inference.loading import DEFAULT_SUBTYPER, load_model

    if model is None and has_regions(Path(source.path)):
        model = DEFAULT_SUBTYPER
    loaded = load_model(model, device)
    if isinstance(loaded, IViTModel):
        from pathcli.evaluation.regions import evaluate_regions
        from pathcli.training.folds import retrain_by_folds

        if threshold is not None or outlines:
            raise UsageError("--threshold and --outlines go with nucleus models, not with i-ViT")
        retrain = partial(retrain_by_folds, folds, progress) if folds else None
        return evaluate_regions(source, loaded, split, retrain, unchecked, progress)
    if folds:
        raise UsageError("--folds goes with an i-ViT model and labelled regions")

    stage = Detect(loaded, device, outlines, threshold).stage
    examples, origin = _load_split(source, split)
    if outlines and not all(map(has_outlines, examples)):
        raise InputError(f"--outlines needs labels with outlines, but {source.path} has points")
    threshold = loaded.config.threshold if threshold is None else threshold
    origin |= loaded.provenance() | {"threshold": threshold}
    origin |= stage.outliner.provenance("outliner") if stage.outliner else {}
    return score_model(
        examples, source.rename, stage, threshold, bool(outlines), unchecked, origin, progress
    )


def _load_split(source: Source, asked: str | None) -> tuple[list[Example], dict[str, Any]]:
    layout = find_layout(Path(source.path))
    split = choose_split(asked, [name for name, own in layout.images.items() if own], source.path)
    examples = load_examples(source, layout, split)
    return examples, {"data": source.path, "split": split, "images": len(examples)}
