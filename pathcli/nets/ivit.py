"""i-ViT (Gao et al., 2021): a transformer whose tokens are nuclei."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_PX = 64
GRID_PX = 20  # positions are learnt for cells of this size
GRADES = 5  # 0 is a nucleus that is not a tumour cell's
PATCH_FEATURES = 120


@dataclass(frozen=True)
class IViTConfig:
    """The defaults are the compact size. The paper's is 84 wide, with 12 layers of 12 heads."""

    width: int = 48
    layers: int = 2
    heads: int = 4
    mlp_width: int = 128
    dropout: float = 0.1
    patch_dropout: float = 0.1  # the share of training windows that show no pixels

    def __post_init__(self) -> None:
        if not all(1 <= n <= 1024 for n in (self.width, self.layers, self.heads, self.mlp_width)):
            raise ValueError("sizes run from 1 to 1024")
        if self.width % self.heads or self.width % 2:
            raise ValueError("heads and 2 must divide width")
        if not (0 <= self.dropout < 1 and 0 <= self.patch_dropout < 1):
            raise ValueError("dropouts run from 0 to 1")


class Tokens(NamedTuple):
    """The N chosen nuclei of a window, or of each of B windows, padded to the longest."""

    patches: Tensor  # (B, N, 64, 64, 3) uint8
    positions: Tensor  # (B, N, 2) x and y in the window's pixels
    grades: Tensor  # (B, N)
    measurements: Tensor  # (B, N, M)
    valid: Tensor  # (B, N)

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(*(field.to(device, non_blocking=True) for field in self))


class PatchCNN(nn.Module):
    """The tiny CNN up to its last layer: (N, 64, 64, 3) uint8 -> (N, 120)"""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 3)
        self.conv2 = nn.Conv2d(6, 16, 3)
        self.fc = nn.Linear(16 * 14 * 14, PATCH_FEATURES)

    def forward(self, patches: Tensor) -> Tensor:
        # A few at a time stay in the CPU's cache.
        parts = [patches] if patches.is_cuda else patches.split(32)
        return F.gelu(self.fc(torch.cat([self._convolve(part) for part in parts])))

    def _convolve(self, patches: Tensor) -> Tensor:
        x = patches.permute(0, 3, 1, 2).float().sub_(170).div_(64)
        x = F.max_pool2d(self.conv1(x), 2).relu()
        return F.max_pool2d(self.conv2(x), 2).relu().flatten(1)


class Block(nn.Module):
    """Eq. 2 and 3. Padding is never attended to."""

    def __init__(self, config: IViTConfig) -> None:
        super().__init__()
        width = config.width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, config.heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, config.mlp_width), nn.GELU(), nn.Linear(config.mlp_width, width)
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the class token's (B, N + 1) attention, unless training."""
        normed = self.norm1(x)
        read, weights = self.attention(normed, normed, normed, padding, not self.training)
        x = x + self.dropout(read)
        x = x + self.dropout(self.mlp(self.norm2(x)))
        return x, x.new_zeros(padding.shape) if weights is None else weights[:, 0]


class IViT(nn.Module):
    measurement_mean: Tensor
    measurement_spread: Tensor

    def __init__(self, config: IViTConfig, classes: int, window_px: int, measurements: int) -> None:
        super().__init__()
        self.config = config
        width, cells = config.width, window_px // GRID_PX + 2
        self.cnn = PatchCNN()
        self.from_patch = nn.Linear(PATCH_FEATURES, width)
        nn.init.zeros_(self.from_patch.weight)  # pixels count only as far as training finds a use
        # Tables start at zero, so that a row which training never meets adds nothing.
        self.columns = nn.Parameter(torch.zeros(cells, width // 2))
        self.rows = nn.Parameter(torch.zeros(cells, width // 2))
        self.grades = nn.Parameter(torch.zeros(GRADES, width))
        self.from_measurements = nn.Parameter(0.3 * torch.randn(measurements, width))
        self.class_token = nn.Parameter(0.02 * torch.randn(width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))
        self.register_buffer("measurement_mean", torch.zeros(measurements))
        self.register_buffer("measurement_spread", torch.ones(measurements))

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """(B, classes) logits, and the (B, N) attention that the class token paid each nucleus."""
        x = torch.cat([self.class_token.expand(len(tokens.valid), 1, -1), self._embed(tokens)], 1)
        padding, attention = F.pad(~tokens.valid, (1, 0)), []
        for block in self.blocks:
            x, weights = block(x, padding)
            attention.append(weights[:, 1:])
        return self.head(x[:, 0]).float(), torch.stack(attention).mean(dim=0)  # Eq. 4

    def _embed(self, tokens: Tokens) -> Tensor:
        """Eq. 1, with the measurements added."""
        cells = (tokens.positions / GRID_PX).ceil().long().clamp(0, len(self.rows) - 1)
        position = torch.cat([self.columns[cells[..., 0]], self.rows[cells[..., 1]]], dim=-1)
        standard = (tokens.measurements - self.measurement_mean) / self.measurement_spread
        x = position + self.grades[tokens.grades] + standard @ self.from_measurements

        shown = tokens.valid
        if self.training:  # or a few patients' stains would be all that it learns
            shown = shown & (torch.rand_like(x[:, :1, 0]) >= self.config.patch_dropout)
        seen = self.from_patch(self.cnn(tokens.patches[shown]))
        return x.index_put((shown,), seen.to(x.dtype), accumulate=True)
