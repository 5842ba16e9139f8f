"""Region, nuclei, windows, i-ViT: the path that `subtype`, `train` and `eval` share."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.special import softmax

from pathcli.configs import IViTModelConfig
from pathcli.journal import NO_JOURNAL, Journal, Steps
from pathcli.model import IViTModel, Stage
from pathcli.nets.ivit import PATCH_PX, Tokens
from pathcli.nuclei.table import OUTLINE, Points, points_of
from pathcli.nuclei.tokens import Selection, in_windows
from pathcli.pipelines.detection import run_stage
from pathcli.pipelines.networks import check_finite
from pathcli.slides.tiles import Area
from pathcli.slides.view import Box, View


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


def measure_nuclei(view: View, area: Area, stage: Stage, journal: Journal) -> pd.DataFrame:
    with closing(run_stage(view, area, stage, stage.detector.config.threshold, journal)) as tables:
        return pd.concat((table.drop(columns=OUTLINE) for table in tables), ignore_index=True)


def cut_patches(pixels: NDArray[np.uint8], centres: Points) -> NDArray[np.uint8]:
    """(N, 64, 64, 3), for centres that are at least half a patch from the edge."""
    left, top = (centres - PATCH_PX / 2).round().astype(int).T
    return sliding_window_view(pixels, (PATCH_PX, PATCH_PX, 3))[top, left, 0]


def read_patches(view: View, chosen: pd.DataFrame) -> NDArray[np.uint8]:
    """A patch on the slide's edge is filled with glass, and stays centred."""
    centres = points_of(chosen) / view.pixel_size[:2] / view.scale
    start = np.floor(centres.min(axis=0)).astype(int) - PATCH_PX // 2
    end = np.ceil(centres.max(axis=0)).astype(int) + PATCH_PX // 2
    return cut_patches(view.read(Box(*start.tolist(), *end.tolist())), centres - start)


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
    model: IViTModel, view: View, chosen: pd.DataFrame, journal: Journal = NO_JOURNAL
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A region's logits, and each nucleus's share of the attention.

    Windows count by their number of nuclei, so a region of any size is read the same way.
    """
    selection, view = model.config.selection, view.at(model.config.mpp)
    logits, attention = np.zeros(len(model.config.classes)), np.zeros(len(chosen))
    windows = in_windows(points_of(chosen), selection.window_um) if len(chosen) else []

    def work(rest: Sequence[NDArray[np.intp]]) -> Steps:
        for rows in rest:
            tokens = window_tokens(view, chosen.iloc[rows[: selection.top]], selection)
            own, paid = model.net(Tokens(*(field[None] for field in tokens)).to(model.device))
            check_finite(model, own)
            yield {"logits": own[0].cpu().numpy(), "paid": (paid[0] / paid.sum()).cpu().numpy()}

    steps = journal.steps(f"{view.slide.path.name}, windows", windows, work)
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
