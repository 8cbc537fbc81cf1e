"""The message format of OpenAI's Chat API and of transformers, to which every other format is converted."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trl_agents._utils.images import read_image, read_images, with_images
from trl_agents._utils.messages import WEIGHT_KEYS, Message, as_json
from trl_agents.episodes import EncodedImage, Images, with_marks

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **dict.fromkeys(("function", "function_response", "ipython", "observation", "tool_response"), "tool"),
}
_TEXT_BLOCKS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_BLOCKS = ("image", "image_url", "input_image")
_MEDIA_BLOCKS = (*_IMAGE_BLOCKS, "audio", "input_audio", "video", "file", "input_file", "document")
# Where the blocks of transformers, OpenAI, Anthropic and MCP have their image.
_IMAGE_KEYS = ("image", "image_url", "url", "path", "file_id", "source", "base64", "data")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# What tau2-bench, LangChain and streaming clients add to a call.
_CALL_KEYS = ("id", "type", "name", "index", "requestor", "compare_args", "accepted_values")


def parsed(value: Any) -> Any:
    """Decode a list or an object that may have been saved as JSON text. Other values are returned unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    # pandas uses arrays for lists, and API clients use pydantic models.
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    return value.tolist() if hasattr(value, "tolist") else value


def is_chat(value: Any) -> bool:
    """Return whether the value is a list that begins with a message."""
    chat = parsed(value)
    first = parsed(chat[0]) if isinstance(chat, list) and chat else None
    return isinstance(first, Mapping) and bool(first.get("role") or first.get("from"))


def as_object(value: Any) -> dict[str, Any]:
    """Return the value as a dict without nulls, which Arrow and many writers put for a message's missing keys."""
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
    """Validate and normalize one message. Raise a `ValueError` with the cause if a part cannot be read."""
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
    if message.get("audio"):
        raise ValueError("it has audio, and only text and images can be read.")
    content, images = _with_marks_for_images(message.get("content"))
    images += read_images(message.pop("images", None) or ())
    if images and role == "assistant":
        raise ValueError("it is the assistant's and has an image, which a model cannot write.")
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
    message["content"] = with_marks(message["content"], images)
    return with_images(message, images)


def place_images(messages: Any, images: Images) -> list[Any]:
    """Put a row's images in the empty image blocks, or else before the user's first words, as TRL does."""
    chat = [dict(message) for message in messages]
    places: list[Any] = []
    for message in (one for one in chat if blocks_of(one.get("content"))):
        message["content"] = [dict(one) if _is_empty_image(one) else one for one in blocks_of(message["content"])]
        places += filter(_is_empty_image, message["content"])
    if places and len(places) != len(images):
        raise ValueError(f"the messages have {len(places)} empty image blocks, but there are {len(images)} images.")
    for place, image in zip(places, images, strict=False):
        place["image"] = image
    if images and not places:
        if not any(message.get("role") == "user" for message in chat):
            chat.append({"role": "user", "content": ""})
        first = next(message for message in chat if message.get("role") == "user")
        words = blocks_of(first["content"]) or [{"type": "text", "text": first["content"] or ""}]
        first["content"] = [*({"type": "image", "image": image} for image in images), *words]
    return chat


def _is_empty_image(block: Any) -> bool:
    return kind_of(block) == "image" and all(block.get(key) is None for key in _IMAGE_KEYS)


def _with_marks_for_images(content: Any) -> tuple[Any, Images]:
    """Return the content with each image block replaced by its mark, and those images."""
    blocks = list(blocks_of(content))
    images = []
    for place, block in enumerate(blocks):
        if kind_of(block) in _IMAGE_BLOCKS:
            images.append(image_of_block(block))
            blocks[place] = {"type": "text", "text": images[-1].mark}
    return blocks if images else content, read_images(images)


def image_of_block(block: Mapping[str, Any]) -> EncodedImage:
    key = next((key for key in _IMAGE_KEYS if block.get(key) is not None), None)
    if key is None:
        raise ValueError("an image block has no image.")
    value = block[key]
    if isinstance(value, Mapping) and "bytes" not in value:
        return image_of_block(value)
    return read_image(f"data:;base64,{value}" if key in ("base64", "data") else value)


def read_call(logged: Any) -> dict[str, Any]:
    """Normalize a tool call. Its name and arguments may be nested in a `function`."""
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
    """Decode arguments that were JSON-encoded twice, as in the fine-tuning files of OpenAI's cookbook."""
    if isinstance(arguments, str) and arguments.startswith('"'):
        with suppress(ValueError):
            return json.loads(arguments)
    return arguments


def text_of(content: Any) -> str:
    """Return the text of a string or of a list of text blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    blocks = blocks_of(content)
    if not blocks and content != []:
        blocks = [content]
    return "".join(map(_block_text, blocks))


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
        raise ValueError(f"its content has a block of the type {kind!r}, and only text and images can be read.")
    text = block.get(_TEXT_BLOCKS[kind])
    if not isinstance(text, str):
        raise ValueError(f"its content has the block {block!r:.80}, without a `{_TEXT_BLOCKS[kind]}`.")
    return text


def _result_text(content: Any) -> str:
    """Return a tool result's text. Structured data becomes JSON, as it does in chat templates."""
    kinds = list(map(kind_of, blocks_of(content)))
    are_blocks = bool(kinds) and all(kind in (*_TEXT_BLOCKS, *_MEDIA_BLOCKS) for kind in kinds)
    return text_of(content) if are_blocks or isinstance(content, str | None) else as_json(parsed(content))
