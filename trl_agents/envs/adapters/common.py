"""What the adapters agree on."""

import json
import math
from collections.abc import Mapping
from typing import Any

from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.images import as_text

# The names under which environments commonly list their actions and report a win.
ACTION_KEYS = ("admissible_commands", "admissible_actions", "legal_actions", "valid_actions", "actions")
SUCCESS_KEYS = ("success", "is_success", "won")
# Rewards may have been added up, or have passed through float32.
_ROUNDING = 2.5e-7


def task_seed(task: Mapping[str, Any]) -> int:
    """The row's `seed`, or one made from the whole row, so that the episodes of a group start alike."""
    if task.get("seed") is not None:
        return int(task["seed"])
    return derive_seed(json.dumps(task, sort_keys=True, default=as_text)) % 2**31


def first_of(values: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def success_of(reported: Mapping[str, Any], ended: bool, reward: float, least: float | None) -> Any:
    """Go by the `least` reward if it is set, or else by the environment's own word. None means unknown."""
    if least is None:
        return first_of(reported, SUCCESS_KEYS)
    return ended and (reward >= least or math.isclose(reward, least, rel_tol=_ROUNDING))


def success_at_reset(least: float | None) -> Any:
    """With a `least` reward, success is measured even if no episode ends."""
    return None if least is None else False
