"""Detects the format of a log's row and extracts its chat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trl_agents._utils.images import TASK_COLUMNS, read_images, task_images
from trl_agents._utils.messages import SYSTEM_ROLES, Message, as_json, copied, function_schema, is_masked
from trl_agents.episodes import Images
from trl_agents.storage.chats import (
    anthropic,
    hermes,
    openai_chat,
    padding,
    responses,
    sharegpt,
    swift,
    tau2,
    verifiers,
    verifiers_traces,
)
from trl_agents.storage.chats.messages import as_object, parsed, place_images, read_message, text_of

# OpenAI's and TRL's, tau-bench's, and ShareGPT's.
_CHAT_COLUMNS = ("messages", "traj", "conversations", "conversation")
_TOOL_COLUMNS = ("tools", "functions")
_MEDIA = ("video", "audio")


class LoggedChat(NamedTuple):
    """A row's messages and tools in the form of `_utils.messages`, and its other `columns`."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    columns: dict[str, Any]


def episodes_in(row: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return one row per episode if the row holds several episodes, or else None."""
    simulations = tau2.simulations_in(row)
    return verifiers_traces.traces_in(row) if simulations is None else simulations


def chats_in(row: Mapping[str, Any], from_arrow: bool) -> list[LoggedChat]:
    """Return the row's chats: none, one, or several if an agent rewrote its history.

    Raise a `ValueError` that names the message or the tool that cannot be read.
    """
    branches = verifiers_traces.branches_of(row)
    if branches:
        return [_chat(branch, from_arrow) for branch in branches]
    columns = _with_messages(openai_chat.unwrapped(dict(row)))
    return [_chat(columns, from_arrow)] if columns else []


def _chat(columns: dict[str, Any], from_arrow: bool) -> LoggedChat:
    _check_media(columns)
    tools = _tools(columns, from_arrow)
    images = _row_images(columns)
    chat = columns.pop("messages")
    if images:
        chat = place_images(map(_with_empty_image_blocks, chat), images)
    messages = hermes.without_tags(read_chat(chat))
    swift.heed_preferences(messages, columns)
    swift.add_system_prompt(messages, columns)
    for message in messages:
        for call in message.get("tool_calls", ()):
            if isinstance(call["function"]["arguments"], Mapping):
                call["function"]["arguments"] = padding.own_arguments(call["function"], tools, from_arrow)
    rules = text_of(columns.pop("system")) if isinstance(columns.get("system"), str | list) else ""
    if rules and not any(one["role"] in SYSTEM_ROLES and rules in one["content"] for one in messages[:1]):
        messages.insert(0, {"role": "system", "content": rules})
    return LoggedChat(copied(messages), json.loads(as_json(tools)), columns)


def _row_images(columns: dict[str, Any]) -> Images:
    """Remove the images from the row and return them.

    `image` may also name a container, so a string counts only if a message has an `<image>` tag.
    """
    try:
        images = read_images(parsed(columns["images"])) if columns.get("images") else task_images(columns)
    except ValueError as error:
        raise ValueError(f"`images`: {error}") from None
    if not images and columns.get("image") and "<image>" in as_json(columns["messages"]):
        raise ValueError("`image` is a URL or a path, which is never fetched or opened. Give the image itself.")
    if images:
        for name in TASK_COLUMNS:
            columns.pop(name, None)
    return images


def _with_empty_image_blocks(entry: Any) -> Message:
    """Replace a user's `<image>` tags with empty image blocks. Fine-tuning files have one tag per image."""
    message = sharegpt.with_role_and_content(as_object(entry))
    if message.get("role") not in ("user", "human"):
        return message
    content = message.get("content")
    if isinstance(content, str):
        first, *rest = ({"type": "text", "text": text} for text in content.split("<image>"))
        content = [first, *(block for text in rest for block in ({"type": "image"}, text))]
    return message | {"role": "user", "content": content}


def _check_media(columns: Mapping[str, Any]) -> None:
    """Reject video and audio. A column with a singular name counts only if a message has its tag."""
    for medium in _MEDIA:
        if parsed(columns.get(f"{medium}s")):
            raise ValueError(f"it has `{medium}s`, and only text and images can be read.")
        if parsed(columns.get(medium)) and f"<{medium}>" in as_json(columns["messages"]):
            raise ValueError(f"it has `{medium}`, and only text and images can be read.")


def _with_messages(row: dict[str, Any]) -> dict[str, Any] | None:
    """Return the row with its chat as `messages`, in place of the source columns, or None if it has no chat."""
    read = tau2.read_row(row) or responses.read_row(row)
    if read:
        return read
    for name in _CHAT_COLUMNS:
        chat = parsed(row.get(name))
        if isinstance(chat, str) and chat.lstrip().startswith("["):
            raise ValueError(f"`{name}` is not valid JSON. It begins with {chat!r:.60}.")
        if isinstance(chat, list) and not (name == "conversation" and swift.read_row(row)):
            replies = openai_chat.replies_in(row)
            used = (name, "response", "choices") if replies else (name,)
            return {key: value for key, value in row.items() if key not in used} | {"messages": [*chat, *replies]}
    return verifiers.read_row(row) or swift.read_row(row)


def _tools(columns: dict[str, Any], from_arrow: bool) -> list[dict[str, Any]]:
    tools = []
    for name in _TOOL_COLUMNS:
        listed = parsed(columns.pop(name, None))
        # pandas has NaN for an absent value.
        if not listed or isinstance(listed, float):
            continue
        if not isinstance(listed, list):
            raise ValueError(f"`{name}` is {listed!r:.80}, but must be a list of JSON schemas.")
        tools += [_tool(parsed(tool)) for tool in listed]
    if from_arrow or any(map(padding.has_null_property, tools)):
        return padding.without_nulls(tools)
    return tools


def _tool(logged: Any) -> dict[str, Any]:
    if isinstance(logged, Mapping) and (logged.get("type") == "namespace" or logged.get("namespace")):
        raise ValueError("it has tools in a `namespace`, which chat templates lack. Make it part of their names.")
    return function_schema(logged)


def read_chat(chat: Sequence[Any]) -> list[Message]:
    """Return messages in the form of `_utils.messages`, from those of any known shape."""
    messages: list[Message] = []
    follows_a_part = False
    for number, entry in enumerate(chat):
        try:
            logged = sharegpt.with_role_and_content(as_object(entry))
            read = [read_message(as_object(message)) for message in _in_openai_form(logged, messages)]
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
        is_a_part = responses.is_a_part(logged) or swift.is_a_part(logged)
        if messages and read and (is_a_part or follows_a_part) and _are_one_reply(messages[-1], read[0]):
            messages[-1] = _joined(messages[-1], read[0])
        else:
            messages += read
        follows_a_part = is_a_part
    return messages


def _in_openai_form(logged: Message, before: Sequence[Message]) -> list[Message]:
    """Convert one message to OpenAI's format. Each reader returns None for a message in another format."""
    messages = (
        anthropic.read_blocks(logged)
        or responses.read_item(logged)
        or swift.read_call_message(logged)
        or sharegpt.read_turn(logged, before)
        or tau2.read_message(logged)
    )
    return [logged] if messages is None else messages


def _are_one_reply(first: Message, second: Message) -> bool:
    """Return whether two messages merge into one reply.

    Text and calls with different masks stay apart. Calls always merge, since their results follow them all.
    """
    both_reply = first["role"] == second["role"] == "assistant"
    return both_reply and (is_masked(first) == is_masked(second) or "tool_calls" in first or not first["content"])


def _joined(first: Message, second: Message) -> Message:
    joined = second | first if is_masked(first) else first | second
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n".join(filter(None, [first.get(key), second.get(key)]))
    for key in ("tool_calls", "reasoning_items"):
        if key in joined:
            joined[key] = [*first.get(key, ()), *second.get(key, ())]
    return joined
