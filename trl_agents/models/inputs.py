"""How to call a transformers model's forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_agents.episodes import TokenIds
from trl_agents.models.head import transformers_model


def left_padded(sequences: Sequence[TokenIds], device: torch.device) -> dict[str, Tensor]:
    """Inputs for rows of uneven length that all end in the last column."""
    width = max(map(len, sequences))
    ids = torch.tensor([(0,) * (width - len(row)) + row for row in sequences], device=device)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences], device=device)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}


def forward(model: nn.Module, *args: Any, **inputs: Any) -> Any:
    """A mixture of experts that is set to return its routers' logits would fail on our masks, for a loss that is
    not used."""
    if getattr(transformers_model(model).config.get_text_config(), "output_router_logits", False):
        inputs["output_router_logits"] = False
    return model(*args, **inputs)


def end_ids(model: Any) -> list[int]:
    """The tokens at which its own `generate` would stop."""
    eos = model.generation_config.eos_token_id
    return [eos] if isinstance(eos, int) else list(eos or ())


def cache_keyword(model: nn.Module) -> str:
    """What this model calls its key-value cache, in its inputs and its outputs. transformers has renamed it."""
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
    """cuDNN's attention keeps a graph in host memory for each input shape, and nearly every pass has a new one."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
