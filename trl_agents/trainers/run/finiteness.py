"""Stops training at the first NaN or infinity, before it can reach a checkpoint."""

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
        details = f" ({parts})" if parts else ""
        raise FloatingPointError(f"The loss is {loss} at step {step}{details}. {_ADVICE}")


def check_gradients(model: nn.Module, step: int) -> None:
    """Raise if a gradient is not finite. Call it after averaging over ranks and before clipping, which spreads NaN."""
    name = _last_non_finite({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    if name:
        raise FloatingPointError(f"The gradient of {name} is not finite at step {step}, or its norm is not. {_ADVICE}")


def check_deepspeed_step(engine: Any, step: int) -> None:
    """Raise if DeepSpeed skipped the step inside its backward pass, as it silently does on a non-finite gradient."""
    if not engine.was_step_applied():
        raise FloatingPointError(f"The gradient is not finite at step {step}, though the loss is. {_ADVICE}")


def check_weights(model: nn.Module, step: int) -> None:
    """Raise if a weight is not finite after an update. Under ZeRO-3, each rank checks its own shards."""
    own = {name: getattr(p, "ds_tensor", p) for name, p in model.named_parameters() if p.requires_grad}
    name = next(filter(None, gather(_last_non_finite(own))), None)
    if name:
        raise FloatingPointError(f"A gradient or the optimizer left {name} not finite at step {step}. {_ADVICE}")


@torch.no_grad()
def _last_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the last non-finite tensor. A bad gradient spreads backwards, so it is nearest the source."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    # This needs two reductions that allocate nothing, and one device synchronization.
    ends = [torch.stack(tensor.aminmax()).float() for tensor in filled.values()]
    if not ends:
        return None
    stacked = torch.stack([pair.to(ends[0].device) for pair in ends])
    finite = stacked.abs().lt(_LARGEST).all(-1).tolist()
    return next((name for name, ok in zip(reversed(filled), reversed(finite), strict=True) if not ok), None)
