"""A `prompt` and a `completion`, as in verifiers' results and in TRL's conversational datasets."""

from collections.abc import Mapping
from typing import Any

from trl_agents.storage.chats.messages import as_object, is_chat, parsed

# `trajectory` has the whole chat again for each of its steps.
_USED = ("prompt", "completion", "trajectory", "tool_defs", "oai_tools")


def read_row(row: dict[str, Any]) -> dict[str, Any] | None:
    if row.get("prompt") is None or "completion" not in row:
        return None
    if not (is_chat(row["prompt"]) or is_chat(row["completion"]) or "example_id" in row):
        return None
    # Only the completion is the model's.
    prompt = [
        message | {"weight": 0} if message.get("role") == "assistant" else message
        for message in map(as_object, _messages(row["prompt"], "user"))
    ]
    info = parsed(row.get("info"))
    tools = row.get("tool_defs") or row.get("oai_tools")
    if not tools and isinstance(info, Mapping):
        tools = info.get("oai_tools")
    defaults = {"tools": tools or None, "truncated": row.get("is_truncated")}
    others = {key: value for key, value in row.items() if key not in _USED and value is not None}
    return defaults | others | {"messages": [*prompt, *_messages(row["completion"], "assistant")]}


def _messages(value: Any, role: str) -> list[Any]:
    if value is None or (isinstance(value, list) or is_chat(value)):
        return parsed(value) or []
    return [{"role": role, "content": value}]
