"""Region, nuclei, windows, i-ViT: the path that `subtype`, `train` and `eval` share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import softmax

from pathcli.inference.ivit import IViTModel, IViTModelConfig
from pathcli.nets.ivit import Tokens
from pathcli.nuclei.patches import read_patches
from pathcli.nuclei.table import points_of
from pathcli.nuclei.tokens import Selection, in_windows
from pathcli.runtime.journal import Steps
from pathcli.slides.view import View


class Evidence(NamedTuple):
    """What a region says, before calibration."""

    logits: NDArray[np.float64]
    kept: int  # nuclei
    found: int
    sure: int = 0  # the kept nuclei that count towards `min_nuclei`

    @classmethod
    def of(
        cls, logits: NDArray[np.float64], chosen: pd.DataFrame, found: int, config: IViTModelConfig
    ) -> "Evidence":
        return cls(logits, len(chosen), found, int((chosen["grade"] >= config.min_grade).sum()))


def window_tokens(view: View, chosen: pd.DataFrame, selection: Selection) -> Tokens:
    """The tokens of one window's top nuclei, with no batch axis."""
    points = points_of(chosen)
    return Tokens(
        torch.from_numpy(read_patches(view, chosen)),
        torch.tensor((points - points.min(axis=0)) / view.mpp).float(),
        torch.tensor(chosen["grade"].to_numpy()),
        torch.tensor(chosen[selection.measurements].to_numpy(np.float32).copy()),
        torch.ones(len(chosen), dtype=torch.bool),
    )


@torch.inference_mode()
def weigh(
    model: IViTModel, view: View, chosen: pd.DataFrame
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A region's logits, and each nucleus's share of the attention.

    Windows count by their number of nuclei, so a region of any size is read the same way.
    """
    selection, view = model.config.selection, model.config.seen(view)
    logits, attention = np.zeros(len(model.config.classes)), np.zeros(len(chosen))
    windows = in_windows(points_of(chosen), selection.window_um) if len(chosen) else []

    def work(rest: Sequence[NDArray[np.intp]]) -> Steps:
        for rows in rest:
            tokens = window_tokens(view, chosen.iloc[rows[: selection.top]], selection)
            own, paid = model.net(Tokens(*(field[None] for field in tokens)).to(model.device))
            model.check_finite(own)
            yield {"logits": own[0].cpu().numpy(), "paid": (paid[0] / paid.sum()).cpu().numpy()}

    steps = view.journal.steps(f"{view.slide.path.name}, windows", windows, work)
    for rows, step in zip(windows, steps, strict=True):
        share = len(rows) / len(chosen)
        logits += share * step["logits"]
        attention[rows[: selection.top]] = share * step["paid"]
    return logits, attention


def pool(parts: list[Evidence]) -> Evidence:
    logits, kept, *others = (np.array(column) for column in zip(*parts, strict=True))
    return Evidence(kept @ logits / max(kept.sum(), 1), *(int(x.sum()) for x in (kept, *others)))


def too_few(config: IViTModelConfig, evidence: Evidence) -> str | None:
    """The reason, if the nuclei cannot bear a call."""
    needed = max(config.min_nuclei, math.ceil(config.min_share * evidence.found))
    if evidence.sure >= needed:
        return None
    kind = "tumour nuclei" if config.selection.keep == "tumour" else "nuclei to judge by"
    sure = " are clearly such" if config.min_grade else ""
    return f"too few {kind}: {evidence.sure:,} of {evidence.found:,}{sure}; a call needs {needed:,}"


def decide(config: IViTModelConfig, evidence: Evidence) -> tuple[NDArray[np.float64], str | None]:
    """Calibrated probabilities, and the reason if they make no call."""
    if reason := too_few(config, evidence):
        return softmax(np.zeros_like(evidence.logits)), reason
    chances = softmax(config.logit_scale * evidence.logits)
    if chances.max() < config.threshold:
        return chances, f"no class reaches a probability of {config.threshold:g}"
    return chances, None
