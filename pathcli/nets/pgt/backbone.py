"""A Swin transformer with grouping prompts in every window (section 2.4, figure 3).

Tokens are (B, H*W + G, C): the image row by row, then the G prompts. Each image holds its prompts
once, so their projections and MLP are computed once; they are copied only for attention.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pathcli.nets.pgt.config import HEAD_WIDTH, PATCH_PX, PGTConfig
from pathcli.nets.pgt.layers import MLP


class Windows(NamedTuple):
    """Which tokens attend together. T is the window's area plus G."""

    gather: Tensor  # (windows * T,) the token in each slot of each window
    restore: Tensor  # (H * W,) the slot of each image token
    mask: Tensor  # (wrapped, T, T) for the last windows, which the shift wraps round the edge


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # the cache also serves training
def plan_windows(
    height: int, width: int, window: int, shift: int, prompts: int, device: torch.device
) -> Windows:
    area, count = window**2, height * width
    tokens = torch.arange(count).view(height, width).roll((-shift, -shift), (0, 1))
    tokens = tokens.view(height // window, window, width // window, window)
    tokens = tokens.transpose(1, 2).reshape(-1, area)
    side = 2 * (tokens // width < shift) + (tokens % width < shift)
    wrapped = side.any(dim=1)
    tokens, side = torch.cat([tokens[~wrapped], tokens[wrapped]]), side[wrapped]
    mask = F.pad(-1e4 * (side[:, :, None] != side[:, None]), (0, prompts, 0, prompts))

    copies = torch.arange(count, count + prompts).expand(len(tokens), -1)
    gather = torch.cat([tokens, copies], dim=1).flatten()
    return Windows(gather.to(device), gather.argsort()[:count].to(device), mask.to(device))


class WindowAttention(nn.Module):
    relative_index: Tensor

    def __init__(self, width: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.window, self.shift, self.heads = window, shift, heads
        self.qkv = nn.Linear(width, 3 * heads * HEAD_WIDTH)
        self.proj = nn.Linear(heads * HEAD_WIDTH, width)
        span = 2 * window - 1
        self.relative_position_bias_table = nn.Parameter(torch.zeros(span**2, self.heads))
        cell = (torch.arange(window)[:, None] * span + torch.arange(window)).flatten()
        self.register_buffer("relative_index", cell[:, None] - cell + span**2 // 2, False)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        (batch, length, _), channels = x.shape, self.heads * HEAD_WIDTH
        prompts, area = length - height * width, self.window**2
        slots = area + prompts
        windows = plan_windows(height, width, self.window, self.shift, prompts, x.device)
        bias = self.relative_position_bias_table[self.relative_index].permute(2, 0, 1)
        bias = F.pad(bias, (0, prompts, 0, prompts))[None].contiguous()

        # Windows first, then images: the wrapped windows, which alone need a mask, come last.
        starts = length * torch.arange(batch, device=x.device)[:, None]
        rows = (windows.gather.view(-1, 1, slots) + starts).flatten()
        qkv = self.qkv(x).flatten(0, 1).index_select(0, rows)
        qkv = qkv.view(-1, slots, 3, self.heads, HEAD_WIDTH)
        if self.shift:
            mask = windows.mask.repeat_interleave(batch, dim=0)[:, None]
            whole, wrapped = qkv.split([len(qkv) - len(mask), len(mask)])
            out = _attend(wrapped, bias + mask)
            out = torch.cat([_attend(whole, bias), out]) if len(whole) else out
        else:
            out = _attend(qkv, bias)

        out = out.reshape(-1, batch, slots, channels)
        first_image = windows.restore + windows.restore // slots * slots * (batch - 1)
        rows = (first_image + slots * torch.arange(batch, device=x.device)[:, None]).flatten()
        image = out.view(-1, channels).index_select(0, rows).view(batch, -1, channels)
        if prompts:  # the copies are averaged over the windows of their own image
            image = torch.cat([image, out[:, :, area:].mean(dim=0)], dim=1)
        return self.proj(image)


def _attend(qkv: Tensor, bias: Tensor) -> Tensor:
    """(N, T, 3, heads, 32) -> (N, T, heads, 32)"""
    q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
    return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype)).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, config: PGTConfig, stage: int, shift: int) -> None:
        super().__init__()
        width = config.stage_widths[stage]
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, config.stage_heads[stage], config.window, shift)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = MLP(width, config.mlp_ratio * width)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        x = x + self.attn(self.norm1(x), height, width)
        return x + self.mlp(self.norm2(x))


class PatchMerging(nn.Module):
    """Halves the resolution. A prompt stands for all four of the merged patches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, image: Tensor, prompts: Tensor) -> Tensor:
        batch, height, width, channels = image.shape
        quads = image.view(batch, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 4, 2, 5)
        merged = torch.cat([quads.reshape(batch, -1, 4 * channels), prompts.repeat(1, 1, 4)], dim=1)
        return self.reduction(self.norm(merged))


class PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, width, PATCH_PX, PATCH_PX)
        self.norm = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Stage(nn.Module):
    def __init__(self, config: PGTConfig, stage: int) -> None:
        super().__init__()
        self.downsample = PatchMerging(config.stage_widths[stage - 1]) if stage else None
        shifts = (i % 2 * config.window // 2 for i in range(config.depths[stage]))
        self.blocks = nn.ModuleList(Block(config, stage, shift) for shift in shifts)

    def forward(self, image: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
        _, height, width, _ = image.shape
        if self.downsample is None:
            x = torch.cat([image.flatten(1, 2), prompts], dim=1)
        else:
            x, height, width = self.downsample(image, prompts), height // 2, width // 2
        for block in self.blocks:
            x = block(x, height, width)
        image, prompts = x.split([height * width, prompts.shape[1]], dim=1)
        return image.unflatten(1, (height, width)), prompts


class PromptedSwin(nn.Module):
    """Parameters carry timm's names, so that its ImageNet weights load."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        self.window = config.window
        self.patch_embed = PatchEmbedding(config.embed_width)
        self.layers = nn.ModuleList(Stage(config, stage) for stage in range(len(config.depths)))

    def forward(self, images: Tensor, prompts: Tensor) -> list[Tensor]:
        """(B, H, W, 3) and (G, C) -> a (B, h, w, c) map per stage."""
        image, prompts = self.patch_embed(images), prompts.expand(len(images), -1, -1)
        prompts = prompts.to(image.dtype)  # or they would bring half precision back to full
        maps = []
        for stage in self.layers:
            image, prompts = stage(image, prompts)
            maps.append(image)
        return maps

    def load_timm(self, weights: Mapping[str, Tensor]) -> None:
        """Take the first blocks of each stage of a timm Swin whose window is at least as large."""
        state = {name: weights[name] for name in self.state_dict()}
        for name, table in state.items():
            if name.endswith("bias_table"):
                span = round(len(table) ** 0.5)
                trim = (span + 1) // 2 - self.window
                kept = slice(trim, span - trim)
                state[name] = table.view(span, span, -1)[kept, kept].flatten(0, 1)
        self.load_state_dict(state)
