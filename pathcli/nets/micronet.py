"""Micro-Net (Raza et al., 2019): a class for every pixel, from inputs at several resolutions.

Its convolutions are unpadded and its bridge is stretched over the whole input, so it takes
252 × 252 pixels and no other size. `MicroNet.segment` covers a larger image with such windows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WINDOW_PX = 252
TRIM_PX = 8  # a window's rim has seen too little, and is left to its neighbours
STRIDE_PX = WINDOW_PX - 2 * TRIM_PX


@dataclass(frozen=True)
class MicroNetConfig:
    """The defaults are the narrow size. The paper's is width 64 and head_width 512."""

    width: int = 8  # of the first block; each later one doubles it
    head_width: int = 8  # the most channels that are enlarged to full size
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if not (1 <= self.width <= 128 and 1 <= self.head_width <= 1024 and 0 <= self.dropout < 1):
            raise ValueError("width runs from 1 to 128, head_width to 1024, dropout from 0 to 1")


def _two_convs(inputs: int, width: int) -> nn.Sequential:
    """Takes 4 pixels off each side's length."""
    return nn.Sequential(
        nn.Conv2d(inputs, width, 3, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 3, bias=False),
        nn.BatchNorm2d(width),
        nn.ReLU(inplace=True),
    )


def _regrow(width: int) -> nn.Conv2d:
    """Puts those 4 pixels back: a 5 × 5 transposed convolution, in its faster padded form."""
    return nn.Conv2d(width, width, 5, padding=4)


class Down(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.main = _two_convs(inputs, width)
        self.side = _two_convs(3, width)

    def forward(self, features: Tensor, small_image: Tensor) -> Tensor:
        return torch.cat([F.max_pool2d(self.main(features), 2), self.side(small_image)], dim=1)


class Up(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(2 * width, width, 2, 2), _two_convs(width, width), _regrow(width)
        )
        self.skip = _regrow(width)
        self.join = nn.Sequential(
            nn.Conv2d(2 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)
        )

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        return self.join(torch.cat([self.main(features), self.skip(skip)], dim=1))


class MicroNet(nn.Module):
    """Output 0 is the background; the classes follow."""

    def __init__(self, config: MicroNetConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        widths, outputs = [config.width << level for level in range(4)], classes + 1
        self.down = nn.ModuleList(Down(w if level else 3, w) for level, w in enumerate(widths))
        self.bridge = _two_convs(2 * widths[-1], 4 * widths[-1])
        self.up = nn.ModuleList(Up(2 * width) for width in reversed(widths))
        self.enlarge = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(2 * width, min(2 * width, config.head_width), factor, factor),
                nn.Conv2d(min(2 * width, config.head_width), outputs, 3),
                nn.LeakyReLU(0.1),  # so few channels cannot afford to lose one
                nn.Dropout(config.dropout),
            )
            for width, factor in zip(widths, (2, 4, 8), strict=False)
        )
        self.auxiliary = nn.ModuleList(nn.Conv2d(outputs, outputs, 3) for _ in self.enlarge)
        self.out = nn.Conv2d(3 * outputs, outputs, 3)

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 252, 252, 3) uint8 -> (B, classes + 1, 252, 252) logits, the main output first.

        The three auxiliary outputs follow while training.
        """
        features = (images.permute(0, 3, 1, 2) - 180.0) / 64
        # Halving 256 pixels, where the paper resizes 252, lines the side paths up exactly.
        small, skips = F.pad(features, (2, 2, 2, 2), "replicate"), []
        for block in self.down:
            small = F.avg_pool2d(small, 2)
            features = block(features, small)
            skips.append(features)  # 124, 60, 28 and 12 pixels
        features, risen = self.bridge(features), []
        for block in self.up:
            features = block(features, skips.pop())
            risen.append(features)  # 16, 32, 64 and 128 pixels
        enlarged = [layer(risen.pop()) for layer in self.enlarge]
        main = self.out(torch.cat(enlarged, dim=1))
        if not self.training:
            return [main]
        return [main, *(layer(x) for layer, x in zip(self.auxiliary, enlarged, strict=True))]

    def segment(self, image: Tensor) -> Tensor:
        """(H, W, 3) uint8, with sides that are multiples of 236 -> (H, W, classes + 1) chances"""
        padded = F.pad(image.permute(2, 0, 1), (TRIM_PX,) * 4, "replicate").permute(1, 2, 0)
        windows = padded.unfold(0, WINDOW_PX, STRIDE_PX).unfold(1, WINDOW_PX, STRIDE_PX)
        rows = []
        for row in windows.permute(0, 1, 3, 4, 2):
            logits = self(row.contiguous())[0][..., TRIM_PX:-TRIM_PX, TRIM_PX:-TRIM_PX]
            rows.append(
                logits.float().contiguous().softmax(dim=1).permute(2, 0, 3, 1).flatten(1, 2)
            )
        return torch.cat(rows)

    def adopt(self, other: "MicroNet") -> None:
        """Take all of a network's weights except those that belong to its classes."""
        for part in ("down", "bridge", "up"):
            self.get_submodule(part).load_state_dict(other.get_submodule(part).state_dict())


def pixel_loss(logits: Tensor, inside: Tensor, allowed: Tensor, weights: Tensor) -> Tensor:
    """Pixel-weighted cross-entropy.

    `inside` (B, H, W) is the share of a pixel that lies in a nucleus, and `allowed`
    (B, classes, H, W) marks the classes that this nucleus may be; their chances are summed.
    """
    log_p = logits.float().contiguous().log_softmax(dim=1)
    nucleus = log_p[:, 1:].masked_fill(~allowed, -math.inf).logsumexp(dim=1)
    return -(weights * (inside * nucleus + (1 - inside) * log_p[:, 0])).mean()
