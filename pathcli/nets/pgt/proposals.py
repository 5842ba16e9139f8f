"""Proposal selection: a dense map of nucleus centres, whose peaks become the decoder's queries."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pathcli.nets.pgt.config import PATCH_PX, PGTConfig

PEAK_LOGIT = -2.4  # a probability of 0.08; the decoder rejects the weak peaks that this lets in


class ProposalMap(nn.Module):
    """Joins the encoder's finest level to the first stage, which alone can part close nuclei."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        width = config.detail_width
        self.cells = PATCH_PX // config.proposal_stride
        self.from_stage = nn.Sequential(
            nn.LayerNorm(config.embed_width), nn.Linear(config.embed_width, width)
        )
        self.from_encoder = nn.Linear(config.width, width)
        self.fuse = nn.Conv2d(width, width, 3, padding=1)
        self.score = nn.Conv2d(width, self.cells**2, 3, padding=1)
        nn.init.constant_(self.get_parameter("score.bias"), PEAK_LOGIT - 0.6)

    def forward(self, stage: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Gives features (B, H/4, W/4, C) and logits (B, H/stride, W/stride)."""
        context = self.from_encoder(encoded).permute(0, 3, 1, 2)
        context = F.interpolate(context, scale_factor=2, mode="bilinear")
        detail = F.gelu(self.fuse(F.gelu(self.from_stage(stage).permute(0, 3, 1, 2) + context)))
        logits = F.pixel_shuffle(self.score(detail), self.cells)[:, 0]
        return detail.permute(0, 2, 3, 1).float(), logits.float()


def find_peaks(logits: Tensor, stride: int) -> list[Tensor]:
    """Each image's local maxima as (N, 2) pixel positions, strongest first. N has no cap."""
    padded = F.pad(logits.detach(), (1, 1, 1, 1), value=-torch.inf)
    rows, columns = logits.shape[1:]
    around = [padded[:, y : y + rows, x : x + columns] for y in range(3) for x in range(3)]
    centre = around[4]
    is_peak = centre > PEAK_LOGIT
    for before, after in zip(around[:4], around[5:], strict=True):
        is_peak &= (centre > before) & (centre >= after)  # a plateau gives one peak
    # All images at once: on a GPU, each selection by a mask waits for the device.
    image, row, column = is_peak.nonzero().T
    order = centre[image, row, column].argsort(descending=True, stable=True)
    order = order[image[order].argsort(stable=True)]
    peaks = (torch.stack([column, row], dim=1)[order] + 0.5) * stride
    return list(peaks.split(is_peak.sum(dim=(1, 2)).tolist()))
