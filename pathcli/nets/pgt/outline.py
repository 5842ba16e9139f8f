"""An outline for each query: the lengths of rays from its point, as in StarDist and LSP-DETR."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.layers import sample_at

RAYS = 32
PROBES = 16  # the rays that are looked along; each also answers for the next
# As shares of the head's reach: a ray's segments, and where a probe reads the features.
SEGMENTS = torch.tensor([2, 1.5, 1, 1, 1, 1.5, 1.5, 2, 2, 3, 3, 4.5]) / 24
FEATURE_STEPS = torch.tensor([3, 6, 10, 16]) / 24
FEATURES, WIDTH, LAYERS = 8, 40, 3
MASK_ZOOM = 2  # the masks that teach it are this much finer than the picture


def spokes(rays: int, lengths: Tensor) -> Tensor:
    """(rays, lengths, 2) offsets in x and y."""
    angles = torch.arange(rays, device=lengths.device) * 2 * math.pi / rays
    return torch.stack([angles.cos(), angles.sin()], dim=1)[:, None] * lengths[:, None]


class OutlineHead(nn.Module):
    """Says of each segment of a ray whether it is inside, which learns faster than a length."""

    segments: Tensor
    pixel_spokes: Tensor
    feature_spokes: Tensor

    def __init__(self, config: PGTConfig, reach_px: int) -> None:
        super().__init__()
        self.project = nn.Linear(config.detail_width, FEATURES)  # first, so that sampling is cheap
        self.from_probe = nn.Linear(3 * len(SEGMENTS) + FEATURES * len(FEATURE_STEPS), WIDTH)
        self.from_query = nn.Linear(config.width, WIDTH)
        self.around = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in range(LAYERS))
        self.out = nn.Linear(WIDTH, RAYS // PROBES * len(SEGMENTS))
        self.out.bias.data = torch.linspace(3, -6, len(SEGMENTS)).repeat(RAYS // PROBES)
        segments = reach_px * SEGMENTS
        self.register_buffer("segments", segments, False)
        self.register_buffer(
            "pixel_spokes", spokes(PROBES, segments.cumsum(0) - segments / 2), False
        )
        self.register_buffer("feature_spokes", spokes(PROBES, reach_px * FEATURE_STEPS), False)

    def forward(self, pixels: Tensor, detail: Tensor, queries: Tensor, points: Tensor) -> Tensor:
        """One image's (H, W, 3) and (h, w, C), and N queries and points -> (N, RAYS) in pixels."""
        size = points.new_tensor(pixels.shape[1::-1])

        def along(offsets: Tensor, values: Tensor) -> Tensor:
            where = (points[:, None] + offsets.flatten(0, 1)) / size
            read = sample_at(values[None], where.view(1, -1, 2))
            return read.reshape(len(points), PROBES, offsets.shape[1] * values.shape[-1])

        seen = along(self.pixel_spokes, pixels), along(self.feature_spokes, self.project(detail))
        x = self.from_probe(torch.cat(seen, dim=-1)) + self.from_query(queries)[:, None]
        for layer in self.around:  # convolutions round the circle
            hidden = F.relu(x)
            x = x + layer(torch.cat([hidden.roll(1, 1), hidden, hidden.roll(-1, 1)], dim=-1))
        inside = self.out(F.relu(x)).view(len(points), RAYS, len(SEGMENTS)).float().sigmoid()
        return (inside * self.segments).sum(dim=2)


def outline_loss(
    rays: Tensor, points: Tensor, own: Tensor, instances: Tensor, reach: int
) -> Tensor:
    """The polar IoU loss (Xie et al., PolarMask), summed over the nuclei of one square crop.

    `own` holds each one's number in the mask `instances`.
    """
    step = 1 / MASK_ZOOM
    offsets = spokes(RAYS, torch.arange(step / 2, reach, step, device=rays.device))
    cells = ((points[:, None, None] + offsets) / step).floor().long()
    x, y = cells.clamp(0, len(instances) - 1).unbind(-1)
    inside = instances[y, x] == own[:, None, None]
    lengths = step * inside.sum(dim=2)
    # A ray that is still inside where the crop ends has no known length.
    known = ~(inside & (cells != torch.stack([x, y], dim=-1)).any(dim=-1)).any(dim=2)
    longer, shorter = ((pick(rays, lengths) * known).sum(dim=1) for pick in (torch.max, torch.min))
    return (((longer + 1) / (shorter + 1)).log() * inside[:, 0, 0]).sum()
