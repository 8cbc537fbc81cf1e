"""Changes to the models and the optimizer that TRL has set up."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


@contextmanager
def outside_zero3(engine: Any) -> Iterator[None]:
    """Gather the weights and disable DeepSpeed's hooks, so that ranks can run different numbers of forward passes.

    TRL's `unwrap_model_for_generation` registers new hooks afterwards, which discards DeepSpeed's trace of the
    modules' order. It also leaves the hook that makes ranks wait for each other at a forward pass.
    """
    import deepspeed

    offload = engine.optimizer.parameter_offload
    handles = [offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks]
    with deepspeed.zero.GatheredParameters(list(engine.parameters())), ExitStack() as stack:
        for parameter in engine.parameters():
            # A weight that still counts as in use could not be sharded again.
            parameter.ds_active_sub_modules.clear()
        for handle in handles:
            stack.enter_context(_silenced(handle))
        yield


@contextmanager
def _silenced(handle: RemovableHandle) -> Iterator[None]:
    """Temporarily replace a hook with a no-op, keeping its position among the module's hooks."""
    hooks: Any = handle.hooks_dict_ref()
    hook = hooks[handle.id]
    hooks[handle.id] = lambda *_: None
    try:
        yield
    finally:
        hooks[handle.id] = hook


def frozen_copy(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model).requires_grad_(False)
    # TRL and accelerate patch `forward` with closures over the original, which the copy would go on calling.
    for module in clone.modules():
        vars(module).pop("_original_forward", None)
        if not hasattr(module, "_hf_hook") or module is clone:
            vars(module).pop("forward", None)
    return clone


def disable_functional_dropout(model: nn.Module) -> None:
    """Zero the dropout rates that many models keep in plain attributes. TRL only disables `nn.Dropout` modules."""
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
