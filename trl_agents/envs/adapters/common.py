"""What the adapters agree on."""

import json
from collections.abc import Mapping
from typing import Any

from trl_agents._utils.hashing import derive_seed

# The names under which environments commonly list their actions and report a win.
ACTION_KEYS = ("admissible_commands", "admissible_actions", "legal_actions", "valid_actions", "actions")
SUCCESS_KEYS = ("success", "is_success", "won")


def task_seed(task: Mapping[str, Any]) -> int:
    """The row's `seed`, or one made from the whole row, so that the episodes of a group start alike."""
    if task.get("seed") is not None:
        return int(task["seed"])
    return derive_seed(json.dumps(task, sort_keys=True, default=str)) % 2**31


def first_of(values: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def success_fields(reported: Mapping[str, Any], ended: bool, reward: float, least: float | None) -> dict[str, Any]:
    """Go by the `least` reward if it is set, then by the environment's own word, then by a positive last reward."""
    if least is not None:
        return {"success": ended and reward >= least}
    if (said := first_of(reported, SUCCESS_KEYS)) is not None:
        return {"success": said}
    return dict.fromkeys(("success", "success_guessed"), ended and reward > 0)
