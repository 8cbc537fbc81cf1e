"""What the trainers add to the user's DeepSpeed config."""

from typing import Any

from torch import nn


def complete_deepspeed_config(config: dict[str, Any], model: nn.Module, optim: str) -> None:
    """Fill in entries that the user left out. DeepSpeed reads them when training begins."""
    if not optim.startswith("adamw"):
        # With offload, accelerate would silently replace any optimizer with DeepSpeed's Adam.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    # The timer waits for the GPU at every forward pass, which slows sampling and cannot be in a CUDA graph.
    config.setdefault("timers", {"throughput": {"enabled": False}})
