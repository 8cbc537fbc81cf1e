"""A copy of a model's linear layers in oneDNN's layout, for sampling on a CPU.

PyTorch's own product lays the weights out anew at each call, which costs as much as multiplying them by a few rows.
On AMD's processors with AVX-512 it also runs at half of oneDNN's speed for many rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TypeGuard

import torch
from torch import Tensor, nn

MOST_BYTES = 2e9
# For a smaller layer, calling oneDNN costs more than it saves.
_FEWEST_WEIGHTS = 100_000
_TYPICAL_ROWS = 16
# oneDNN keeps half a megabyte for each shape that it meets, so many rows are rounded up to a multiple of this.
_ROW_STEP = 32


class PackedWeights:
    """Valid for as long as the weights stand still. It takes bare layers in fp32, up to `MOST_BYTES` of them."""

    def __init__(self, model: nn.Module) -> None:
        on_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        layers = list(filter(_gains, model.modules())) if on_x86 and not torch.is_autocast_enabled("cpu") else []
        self.copies: dict[nn.Linear, Tensor] = {
            layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            for layer, so_far in zip(layers, accumulate(layer.weight.nbytes for layer in layers), strict=True)
            if so_far <= MOST_BYTES
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For passes without gradients."""
        for layer, weight in self.copies.items():
            vars(layer)["forward"] = partial(_product, weight, layer.bias)
        try:
            yield
        finally:
            for layer in self.copies:
                del vars(layer)["forward"]


def _gains(layer: nn.Module) -> TypeGuard[nn.Linear]:
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    weight = layer.weight
    is_plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return is_plain and weight.numel() >= _FEWEST_WEIGHTS


def _product(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    shape = states.shape[:-1]
    if (rows := shape.numel()) > 4 * _ROW_STEP and rows % _ROW_STEP:
        padded = nn.functional.pad(states.flatten(0, -2), (0, 0, 0, -rows % _ROW_STEP))
        return _product(weight, bias, padded)[:rows].unflatten(0, shape)
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
