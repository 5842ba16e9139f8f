"""A small CNN that reads the pixel size of H&E from the size of what it shows."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CROP_PX = 96
WIDTHS = (3, 24, 40, 40, 64, 64, 96, 96)


class PixelSizeNet(nn.Module):
    """Each place gives a reading and its weight, so that glass and bare stroma have little say."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for inputs, width in pairwise(WIDTHS):
            stride = 1 if width == inputs else 2
            self.layers.append(nn.Conv2d(inputs, width, 3, stride, 1, bias=False))
            self.layers.extend([nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
        self.layers.append(nn.Conv2d(WIDTHS[-1], 2, 1))

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """(B, H, W, 3) uint8 -> each crop's log2 of µm/px, and 1 / its expected error."""
        readings, weights = self.layers((crops.permute(0, 3, 1, 2) - 180.0) / 64).float().unbind(1)
        weights = 4 * F.softplus(weights) + 1e-3
        return (weights * readings).sum((1, 2)) / weights.sum((1, 2)), weights.mean((1, 2))


def laplace_loss(readings: Tensor, precisions: Tensor, truths: Tensor) -> Tensor:
    return (precisions * (readings - truths).abs() - torch.log(precisions / 10)).mean()
