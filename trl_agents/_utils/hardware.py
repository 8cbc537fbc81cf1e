"""What there is to compute on."""

import os

import torch
from accelerate.utils import parse_flag_from_env


def has_accelerator() -> bool:
    """Whether there is one, and the launcher has not ruled it out."""
    return torch.accelerator.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")


def own_device() -> torch.device:
    """This rank's GPU, or the CPU."""
    accelerator = torch.accelerator.current_accelerator() if has_accelerator() else None
    return torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0))) if accelerator else torch.device("cpu")


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether ZeRO-3 has spread its weights over the ranks."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())
