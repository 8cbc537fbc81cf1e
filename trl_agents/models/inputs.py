"""Builds the inputs of a transformers model and calls its forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_agents.episodes import TokenIds, image_tokens
from trl_agents.models.head import transformers_model
from trl_agents.models.vision import vision_for_images, vision_of


def left_padded(model: nn.Module, sequences: Sequence[TokenIds]) -> dict[str, Any]:
    """Return the inputs of `forward` for a left-padded batch of sequences."""
    device = next(model.parameters()).device
    width = max(map(len, sequences))
    ids = torch.tensor([(0,) * (width - len(row)) + row for row in sequences], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences], device=device)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    images = [token for row in sequences for token in image_tokens(row)]
    if not images:
        return inputs
    return {**inputs, **vision_for_images(model).padded_inputs(model, sequences, ids), "images": images}


def forward(model: nn.Module, input_ids: Any, images: Any = (), **inputs: Any) -> Any:
    """Call the model. `images` has one `ImageToken` for each image in `input_ids`, in row order."""
    # An MoE model that returns router logits would fail on our masks, in an auxiliary loss that is not used.
    if getattr(transformers_model(model).config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False
    vision = vision_for_images(model) if images else vision_of(model)
    if vision and (images or vision.runs_without_images(model)):
        return vision.forward(model, images, input_ids, **inputs)
    return model(input_ids=input_ids, **inputs)


def end_ids(model: Any) -> list[int]:
    """Return the token ids at which the model's `generate` would stop."""
    eos = model.generation_config.eos_token_id
    return [eos] if isinstance(eos, int) else list(eos or ())


def cache_keyword(model: nn.Module) -> str:
    """Return the name of the KV cache in the model's inputs and outputs, which transformers has not kept uniform."""
    # Adapters and other wrappers pass keywords on to the first module that names the cache.
    for module in model.modules():
        parameters = inspect.signature(type(module).forward).parameters
        for name in ("cache", "cache_params", "past_key_values"):
            if name in parameters:
                return name
    raise TypeError(f"{type(model).__name__} takes no key-value cache, which sampling needs.")


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def attention_for_any_shape() -> AbstractContextManager:
    """Return a context that disables cuDNN attention.

    cuDNN keeps a graph in host memory for each input shape, and nearly every pass has a new shape.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
