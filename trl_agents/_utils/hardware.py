"""Device detection."""

import os

import torch
from accelerate.utils import is_bf16_available, parse_flag_from_env


def has_accelerator() -> bool:
    """Return whether an accelerator is available and the launcher has not forced the CPU."""
    return torch.accelerator.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")


def has_bf16() -> bool:
    """Return whether the accelerator supports bf16 natively. GPUs before Ampere only emulate it, slowly."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_bf16_available()


def own_device() -> torch.device:
    """Return this rank's GPU, or the CPU."""
    accelerator = torch.accelerator.current_accelerator() if has_accelerator() else None
    if accelerator is None:
        return torch.device("cpu")
    # As in accelerate, ranks share GPUs if there are more ranks than GPUs.
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def is_sharded(model: torch.nn.Module) -> bool:
    """Return whether ZeRO-3 has sharded the model's weights across ranks."""
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())
