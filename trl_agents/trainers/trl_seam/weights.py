"""Changes to the models and the optimizer that TRL has set up."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from trl.models import unwrap_model_for_generation


@contextmanager
def outside_zero3(engine: Any, accelerator: Any, checkpointing: Any) -> Iterator[None]:
    """TRL gathers the weights and lifts DeepSpeed's hooks, but for one that makes ranks meet at a forward pass."""
    hooks, key = engine.module._forward_pre_hooks, engine.optimizer.parameter_offload.fwd_pre_hook.id
    with unwrap_model_for_generation(engine, accelerator, gradient_checkpointing_kwargs=checkpointing):
        hook = hooks.pop(key)
        try:
            yield
        finally:
            hooks[key] = hook


def frozen_copy(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model).requires_grad_(False)
    # TRL and accelerate patch `forward` with closures over the original, which the copy would go on calling.
    for module in clone.modules():
        vars(module).pop("_original_forward", None)
        if not hasattr(module, "_hf_hook") or module is clone:
            vars(module).pop("forward", None)
    return clone


def disable_functional_dropout(model: nn.Module) -> None:
    """TRL turns off `nn.Dropout` modules. Many models keep a rate in a plain attribute instead."""
    for module in model.modules():
        for name, value in vars(module).items():
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)


def change_learning_rate(optimizer: Any, scheduler: Any, old: float, new: float) -> None:
    for group in optimizer.param_groups:
        group.update({name: group[name] * new / old for name in ("lr", "initial_lr") if name in group})
    scheduler = getattr(scheduler, "scheduler", scheduler)
    for name in {"base_lrs", "_last_lr"} & vars(scheduler).keys():
        setattr(scheduler, name, [rate * new / old for rate in getattr(scheduler, name)])
