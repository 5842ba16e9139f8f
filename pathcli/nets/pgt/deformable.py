"""The deformable encoder and decoder (section 2.1; Zhu et al., Deformable DETR).

Feature levels are (B, H, W, D). Nothing here sees an absolute position or a tile-wide statistic,
so a network trained on small crops behaves the same on large tiles.
"""

import math
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.layers import MLP, AddNorm, cell_centres


class Neck(nn.Module):
    """Brings the backbone's maps, from its second stage on, to one width."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        widths = config.stage_widths[1:]
        self.inputs = nn.ModuleList(nn.LayerNorm(width) for width in widths)
        self.laterals = nn.ModuleList(nn.Linear(width, config.width) for width in widths)
        self.extra = nn.Conv2d(widths[-1], config.width, 3, 2, 1) if config.extra_level else None
        self.outputs = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(config.levels))

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        stages = [norm(x) for norm, x in zip(self.inputs, stages, strict=True)]
        levels = [lateral(x) for lateral, x in zip(self.laterals, stages, strict=True)]
        if self.extra is not None:
            levels.append(self.extra(stages[-1].permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return [norm(x) for norm, x in zip(self.outputs, levels, strict=True)]


class DeformableAttention(nn.Module):
    """Each head reads a few points of each level, at offsets that the query predicts."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        heads, levels, points = config.heads, config.levels, config.sampling_points
        self.shape = (heads, levels, points)
        self.offsets = nn.Linear(config.width, heads * levels * points * 2)
        self.weights = nn.Linear(config.width, heads * levels * points)
        self.value = nn.Linear(config.width, config.width)
        self.out = nn.Linear(config.width, config.width)

        # At first each head looks along its own direction, with equal weights.
        angle = torch.arange(heads) * 2 * math.pi / heads
        direction = torch.stack([angle.cos(), angle.sin()], dim=1)[:, None, None]
        reach = torch.arange(points)[:, None] + 0.5
        self.offsets.bias.data = (direction * reach).repeat(1, levels, 1, 1).flatten()
        for tensor in (self.offsets.weight, self.weights.weight, self.weights.bias):
            nn.init.zeros_(tensor)

    def forward(self, queries: Tensor, where: Tensor, levels: list[Tensor]) -> Tensor:
        """(B, Q, D) at (B, Q, 2) positions in 0..1 -> (B, Q, D)"""
        batch, count, width = queries.shape
        heads, _, points = self.shape
        # The queries become the last axis: operations along a short one are slow.
        offsets = self.offsets(queries).mT.float().reshape(batch, *self.shape, 2, count)
        weights = self.weights(queries).mT.reshape(batch, heads, -1, count).contiguous()
        weights = weights.softmax(dim=2).view(batch * heads, -1, 1, points, count)
        centres = (2 * where - 1).mT.contiguous()[:, None, None]

        read = []
        for level, offset, weight in zip(
            levels, offsets.contiguous().unbind(2), weights.unbind(1), strict=True
        ):
            _, rows, columns, _ = level.shape
            values = self.value(level).permute(0, 3, 1, 2).reshape(batch * heads, -1, rows, columns)
            grid = centres + offset * where.new_tensor([[2 / columns], [2 / rows]])
            grid = grid.flatten(0, 1).mT.contiguous()  # (B * heads, points, Q, 2)
            read.append((F.grid_sample(values, grid, align_corners=False) * weight).sum(dim=2))
        return self.out(reduce(torch.add, read).view(batch, width, count).transpose(1, 2))


class DeformableLayer(nn.Module):
    """Deformable attention, then a feed-forward network."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        self.attention = DeformableAttention(config)
        self.add_attention = AddNorm(config.width, config.dropout)
        self.ffn = MLP(config.width, config.ffn_width)
        self.add_ffn = AddNorm(config.width, config.dropout)

    def forward(self, queries: Tensor, where: Tensor, levels: list[Tensor]) -> Tensor:
        queries = self.add_attention(queries, self.attention(queries, where, levels))
        return self.add_ffn(queries, self.ffn(queries))


class Encoder(nn.Module):
    """Every token of every level is a query at its own centre."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DeformableLayer(config) for _ in range(config.encoder_layers))

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        shapes = [level.shape[1:3] for level in levels]
        centres = torch.cat([cell_centres(*shape, device=levels[0].device) for shape in shapes])
        tokens = torch.cat([level.flatten(1, 2) for level in levels], dim=1)
        for layer in self.layers:
            tokens = layer(tokens, centres[None], levels)
            parts = tokens.split([shape.numel() for shape in shapes], dim=1)
            levels = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
        return levels


def nearest_queries(points: Tensor, valid: Tensor, count: int) -> Tensor:
    """(B, Q, count) indices of each query's nearest in its own image; itself if there are few."""
    batch, length = valid.shape
    nearest = torch.arange(length, device=points.device)[:, None].repeat(batch, 1, count)
    for start in range(0, length, 1024):  # in slices, so that memory is linear in Q
        rows, found = slice(start, start + 1024), min(count, length)
        distances = torch.cdist(points[:, rows], points).masked_fill_(~valid[:, None], math.inf)
        apart, closest = distances.topk(found, largest=False)
        nearest[:, rows, :found] = closest.where(apart.isfinite(), nearest[:, rows, :found])
    return nearest


class NeighbourAttention(nn.Module):
    """Self-attention among nearby queries, which see each other's relative position."""

    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.width)
        self.key_value = nn.Linear(config.width, 2 * config.width)
        self.position = MLP(2, 16, 2 * config.width)
        self.out = nn.Linear(config.width, config.width)

    def forward(self, queries: Tensor, points_px: Tensor, nearest: Tensor) -> Tensor:
        batch, count, _ = queries.shape
        rows = nearest + count * torch.arange(batch, device=nearest.device)[:, None, None]

        def of_neighbours(x: Tensor) -> Tensor:  # (B, Q, C) -> (B, Q, K, C)
            return x.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, -1)

        apart = torch.asinh((of_neighbours(points_px) - points_px[:, :, None]) / 8)
        pairs = of_neighbours(self.key_value(queries)) + self.position(apart)
        keys, values = pairs.unflatten(-1, (2, self.heads, -1)).unbind(3)  # (B, Q, K, heads, d)
        asking = self.query(queries).view(batch, count, 1, self.heads, -1)
        weights = ((asking * keys).sum(dim=-1) / math.sqrt(keys.shape[-1])).softmax(dim=2)
        return self.out((weights[..., None] * values).sum(dim=2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self, config: PGTConfig) -> None:
        super().__init__()
        self.neighbours = NeighbourAttention(config)
        self.add_neighbours = AddNorm(config.width, config.dropout)
        self.cross = DeformableLayer(config)

    def forward(
        self,
        queries: Tensor,
        points_px: Tensor,
        size_px: Tensor,
        nearest: Tensor,
        levels: list[Tensor],
    ) -> Tensor:
        queries = self.add_neighbours(queries, self.neighbours(queries, points_px, nearest))
        return self.cross(queries, points_px / size_px, levels)
