"""Thinning a trained PGT's backbone, which then recovers faster than a new one learns."""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pathcli.errors import UsageError
from pathcli.nets.pgt.backbone import Block
from pathcli.nets.pgt.config import HEAD_WIDTH, PGTConfig
from pathcli.nets.pgt.model import PGT
from pathcli.training.recipe import Recipe

CHANGEABLE = ("mlp_ratio", "backbone_heads", "prompted_backbone", "grouping")


def thinner(old: PGTConfig, recipe: Recipe) -> PGTConfig:
    """A trained network's sizes, with those of the recipe's changes that it can take."""
    wishes = {name: value for name, value in recipe.network.items() if name in CHANGEABLE}
    new = recipe.model_copy(update={"network": wishes}).changed(old)
    if new.mlp_ratio > old.mlp_ratio or any(map(operator.gt, new.stage_heads, old.stage_heads)):
        raise UsageError("with init, mlp_ratio and backbone_heads may shrink but not grow")
    return new


@torch.no_grad()
def pruned(net: PGT, config: PGTConfig, images: Iterable[Tensor]) -> PGT:
    """`net` with the heads and MLP units that `config` has room for."""
    old = net.config
    if (config.mlp_ratio, config.stage_heads) == (old.mlp_ratio, old.stage_heads):
        return net

    blocks = {name: block for name, block in net.named_modules() if isinstance(block, Block)}
    layers = [layer for block in blocks.values() for layer in (block.attn.proj, block.mlp.fc2)]
    moments = _input_moments(net, layers, images)
    thin, state = PGT(config, len(net.plain_classifier.fc2.weight)), net.state_dict()

    def keep_rows(layer: str, rows: Tensor) -> None:
        for part in (f"{layer}.weight", f"{layer}.bias"):
            state[part] = state[part][rows]

    def keep_inputs(layer: str, group: int) -> Tensor:
        count = thin.get_parameter(f"{layer}.weight").shape[1]
        weights = torch.column_stack([state[f"{layer}.weight"], state[f"{layer}.bias"]])
        kept, weights = _drop_inputs(weights, moments[net.get_submodule(layer)], group, count)
        state[f"{layer}.weight"], state[f"{layer}.bias"] = weights[:, :-1][:, kept], weights[:, -1]
        return kept

    for name in blocks:
        keep_rows(f"{name}.mlp.fc1", keep_inputs(f"{name}.mlp.fc2", 1))
        kept = keep_inputs(f"{name}.attn.proj", HEAD_WIDTH)
        keep_rows(f"{name}.attn.qkv", kept.repeat(3))
        table = f"{name}.attn.relative_position_bias_table"
        state[table] = state[table][:, kept[::HEAD_WIDTH]]
    thin.load_state_dict(state)
    return thin


def _input_moments(
    net: PGT, layers: list[nn.Linear], images: Iterable[Tensor]
) -> dict[nn.Module, Tensor]:
    """The sum of x xᵀ over each layer's inputs, with a 1 appended to x for the bias."""
    sums: dict[nn.Module, Tensor] = {}

    def add(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = nn.functional.pad(inputs[0].flatten(0, -2), (0, 1), value=1)
        sums[layer] = (x.T @ x).double() + sums.get(layer, 0)

    net.observe(layers, add, images)
    return sums


def _drop_inputs(weights: Tensor, moments: Tensor, group: int, count: int) -> tuple[Tensor, Tensor]:
    """Which `count` inputs to keep, and the weights that best make up for the others.

    Optimal Brain Surgeon (Hassibi and Stork, 1993), on groups of neighbouring inputs.
    """
    weights = weights.double()
    inverse = torch.linalg.inv(moments + 1e-3 * moments.diag().mean() * torch.eye(len(moments)))
    left = torch.arange(len(moments) - 1).view(-1, group)
    while left.numel() > count:
        blocks = torch.linalg.inv(inverse[left[:, :, None], left[:, None]])
        own = weights[:, left].transpose(0, 1)
        cheapest = ((own @ blocks) * own).sum(dim=(1, 2)).argmin()
        shift = blocks[cheapest] @ inverse[left[cheapest]]
        weights -= own[cheapest] @ shift
        inverse.addmm_(inverse[:, left[cheapest]], shift, alpha=-1)
        left = left[torch.arange(len(left)) != cheapest]
    return torch.isin(torch.arange(len(moments) - 1), left), weights.float()
