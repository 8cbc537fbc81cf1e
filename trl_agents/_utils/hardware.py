"""Device detection."""

import os

import torch
from accelerate.utils import is_bf16_available, parse_flag_from_env


def has_accelerator() -> bool:
    """Whether there is one, and the launcher has not ruled it out."""
    return torch.accelerator.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")


def has_bf16() -> bool:
    """Whether the accelerator computes in bf16. Cards from before Ampere only emulate it, slowly."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_bf16_available()


def own_device() -> torch.device:
    """This rank's GPU, or the CPU."""
    accelerator = torch.accelerator.current_accelerator() if has_accelerator() else None
    if accelerator is None:
        return torch.device("cpu")
    # As in accelerate, surplus ranks share the GPUs.
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether ZeRO-3 has spread its weights over the ranks."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())
