"""The dense layers in 8-bit integers, which x86 processors multiply twice as fast as floats.

Each layer's input range is measured once, after training, so a result depends on no other tile.
"""

import copy
import platform
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pathcli.nets.pgt.layers import MLP
from pathcli.nets.pgt.model import PGT

DENSE_PARTS = ("backbone.", "neck.", "encoder.")  # the decoder's work is small
LARGEST_WEIGHT = 63  # without VNNI, two products are summed in 16 bits, and 7 cannot overflow

Ranges = Mapping[str, tuple[float, float]]


def is_available() -> bool:
    return platform.machine() in ("x86_64", "AMD64") and hasattr(
        torch.ops.onednn, "qlinear_prepack"
    )


def dense_layers(net: PGT) -> dict[nn.Linear, str]:
    return {
        layer: name
        for name, layer in net.named_modules()
        if isinstance(layer, nn.Linear) and name.startswith(DENSE_PARTS)
    }


@torch.no_grad()
def measure_ranges(net: PGT, images: Iterable[Tensor]) -> dict[str, tuple[float, float]]:
    """The least and the greatest input of each dense layer."""
    names = dense_layers(net)
    ranges = dict.fromkeys(names.values(), (-0.01, 0.01))

    def widen(layer: nn.Linear, inputs: tuple[Tensor]) -> None:
        (low, high), seen = ranges[names[layer]], inputs[0].aminmax()
        ranges[names[layer]] = min(low, seen.min.item()), max(high, seen.max.item())

    net.observe(names, widen, images)
    return {name: (round(low, 3), round(high, 3)) for name, (low, high) in ranges.items()}


@torch.no_grad()
def quantised(net: PGT, ranges: Ranges) -> PGT:
    net = copy.deepcopy(net)
    for name, (low, high) in ranges.items():
        net.set_submodule(name, Int8Linear(net.get_submodule(name), low, high))
    for name, part in list(net.named_modules()):
        if isinstance(part, MLP) and {f"{name}.fc1", f"{name}.fc2"} <= set(ranges):
            net.set_submodule(name, Int8MLP(*part.children()))
    return net


class Int8Linear(nn.Module):
    def __init__(self, layer: Any, low: float, high: float) -> None:
        super().__init__()
        self.step = (high - low) / 255
        self.zero = round(-low / self.step)
        self._steps = layer.weight.abs().amax(dim=1).clamp(min=1e-12) / LARGEST_WEIGHT
        weights = (layer.weight / self._steps[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(weights, None)
        self._zeros = torch.zeros(len(weights), dtype=torch.long)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.as_bytes(x))

    def as_bytes(self, x: Tensor) -> Tensor:
        levels = x.mul(1 / self.step).add_(self.zero + 0.5).clamp_(0, 255)
        return torch.from_numpy(levels.numpy().astype(np.uint8))  # torch's cast is 6 times slower

    def multiply(self, x: Tensor, gelu_for: "Int8Linear | None" = None) -> Tensor:
        """Gives floats or, after a GELU, the bytes that the layer `gelu_for` takes."""
        output: tuple[Any, ...] = (
            (gelu_for.step, gelu_for.zero, None, "gelu", [], "none")
            if gelu_for
            else (1.0, 0, torch.float32, "none", [], "")
        )
        weights = self._packed, self._steps, self._zeros, self._bias
        out = torch.ops.onednn.qlinear_pointwise(
            x.flatten(0, -2), self.step, self.zero, *weights, *output
        )
        return out.unflatten(0, x.shape[:-1])


class Int8MLP(nn.Module):
    """The wide hidden layer never exists as floats."""

    def __init__(self, fc1: Any, fc2: Any) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2.multiply(self.fc1.multiply(self.fc1.as_bytes(x), gelu_for=self.fc2))
