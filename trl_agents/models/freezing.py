"""Training only a model's last layers."""

from torch import nn
from transformers import PreTrainedModel

_FROZEN = "_frozen_for_trainable_layers"


def layer_stack(model: PreTrainedModel) -> nn.ModuleList | None:
    depth = model.config.get_text_config().num_hidden_layers
    return next((one for one in model.modules() if isinstance(one, nn.ModuleList) and len(one) == depth), None)


def freeze_all_but_last_layers(model: PreTrainedModel, count: int) -> None:
    """Freeze everything outside the last `count` decoder layers, so that the backward pass stops there."""
    if not (stack := layer_stack(model)):
        raise ValueError(f"`trainable_layers` is set, but {type(model).__name__} has no list of layers. Unset it.")
    kept = {id(parameter) for parameter in stack[-count:].parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept and parameter.requires_grad:
            setattr(parameter.requires_grad_(False), _FROZEN, True)


def thaw(model: nn.Module) -> None:
    """Undo what an earlier trainer froze. What the user froze stays so."""
    for parameter in model.parameters():
        if vars(parameter).pop(_FROZEN, False):
            parameter.requires_grad_()
