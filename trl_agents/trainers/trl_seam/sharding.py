"""What the trainers add to the user's DeepSpeed set-up."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.models.utils import add_hooks, remove_hooks

from trl_agents._utils.hardware import is_sharded


def complete_deepspeed_config(config: dict[str, Any], model: nn.Module, optim: str, reference: Any = None) -> None:
    """Fill in entries that the user left out, and have ZeRO-3 fetch whole layers. DeepSpeed has not taken `model` yet.

    Args:
        reference: The reference model's DeepSpeed engine, if there is one.
    """
    if not optim.startswith("adamw"):
        # With offload, accelerate would silently replace any optimizer with DeepSpeed's Adam.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    # The timer waits for the GPU at every forward pass, which slows sampling and cannot be in a CUDA graph.
    config.setdefault("timers", {"throughput": {"enabled": False}})

    if config["zero_optimization"]["stage"] == 3:
        for layer in _make_leaves(model):
            layer.register_forward_pre_hook(_require_input_gradient, prepend=True, with_kwargs=True)
    if reference is not None and is_sharded(reference):
        # TRL has built this engine already, with hooks on every module.
        remove_hooks(reference)
        _make_leaves(reference)
        add_hooks(reference)


def _make_leaves(model: nn.Module) -> list[nn.Module]:
    """Make each decoder layer a leaf, and return the layers. Hooks on all their parts cost more than the pass."""
    from deepspeed.utils import set_z3_leaf_modules

    return set_z3_leaf_modules(model, [GradientCheckpointingLayer], raise_if_not_found=False)


def _require_input_gradient(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """DeepSpeed collects a leaf's gradients once those of its positional inputs are there.

    If no input needs one, as in the first layer that is trained, it would collect zeros before the backward pass.
    """
    states = args[0] if args else kwargs.pop("hidden_states")
    if torch.is_grad_enabled() and not states.requires_grad and any(one.requires_grad for one in layer.parameters()):
        states = states.detach().requires_grad_()
    return (states, *args[1:]), kwargs
