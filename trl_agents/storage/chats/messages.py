"""Messages of OpenAI's Chat API and of transformers, to which every other shape is brought."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trl_agents._utils.messages import WEIGHT_KEYS, Message, as_json

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **dict.fromkeys(("function", "function_response", "ipython", "observation", "tool_response"), "tool"),
}
_TEXT_BLOCKS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_BLOCKS = (
    "image",
    "image_url",
    "input_image",
    "audio",
    "input_audio",
    "video",
    "file",
    "input_file",
    "document",
)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# What tau2-bench, LangChain and streaming clients add to a call.
_CALL_KEYS = ("id", "type", "name", "index", "requestor", "compare_args", "accepted_values")


def parsed(value: Any) -> Any:
    """A list or an object that may have been saved as JSON text. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    # pandas has arrays for lists, and the makers' clients have pydantic models.
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    return value.tolist() if hasattr(value, "tolist") else value


def is_chat(value: Any) -> bool:
    """Whether it is a list that begins with a message."""
    chat = parsed(value)
    first = parsed(chat[0]) if isinstance(chat, list) and chat else None
    return isinstance(first, Mapping) and bool(first.get("role") or first.get("from"))


def as_object(value: Any) -> dict[str, Any]:
    """Without nulls, which Arrow and many writers put for the keys that a message lacks."""
    found = parsed(value)
    if not isinstance(found, Mapping):
        raise ValueError(f"{value!r:.80} is not an object.")
    return {key: part for key, part in found.items() if part is not None or key == "content"}


def read_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, list | tuple):
        raise ValueError(f"{messages!r:.80} is not a list of messages.")
    read = []
    for number, message in enumerate(messages):
        try:
            read.append(read_message(as_object(message)))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return read


def read_message(logged: Mapping[str, Any]) -> Message:
    """Raise a `ValueError` with the cause if a part of it cannot be read."""
    role = _ROLES.get(str(logged.get("role")).lower())
    if role is None:
        raise ValueError(f"its role is {logged.get('role')!r}. The roles are: {', '.join(_ROLES)}.")
    message = dict(logged)
    calls = parsed(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        raise ValueError(f"`tool_calls` is {calls!r:.80}, but must be a list.")
    if message.get("function_call"):
        calls = [*calls, message.pop("function_call")]
    if calls and role != "assistant":
        raise ValueError(f"it has `tool_calls`, but its role is {role!r}.")
    if message.get("audio") or message.get("images"):
        raise ValueError("it has audio or images, and only text can be read.")
    content = message.get("content")
    if content is None and not calls:
        content = message.get("refusal")
        if content is None and ("content" not in message or role in ("user", "system") or "parts" in message):
            raise ValueError(f"it has no `content`. Its keys are: {', '.join(message)}.")
    for key in WEIGHT_KEYS:
        if not isinstance(message.get(key, 1), int | float):
            raise ValueError(f"`{key}` is {message[key]!r:.60}, but must be a number, true or false.")
    message["role"] = role
    message["content"] = _result_text(content) if role == "tool" else text_of(content)
    if calls:
        message["tool_calls"] = list(map(read_call, calls))
    return message


def read_call(logged: Any) -> dict[str, Any]:
    """With or without a `function` around its name and arguments."""
    call = as_object(logged)
    function = as_object(call["function"]) if "function" in call else call
    name = function.get("name")
    if not (isinstance(name, str) and name):
        raise ValueError(f"the tool call {logged!r:.100} has no `name`.")
    if call.get("namespace"):
        raise ValueError(f"the call of {name} has a `namespace`, which chat templates lack. Make it part of the name.")
    keys = [key for key in function if key not in _CALL_KEYS and function[key] not in (None, "")]
    known = [key for key in keys if key in _ARGUMENT_KEYS]
    if len(known) > 1 or (keys and not known):
        raise ValueError(f"the call of {name} has the keys {', '.join(keys)}, where it should have `arguments`.")
    written = function[known[0]] if known else {}
    arguments = parsed(_unquoted(written))
    if not isinstance(arguments, Mapping):
        if not isinstance(written, str):
            raise ValueError(f"the `arguments` of {name} are {written!r:.80}, but must be an object.")
        arguments = written
    identity = {"id": call["id"]} if call.get("id") not in (None, "") else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _unquoted(arguments: Any) -> Any:
    """Arguments may have been encoded as JSON twice, as in the fine-tuning files of OpenAI's cookbook."""
    if isinstance(arguments, str) and arguments.startswith('"'):
        with suppress(ValueError):
            return json.loads(arguments)
    return arguments


def text_of(content: Any) -> str:
    """Of a text, or of a list of text blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(map(_block_text, blocks_of(content) or [content] * (content != [])))


def blocks_of(content: Any) -> list[Any]:
    content = None if isinstance(content, str) else parsed(content)
    return content if isinstance(content, list) else []


def kind_of(block: Any) -> Any:
    return block.get("type") if isinstance(block, Mapping) else None


def _block_text(block: Any) -> str:
    kind = kind_of(block)
    if not isinstance(kind, str):
        raise ValueError(f"its content has {block!r:.80}, which is neither text nor a block with a `type`.")
    if kind not in _TEXT_BLOCKS:
        raise ValueError(f"its content has a block of the type {kind!r}, and only text can be read.")
    text = block.get(_TEXT_BLOCKS[kind])
    if not isinstance(text, str):
        raise ValueError(f"its content has the block {block!r:.80}, without a `{_TEXT_BLOCKS[kind]}`.")
    return text


def _result_text(content: Any) -> str:
    """A tool may also return data, which templates write as JSON."""
    kinds = list(map(kind_of, blocks_of(content)))
    are_blocks = bool(kinds) and all(kind in (*_TEXT_BLOCKS, *_MEDIA_BLOCKS) for kind in kinds)
    return text_of(content) if are_blocks or isinstance(content, str | None) else as_json(parsed(content))
