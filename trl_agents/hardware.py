"""What there is to compute on."""

import torch
from accelerate.utils import parse_flag_from_env


def has_accelerator() -> bool:
    """Whether there is one, and the launcher has not ruled it out."""
    return torch.accelerator.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
