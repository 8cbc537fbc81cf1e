"""Stopping at the first NaN or infinity, before it can reach a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trl_agents._utils.ranks import gather

# Beyond this a norm overflows, and clipping by it would leave nothing of any gradient.
_LARGEST = 1e15
_ADVICE = (
    "No checkpoint holds this update. Resume with a lower `learning_rate`, with rewards on a smaller scale, or in "
    "bf16 or fp32 in place of fp16."
)


def check_loss(loss: float, terms: Mapping[str, float], step: int) -> None:
    if not math.isfinite(loss):
        parts = ", ".join(f"{name} {value:.3g}" for name, value in terms.items())
        raise FloatingPointError(f"The loss is {loss} at step {step}{f' ({parts})' * bool(parts)}. {_ADVICE}")


def check_gradients(model: nn.Module, step: int) -> None:
    """They must have been averaged over the ranks, and not yet clipped, which would spread a NaN to all of them."""
    name = _last_broken({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    if name:
        raise FloatingPointError(f"The gradient of {name} is not finite at step {step}, or its norm is not. {_ADVICE}")


def check_deepspeed_step(engine: Any, step: int) -> None:
    """DeepSpeed steps inside its backward pass. It skips a step whose gradient is not finite, and would go on."""
    if not engine.was_step_applied():
        raise FloatingPointError(f"The gradient is not finite at step {step}, though the loss is. {_ADVICE}")


def check_weights(model: nn.Module, step: int) -> None:
    """After an update. Under ZeRO-3, each rank looks at its own shards."""
    own = {name: getattr(p, "ds_tensor", p) for name, p in model.named_parameters() if p.requires_grad}
    name = next(filter(None, gather(_last_broken(own))), None)
    if name:
        raise FloatingPointError(f"A gradient or the optimizer left {name} not finite at step {step}. {_ADVICE}")


@torch.no_grad()
def _last_broken(tensors: Mapping[str, Tensor]) -> str | None:
    """A bad gradient spreads backwards, so the last one is nearest to its source."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    # Two reductions that allocate nothing, and one wait for the device.
    ends = [torch.stack(tensor.aminmax()).float() for tensor in filled.values()]
    finite = (
        torch.stack([pair.to(ends[0].device) for pair in ends]).abs().lt(_LARGEST).all(-1).tolist() if ends else []
    )
    return next((name for name, ok in zip(reversed(filled), reversed(finite), strict=True) if not ok), None)
