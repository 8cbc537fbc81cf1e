"""OpenAI's Responses API, which is also what the OpenAI Agents SDK logs."""

from collections.abc import Mapping
from typing import Any

from trl_agents._utils.messages import Message
from trl_agents.storage.chats.messages import blocks_of, is_chat, kind_of, parsed
from trl_agents.storage.chats.openai_chat import response_in

ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")


def read_row(row: dict[str, Any]) -> dict[str, Any] | None:
    """Convert a request's `instructions` and `input` and its response's `output` to a row with `messages`."""
    name = "messages" if _has_typed_items(row.get("messages")) else "input"
    asked = row.get(name)
    output = parsed(response_in(row).get("output"))
    if name == "input" and row.get("messages"):
        return None
    if not (_are_items(asked) or (_are_items(output) and isinstance(asked, str))):
        return None
    _check_history(row)
    items = parsed(asked) if _are_items(asked) else [{"role": "user", "content": asked}]
    if isinstance(output, str):
        output = [{"role": "assistant", "content": output}]
    if not isinstance(output, list | None):
        raise ValueError(f"`output` is {output!r:.80}, but must be a list of items.")
    used = (name, "output", "response", "instructions")
    others = {key: value for key, value in row.items() if key not in used}
    return {"system": row.get("instructions")} | others | {"messages": [*items, *(output or ())]}


def read_item(item: Message) -> list[Message] | None:
    kind = item.get("type")
    others = {key: value for key, value in item.items() if key not in ("type", "id", "status")}
    if kind == "message":
        return [others]
    if kind == "function_call":
        call = {key: others.pop(key, None) for key in ("name", "namespace", "arguments")}
        call["id"] = others.pop("call_id", None)
        return [{**others, "role": "assistant", "content": "", "tool_calls": [call]}]
    if kind == "function_call_output":
        return [{"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}]
    if kind == "reasoning":
        return [_reasoning(item)]
    if kind is not None and "role" not in item:
        raise ValueError(f"it is an item of the type {kind!r}. The types are: {', '.join(ITEM_TYPES)}.")
    return None


def is_a_part(item: Mapping[str, Any]) -> bool:
    """Return whether the item forms one reply with the adjacent assistant items."""
    return item.get("type") in ("function_call", "reasoning")


def _check_history(row: Mapping[str, Any]) -> None:
    """Reject a request that continues from items that only the server has."""
    advice = "so what came before is not in it. Log the whole `input`."
    if row.get("previous_response_id"):
        raise ValueError(f"it has a `previous_response_id`, {advice}")
    conversation = row.get("conversation")
    identity = conversation.get("id") if isinstance(conversation, Mapping) else conversation
    if isinstance(identity, str) and identity.startswith("conv_"):
        raise ValueError(f"it names a `conversation` on the server, {advice}")


def _reasoning(item: Message) -> Message:
    """Convert a reasoning item to a message. The item is kept, since only the API can read `encrypted_content`."""
    parts = blocks_of(item.get("content")) or blocks_of(item.get("summary"))
    thought = "\n\n".join(str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in parts)
    message = {"role": "assistant", "content": "", "reasoning_items": [item]}
    return message | {"reasoning_content": thought} if thought else message


def _are_items(value: Any) -> bool:
    return is_chat(value) or _has_typed_items(value)


def _has_typed_items(value: Any) -> bool:
    """Return whether a list has Responses items.

    Anthropic's replies also have the type "message", but with a `model`, so items with a `model` do not count.
    """
    items = parsed(value)
    listed = [parsed(item) for item in items] if isinstance(items, list) else []
    return any(kind_of(item) in ITEM_TYPES and "model" not in item for item in listed)
