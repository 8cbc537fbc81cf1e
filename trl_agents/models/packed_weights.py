"""Faster copies of a model's linear layers for sampling: cast to the autocast dtype, or in oneDNN's layout on a CPU.

On a CPU, PyTorch's own matmul repacks the weights at each call, which costs as much as multiplying them by a few rows.
On AMD processors with AVX-512 it also runs at half of oneDNN's speed for many rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import TypeGuard

import torch
from torch import Tensor, nn

Copies = dict[nn.Linear, Callable[[Tensor], Tensor]]

MOST_BYTES = 2e9
# For a smaller layer, calling oneDNN costs more than it saves.
_FEWEST_WEIGHTS = 100_000
_TYPICAL_ROWS = 16
# oneDNN caches half a megabyte for each input shape, so large row counts are rounded up to a multiple of this.
_ROW_STEP = 32


class PackedWeights:
    """Faster copies of a model's plain fp32 linear layers. They are valid until the weights change.

    Attributes:
        copies: For each of those layers, the function that replaces its `forward`.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = list(filter(_is_bare_fp32, model.modules()))
        device_type = next(model.parameters()).device.type
        if torch.is_autocast_enabled(device_type):
            self.copies = _cast_copies(layers, torch.get_autocast_dtype(device_type))
        else:
            self.copies = _onednn_copies(layers)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the copies in place of the layers. This is only valid for passes without gradients."""
        for layer, product in self.copies.items():
            vars(layer)["forward"] = product
        try:
            yield
        finally:
            for layer in self.copies:
                del vars(layer)["forward"]


def _is_bare_fp32(layer: nn.Module) -> TypeGuard[nn.Linear]:
    if type(layer) is not nn.Linear or "forward" in vars(layer):
        return False
    return type(layer.weight) is nn.Parameter and layer.weight.dtype == torch.float32


def _cast_copies(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Copies:
    """Cast the frozen layers once. Autocast caches the cast of a trainable weight, but not of a frozen one."""
    copies: Copies = {}
    for layer in layers:
        if not layer.weight.requires_grad:
            bias = None if layer.bias is None else layer.bias.to(dtype)
            copies[layer] = partial(nn.functional.linear, weight=layer.weight.to(dtype), bias=bias)
    return copies


def _onednn_copies(layers: Sequence[nn.Linear]) -> Copies:
    """Pack the large layers for oneDNN on an x86 CPU, up to `MOST_BYTES` in total."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return {}
    large = [layer for layer in layers if layer.weight.is_cpu and layer.weight.numel() >= _FEWEST_WEIGHTS]
    copies: Copies = {}
    for layer, so_far in zip(large, accumulate(layer.weight.nbytes for layer in large), strict=True):
        if so_far <= MOST_BYTES:
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
            copies[layer] = partial(_product, weight, layer.bias)
    return copies


def _product(weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    shape = states.shape[:-1]
    rows = shape.numel()
    if rows > 4 * _ROW_STEP and rows % _ROW_STEP:
        padded = nn.functional.pad(states.flatten(0, -2), (0, 0, 0, -rows % _ROW_STEP))
        return _product(weight, bias, padded)[:rows].unflatten(0, shape)
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")
