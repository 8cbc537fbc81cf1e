"""Seeding and success rules that all adapters share."""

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
    """Return the row's `seed`, or else a hash of the row, so that all episodes of a group start in the same state."""
    if task.get("seed") is not None:
        return int(task["seed"])
    return derive_seed(json.dumps(task, sort_keys=True, default=as_text)) % 2**31


def first_of(values: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def success_of(reported: Mapping[str, Any], ended: bool, reward: float, least: float | None) -> Any:
    """Decide success by the threshold `least` if it is set, or else by what the environment reports, if any."""
    if least is None:
        return first_of(reported, SUCCESS_KEYS)
    return ended and (reward >= least or math.isclose(reward, least, rel_tol=_ROUNDING))


def success_at_reset(least: float | None) -> Any:
    """Return False if there is a threshold, so that success is known even if no episode ends. Otherwise None."""
    return None if least is None else False
