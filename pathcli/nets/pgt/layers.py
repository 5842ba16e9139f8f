"""Small pieces that several parts of the network share."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, out: int | None = None) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, out or width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class AddNorm(nn.Module):
    """The post-norm residual connection of DETR."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        return self.norm(x + self.dropout(update))


def float32_on_cpu(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For work on queries: in bfloat16, a CPU would compile kernels for each number of them."""

    @wraps(work)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with torch.autocast("cpu", enabled=False):
            return work(*args, **kwargs)

    return wrapped


def sample_at(feature_map: Tensor, where: Tensor) -> Tensor:
    """Read (B, H, W, C) bilinearly at (B, Q, 2) positions, x and y in 0..1, giving (B, Q, C)."""
    sampled = F.grid_sample(
        feature_map.permute(0, 3, 1, 2),
        2 * where[:, None] - 1,
        padding_mode="border",
        align_corners=False,
    )
    return sampled[:, :, 0].transpose(1, 2)


def cell_centres(*shape: int, device: torch.device) -> Tensor:
    """(H * W, 2) positions, x and y in 0..1, row by row."""
    axes = ((torch.arange(cells, device=device) + 0.5) / cells for cells in shape)
    return torch.cartesian_prod(*axes).flip(1)
