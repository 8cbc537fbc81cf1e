"""ms-swift's datasets: each call is a message of its own, and a chat may also be pairs of question and answer."""

from collections.abc import Mapping
from typing import Any

from trl_agents._utils.messages import SYSTEM_ROLES, Message
from trl_agents.storage.chats.messages import parsed


def read_row(row: dict[str, Any]) -> dict[str, Any] | None:
    conversation = parsed(row.get("conversation"))
    if isinstance(conversation, list) and conversation and all(_is_a_pair(pair) for pair in conversation):
        used = ["conversation"]
        pairs = [[pair["human"], pair.get("assistant")] for pair in conversation]
    elif _has_texts(row, "query", "response"):
        used = ["history", "query", "response"]
        pairs = [*_history(row), [row["query"], row["response"]]]
    elif _has_texts(row, "instruction", "output"):
        used = ["history", "instruction", "input", "output"]
        question = f"{row['instruction']}\n{row['input']}" if row.get("input") else row["instruction"]
        pairs = [*_history(row), [question, row["output"]]]
    else:
        return None
    messages = []
    for question, answer in pairs:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {key: value for key, value in row.items() if key not in used} | {"messages": messages}


def read_call_message(message: Message) -> list[Message] | None:
    if not is_a_part(message):
        return None
    return [{**message, "role": "assistant", "content": "", "tool_calls": [message.get("content")]}]


def heed_preferences(messages: list[Message], row: Mapping[str, Any]) -> None:
    """Mask the last reply if `label` is false, as in KTO data. Reject a preference pair without a final reply."""
    ends_with_a_reply = bool(messages) and messages[-1]["role"] == "assistant"
    if row.get("chosen") and row.get("rejected") and not ends_with_a_reply:
        raise ValueError("it has a `chosen` and a `rejected` reply. Add the one that is to be learnt to its messages.")
    if row.get("label") is False and ends_with_a_reply:
        messages[-1]["weight"] = 0


def add_system_prompt(messages: list[Message], row: Mapping[str, Any]) -> None:
    """Insert the column `system_prompt` as a system message, unless the chat already has one."""
    rules = row.get("system_prompt")
    has_rules = row.get("system") or any(message["role"] in SYSTEM_ROLES for message in messages)
    if rules and isinstance(rules, str) and not has_rules:
        messages.insert(0, {"role": "system", "content": rules})


def is_a_part(message: Mapping[str, Any]) -> bool:
    """Return whether the message forms one reply with the adjacent assistant messages."""
    return message.get("role") == "tool_call"


def _is_a_pair(value: Any) -> bool:
    return isinstance(value, Mapping) and "human" in value


def _has_texts(row: Mapping[str, Any], *names: str) -> bool:
    return all(isinstance(row.get(name), str) for name in names)


def _history(row: Mapping[str, Any]) -> list[list[Any]]:
    history = parsed(row.get("history")) or []
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError(f"`history` is {history!r:.80}, but must be a list of [question, answer].")
    return history
