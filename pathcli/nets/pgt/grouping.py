"""The grouping transformer classifier (section 2.2, figure 2)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pathcli.nets.pgt.config import PGTConfig
from pathcli.nets.pgt.layers import MLP


class GroupingBlock(nn.Module):
    """Refines N centres against the items, then merges each item into one centre."""

    def __init__(self, config: PGTConfig, centres: int) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.norm_items, self.norm_mixing, self.norm_cross, self.norm_ffn, self.norm_centres = (
            nn.LayerNorm(width) for _ in range(5)
        )
        self.mixing = MLP(centres, config.mixing_width)
        self.cross_query, self.cross_out, self.query, self.out = (
            nn.Linear(width, width) for _ in range(4)
        )
        self.keys_values = nn.Linear(width, 4 * width)  # for cross-attention and for assignment
        self.ffn = MLP(width, config.ffn_width)
        # The block starts close to the identity, so that Gumbel noise does not swamp the centres.
        for layer in (self.mixing.fc2, self.cross_out, self.ffn.fc2, self.out):
            layer.weight.data *= 0.1
            nn.init.zeros_(layer.bias)

    def forward(self, centres: Tensor, items: Tensor, valid: Tensor) -> Tensor:
        """(B, N, D) centres and (B, Q, D) items, of which (B, Q) are valid -> (B, N, D)"""
        cross_keys, cross_values, keys, values = self.keys_values(self.norm_items(items)).chunk(
            4, -1
        )

        centres = centres + self.mixing(self.norm_mixing(centres).mT).mT
        asking = self.cross_query(self.norm_cross(centres))
        q, k, v = (
            x.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for x in (asking, cross_keys, cross_values)
        )
        # Written out, because Q changes at every step and fused GPU kernels are planned per shape.
        logits = q @ k.mT / math.sqrt(k.shape[-1])
        weights = logits.masked_fill(~valid[:, None, None], -1e4).softmax(dim=-1)
        read = (weights @ v).transpose(1, 2).flatten(2)
        centres = centres + self.cross_out(read)
        centres = self.norm_centres(centres + self.ffn(self.norm_ffn(centres)))

        scores = (self.query(centres) @ keys.mT).float() / math.sqrt(keys.shape[-1])  # (B, N, Q)
        if self.training:
            members = F.gumbel_softmax(scores, hard=True, dim=1)  # Eq. 1 and 2
        else:
            members = torch.zeros_like(scores).scatter_(1, scores.argmax(dim=1, keepdim=True), 1)
        members = members * valid[:, None]
        return centres + self.out(
            members / (members.sum(dim=2, keepdim=True) + 1) @ values
        )  # Eq. 3


class GroupingClassifier(nn.Module):
    """Groups queries into the prompts, and those groups into classes."""

    def __init__(self, config: PGTConfig, classes: int) -> None:
        super().__init__()
        self.from_prompts = nn.Sequential(
            nn.LayerNorm(config.embed_width), nn.Linear(config.embed_width, config.width)
        )
        self.into_groups = GroupingBlock(config, config.prompts)
        self.class_tokens = nn.Parameter(torch.randn(classes, config.width))
        self.into_classes = GroupingBlock(config, classes)

    def forward(self, queries: Tensor, valid: Tensor, prompts: Tensor) -> Tensor:
        """(B, Q, D) queries and (G, C) prompts -> (B, Q, classes) logits"""
        batch = len(queries)
        groups = self.into_groups(self.from_prompts(prompts).expand(batch, -1, -1), queries, valid)
        every_group = valid.new_ones(groups.shape[:2])
        classes = self.into_classes(self.class_tokens.expand(batch, -1, -1), groups, every_group)
        return queries @ classes.mT / math.sqrt(queries.shape[-1])
