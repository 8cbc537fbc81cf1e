"""Training only a part of a model: its last layers, or that which reads text."""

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
    if not (stack := layer_stack(model)):
        raise ValueError(f"`trainable_layers` is set, but {type(model).__name__} has no list of layers. Unset it.")
    _freeze_all_but(model, stack[-count:])


def freeze_other_senses(model: PreTrainedModel) -> None:
    """No text reaches a vision or audio tower, and DDP would wait for its gradients."""
    if _decoder(model) is not model:
        parts = _decoder(model), model.get_input_embeddings(), model.get_output_embeddings()
        _freeze_all_but(model, nn.ModuleList(filter(None, parts)))


def _decoder(model: PreTrainedModel) -> nn.Module:
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _freeze_all_but(model: nn.Module, part: nn.Module) -> None:
    kept = {id(parameter) for parameter in part.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in kept and parameter.requires_grad:
            setattr(parameter.requires_grad_(False), _FROZEN, True)


def thaw(model: nn.Module) -> None:
    """Undo what an earlier trainer froze. What the user froze stays so."""
    for parameter in model.parameters():
        if vars(parameter).pop(_FROZEN, False):
            parameter.requires_grad_()
