"""Redacts settings before they are saved, printed or uploaded. Numbers, flags and allowlisted strings are kept.

Any other string could be a token, a key or a URL with a password, and is replaced by a placeholder.
"""

from collections.abc import Mapping
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import torch

from trl_agents._utils.hashing import checksum

HIDDEN = "<hidden"
# These shape the model's prompts or replies, so an `Agent` needs them.
_PROMPT_SETTINGS = {
    "action_mode",
    "prompt_style",
    "history",
    "chat_template_kwargs",
    "template_date",
    "reply_template",
    "stop_strings",
    "reasoning_markers",
    "answer_prefix",
    "end_of_turn",
}
# These hold one of a few known words.
_CHOICES = {
    "scale_rewards",
    "target",
    "teacher",
    "critic_scope",
    "state_matching",
    "metric_for_best_model",
    "report_to",
    "optim",
    "lr_scheduler_type",
    "eval_strategy",
    "logging_strategy",
    "save_strategy",
    "hub_strategy",
    "log_level",
    "log_level_replica",
    "ddp_backend",
    "torch_compile_backend",
    "torch_compile_mode",
    "vllm_mode",
    "vllm_model_impl",
    "vllm_importance_sampling_mode",
    "accelerator_config",
    "debug",
}
# These name the run and its parts.
_NAMES = {"credit_method", "output_dir", "run_name", "project", "hub_model_id", "hub_revision"}
_SAFE_SETTINGS = _PROMPT_SETTINGS | _CHOICES | _NAMES
# The safe entries of settings that are dicts.
_SAFE_ENTRIES = {
    "model_init_kwargs": {"dtype", "revision", "subfolder", "attn_implementation", "device_map"},
    "lr_scheduler_kwargs": {"mode", "threshold_mode", "warmup_type", "decay_type"},
}


def safe_setting(name: str, value: Any) -> Any:
    """Return the value of the setting `name`, with placeholders for whatever could be secret."""
    if name in _SAFE_SETTINGS:
        # A credit method's name also holds its function.
        return str(value) if name == "credit_method" else value
    if isinstance(value, Mapping):
        listed = _SAFE_ENTRIES.get(name, ())
        return {key: entry if key in listed else _safe(entry) for key, entry in value.items()}
    return _safe(value)


def refuse_placeholder(name: str, value: Any) -> None:
    """Raise if a setting was read back from a saved copy that left its value out."""
    if has_placeholder(value):
        raise ValueError(f"`{name}` is {safe_setting(name, value)!r}: it was not saved in full. Set it again.")


def has_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(has_placeholder, value.values()))
    if isinstance(value, list | tuple):
        return any(map(has_placeholder, value))
    return isinstance(value, str) and value.startswith(HIDDEN)


def _safe(value: Any) -> Any:
    if value is None or isinstance(value, Number | np.bool_ | Enum | torch.dtype):
        return value
    if isinstance(value, Mapping):
        return {key: _safe(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_safe(entry) for entry in value]
    if has_placeholder(value):
        return value
    # The hash has enough digits to show that a string has changed, and too few to confirm a guess of it.
    label = checksum([value])[:4] if isinstance(value, str) else type(value).__name__
    return f"{HIDDEN} {label}>"
