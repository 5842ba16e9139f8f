"""The card that a training run writes beside its model."""

from collections.abc import Mapping, Sequence
from typing import Any

from pathcli import __version__
from pathcli.datasets.examples import Example
from pathcli.inference.ivit import IViTModelConfig
from pathcli.inference.model import ModelConfig
from pathcli.plots.score_names import SCORE_NAMES

TITLES = {"pgt": "PGT", "micronet": "Micro-Net"}
TERMS = """\
## Credit and terms

The terms of these sets and of the starting weights apply to this model. Before sharing it, credit
here those who labelled the data."""
LIMITS = """\
## Limits

Nothing is known of its accuracy on other organs, stains or scanners."""

Scores = Mapping[str, Mapping[str, Any]]


def nucleus_card(
    config: ModelConfig,
    steps: int,
    start: str,
    training: Mapping[str, Sequence[Example]],
    scores: Scores,
) -> str:
    data = "\n".join(
        f"| {name} | {len(examples)} | {sum(len(example.nuclei) for example in examples):,} |"
        for name, examples in training.items()
    )
    return f"""\
# A {TITLES[config.architecture]} nucleus model

For research use only. It finds nuclei in H&E at {config.mpp:g} µm/px, and types them as:
{", ".join(config.classes)}.

Trained by pathcli {__version__} for {steps:,} steps from {start}; see `recipe.toml`.

## Data

| Set | Training images | Nuclei |
|---|---|---|
{data}

{TERMS}

## Scores

On the validation images, gated protocol. The threshold, {config.threshold:g}, was chosen on the
same images, so report a test split instead: `pathcli eval DATA --model THIS_FOLDER`.

{_table(scores)}

{LIMITS}
"""


def region_card(config: IViTModelConfig, steps: int, scores: Scores, notes: Sequence[str]) -> str:
    stage = " and ".join(part.name for part in (config.detector, config.outliner) if part)
    assumption = f" It assumes that {config.assumes}." if config.assumes else ""
    limits = "".join(f"\n- Note: {note}." for note in notes)
    return f"""\
# An i-ViT region model

For research use only. It calls a region of H&E one of: {", ".join(config.classes)}.{assumption}

Trained by pathcli {__version__} for {steps:,} steps; see `recipe.toml`. Its nuclei come from
{stage}, of which this folder holds a copy.

## Data

Trained on {config.trained_on}.

{TERMS}

## Scores

On regions held out from training, taking the likeliest class. The probabilities were calibrated on
the same regions; under {config.threshold:g}, `pathcli subtype` says `indeterminate`.

{_table(scores)}

{LIMITS}
{limits}
"""


def _table(scores: Scores) -> str:
    keys = [key for key in SCORE_NAMES if key in next(iter(scores.values()))]
    rows = [["Set", *(SCORE_NAMES[key] for key in keys)], ["---"] * (len(keys) + 1)]
    rows += [
        [name, *("-" if own[key] is None else str(own[key]) for key in keys)]
        for name, own in scores.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
