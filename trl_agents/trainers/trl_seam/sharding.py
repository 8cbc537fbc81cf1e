"""What the trainers add to the user's DeepSpeed set-up."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from trl.models.utils import add_hooks, remove_hooks

from trl_agents.models.memory import MOST_WEIGHTS_KEPT_WHOLE


def complete_deepspeed_config(
    config: dict[str, Any], model: nn.Module, optim: str, reference: Any, checkpointing: bool
) -> None:
    """Fill in missing config entries and reduce ZeRO-3's host overhead, before DeepSpeed wraps `model`.

    Args:
        reference: The reference model's DeepSpeed engine, if there is one.
        checkpointing: Whether gradient checkpointing is on. If not, the run is assumed to have memory to spare.
    """
    if not optim.startswith("adamw"):
        # With offload, accelerate would silently replace any optimizer with DeepSpeed's Adam.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    # The timer waits for the GPU at every forward pass, which slows sampling and cannot be in a CUDA graph.
    config.setdefault("timers", {"throughput": {"enabled": False}})
    zero = config["zero_optimization"]
    if zero["stage"] != 3:
        return

    # DeepSpeed's `linear` is written in Python, and loading the model has put it in place for the whole process.
    # With PyTorch's, a pass without checkpointing keeps the weights that it has fetched until their backward pass.
    if not zero.setdefault("memory_efficient_linear", False):
        nn.functional.linear = torch._C._nn.linear
    for layer in _make_leaves(model):
        layer.register_forward_pre_hook(_require_input_gradient, prepend=True, with_kwargs=True)
    if reference is not None:
        # TRL has built this engine already, with hooks on every module.
        remove_hooks(reference)
        _make_leaves(reference)
        add_hooks(reference)
    if not checkpointing:
        _keep_a_small_model_whole(zero, model, reference)


def unwrapped_for_a_new_engine(model: nn.Module) -> nn.Module:
    """Prepare `model` for a new engine. `Trainer.train` destroys the old one, and wraps only a bare model."""
    for module in model.modules():
        # ZeRO-3 makes these once for a module, and they would go on calling the old engine.
        vars(module).pop("pre_bwd_fn", None)
        vars(module).pop("post_bwd_fn", None)
    return model


def _keep_a_small_model_whole(zero: dict[str, Any], model: nn.Module, reference: Any) -> None:
    """Fetch a small model's weights once per update, and the reference's once per run, instead of once per pass."""
    weights = sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())
    is_offloaded = zero.get("offload_param", {}).get("device", "none") != "none"
    if weights > MOST_WEIGHTS_KEPT_WHOLE or is_offloaded or "stage3_param_persistence_threshold" in zero:
        return
    zero["stage3_param_persistence_threshold"] = weights
    if reference is not None:
        for parameter in reference.parameters():
            parameter.ds_persist = True


def _make_leaves(model: nn.Module) -> list[nn.Module]:
    """Make each decoder layer a ZeRO-3 leaf, and return the layers. Hooks on submodules cost more than the pass."""
    from deepspeed.utils import set_z3_leaf_modules

    return set_z3_leaf_modules(model, [GradientCheckpointingLayer], raise_if_not_found=False)


def _require_input_gradient(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Make a trained layer's input require a gradient.

    DeepSpeed collects a leaf's gradients once those of its positional inputs are ready. If no input requires one, as
    in the first trained layer, it would collect zeros before the backward pass.
    """
    states = args[0] if args else kwargs.pop("hidden_states")
    if torch.is_grad_enabled() and not states.requires_grad and any(one.requires_grad for one in layer.parameters()):
        states = states.detach().requires_grad_()
    return (states, *args[1:]), kwargs
