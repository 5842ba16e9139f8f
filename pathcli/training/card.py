"""The card that a training run writes beside its model."""

from collections.abc import Mapping, Sequence
from typing import Any

from pathcli import __version__
from pathcli.model import Model
from pathcli.training.examples import Example
from pathcli.training.recipe import Recipe


def model_card(
    model: Model,
    recipe: Recipe,
    training: Mapping[str, Sequence[Example]],
    scores: Mapping[str, Mapping[str, Any]],
) -> str:
    config = model.config
    start = recipe.init or (f"timm's {recipe.backbone}" if recipe.backbone else "random weights")
    data = "\n".join(
        f"| {name} | {len(examples)} | {sum(len(example.nuclei) for example in examples):,} |"
        for name, examples in training.items()
    )
    figures = "\n".join(
        f"| {name} | {_cell(score['f_d'])} | {_cell(score['mean_f_c'])} |"
        for name, score in scores.items()
    )
    return f"""\
# A PGT nucleus model

For research use only. It finds nuclei in H&E at {config.mpp:g} µm/px, and types them as:
{", ".join(config.classes)}.

Trained by pathcli {__version__} for {recipe.steps.total:,} steps from {start}; see `recipe.toml`.

## Data

| Set | Training images | Nuclei |
|---|---|---|
{data}

## Credit and terms

The terms of these sets and of the starting weights apply to this model. Before sharing it, credit
here those who labelled the data.

## Scores

On the validation images, gated protocol. The threshold, {config.threshold:g}, was chosen on the
same images, so report a test split instead: `pathcli eval DATA --model THIS_FOLDER`.

| Set | F_d | Mean F_c |
|---|---|---|
{figures}

## Limits

Nothing is known of its accuracy on other organs, stains or scanners.
"""


def _cell(score: float | None) -> str:
    return "-" if score is None else str(score)
