"""Freezes all but a model's last layers or its text parts, and sets the precision of the trained weights."""

import torch
from torch import nn
from transformers import PreTrainedModel

_FROZEN = "_frozen_for_trainable_layers"


def layer_stack(model: PreTrainedModel) -> nn.ModuleList | None:
    depth = model.config.get_text_config().num_hidden_layers
    return next(
        (one for one in _decoder(model).modules() if isinstance(one, nn.ModuleList) and len(one) == depth), None
    )


def freeze_all_but_last_layers(model: PreTrainedModel, count: int) -> None:
    """Freeze everything outside the last `count` decoder layers, so that the backward pass stops there."""
    stack = layer_stack(model)
    if not stack:
        raise ValueError(f"`trainable_layers` is set, but {type(model).__name__} has no list of layers. Unset it.")
    _freeze_all_but(model, stack[-count:])


def freeze_non_text_towers(model: PreTrainedModel) -> None:
    """Freeze any vision or audio tower, with its projector and any adapters on those."""
    if _decoder(model) is not model:
        _freeze_all_but(model, _text_parts(model))


def tower_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return the parameters that text inputs never use, such as a vision tower's."""
    text = {id(parameter) for parameter in _text_parts(model).parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in text]


def _text_parts(model: PreTrainedModel) -> nn.Module:
    return nn.ModuleList(filter(None, [_decoder(model), model.get_input_embeddings(), model.get_output_embeddings()]))


def train_in_float32(model: nn.Module, reference: nn.Module | None, autocasts: bool) -> None:
    """Upcast the trainable weights to fp32. In half precision, most optimizer steps are lost to rounding."""
    in_half = [one for one in model.parameters() if one.requires_grad and one.dtype in (torch.bfloat16, torch.float16)]
    if autocasts or getattr(model, "is_quantized", False):
        for parameter in in_half:
            parameter.data = parameter.data.float()
    elif in_half:
        # Without autocast, layers of two precisions cannot work together, and the reference should match the policy.
        model.float()
        if reference is not None:
            reference.float()


def _decoder(model: PreTrainedModel) -> nn.Module:
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _freeze_all_but(model: nn.Module, part: nn.Module) -> None:
    kept = {id(parameter) for parameter in part.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept and parameter.requires_grad:
            parameter.requires_grad_(False)
            setattr(parameter, _FROZEN, True)


def thaw(model: nn.Module) -> None:
    """Unfreeze the parameters that an earlier trainer froze. Those that the user froze stay frozen."""
    for parameter in model.parameters():
        if vars(parameter).pop(_FROZEN, False):
            parameter.requires_grad_()
