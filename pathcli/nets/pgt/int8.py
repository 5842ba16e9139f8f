"""The dense layers in 8-bit integers, which x86 processors multiply twice as fast as floats.

Each layer's input range is measured once, after training, so a result depends on no other tile.
"""

import copy
import platform
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pathcli.nets.pgt.layers import MLP
from pathcli.nets.pgt.model import PGT

# The decoder's work is small, and the narrowest layers gain nothing.
DENSE = r"backbone\.layers|neck\.laterals|encoder.*(value|out|ffn)|proposals\.(fuse|from_encoder)"
NORMS = {"attn.qkv": "norm1", "mlp.fc1": "norm2", "reduction": "norm"}  # that feed only that layer
LARGEST_WEIGHT = 63  # without VNNI, two products are summed in 16 bits, and 7 cannot overflow

AS_FLOATS: tuple[Any, ...] = (1.0, 0, torch.float32, "none", [], "")

Ranges = Mapping[str, tuple[float, float]]


def is_available() -> bool:
    return platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()


def dense_layers(net: PGT) -> dict[nn.Module, str]:
    return {
        layer: name
        for name, layer in net.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and re.match(DENSE, name)
    }


@torch.no_grad()
def measure_ranges(net: PGT, images: Iterable[Tensor]) -> dict[str, tuple[float, float]]:
    """The least and the greatest input of each dense layer."""
    names = dense_layers(net)
    ranges = dict.fromkeys(names.values(), (-0.01, 0.01))

    def widen(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        (low, high), seen = ranges[names[layer]], inputs[0].aminmax()
        ranges[names[layer]] = min(low, seen.min.item()), max(high, seen.max.item())

    net.observe(names, widen, images)
    return {name: (round(low, 3), round(high, 3)) for name, (low, high) in ranges.items()}


@torch.no_grad()
def quantised(net: PGT, ranges: Ranges) -> PGT:
    net = copy.deepcopy(net)
    for name, (low, high) in ranges.items():
        layer = net.get_submodule(name)
        fast = (Int8Linear if isinstance(layer, nn.Linear) else Int8Conv)(layer, low, high)
        net.set_submodule(name, fast)
        for ending, norm in NORMS.items():
            if name.endswith(ending):
                fast.scale_in(net.get_submodule(name.removesuffix(ending) + norm))
    for name, part in list(net.named_modules()):
        if isinstance(part, MLP) and {f"{name}.fc1", f"{name}.fc2"} <= set(ranges):
            net.set_submodule(name, Int8MLP(*part.children()))
    return net


class Int8Layer(nn.Module):
    def __init__(self, layer: Any, low: float, high: float) -> None:
        super().__init__()
        self.step, self._comes_scaled = (high - low) / 255, False
        self.zero = round(-low / self.step)
        rows = layer.weight.flatten(1)
        steps = rows.abs().amax(dim=1).clamp(min=1e-12) / LARGEST_WEIGHT
        weights = (rows / steps[:, None]).round().to(torch.int8).view_as(layer.weight)
        zeros = torch.zeros(len(rows), dtype=torch.long)
        bias = None if layer.bias is None else layer.bias.detach()
        self.weights = self.pack(weights, steps), steps, zeros, bias

    def pack(self, weights: Tensor, steps: Tensor) -> Tensor:
        raise NotImplementedError

    def scale_in(self, norm: Any) -> None:
        """The LayerNorm before it scales and shifts anyway, so it can do so for the bytes."""
        norm.weight /= self.step
        norm.bias.div_(self.step).add_(self.zero + 0.5)
        self._comes_scaled = True

    def as_bytes(self, x: Tensor) -> Tensor:
        levels = x if self._comes_scaled else x.mul(1 / self.step).add_(self.zero + 0.5)
        # Torch's own cast is six times slower.
        return torch.from_numpy(levels.clamp_(0, 255).numpy().astype(np.uint8))


class Int8Conv(Int8Layer):
    """3 × 3, keeping the size."""

    SHAPE = ([1, 1], [1, 1], [1, 1], 1)  # stride, padding, dilation, groups

    def pack(self, weights: Tensor, steps: Tensor) -> Tensor:
        return torch.ops.onednn.qconv_prepack(
            weights, steps, self.step, self.zero, *self.SHAPE, None
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.onednn.qconv_pointwise(
            self.as_bytes(x), self.step, self.zero, *self.weights, *self.SHAPE, *AS_FLOATS
        )


class Int8Linear(Int8Layer):
    def pack(self, weights: Tensor, steps: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_prepack(weights, None)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(self.as_bytes(x))

    def multiply(self, x: Tensor, gelu_for: "Int8Linear | None" = None) -> Tensor:
        """Gives floats or, after a GELU, the bytes that the layer `gelu_for` takes."""
        output = (gelu_for.step, gelu_for.zero, None, "gelu", [], "none") if gelu_for else AS_FLOATS
        out = torch.ops.onednn.qlinear_pointwise(
            x.flatten(0, -2), self.step, self.zero, *self.weights, *output
        )
        return out.unflatten(0, x.shape[:-1])


class Int8MLP(nn.Module):
    """The wide hidden layer never exists as floats."""

    def __init__(self, fc1: Any, fc2: Any) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2.multiply(self.fc1.multiply(self.fc1.as_bytes(x), gelu_for=self.fc2))
