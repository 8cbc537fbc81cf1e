"""Chat messages and tool schemas in the library's canonical form, which is what `apply_chat_template` takes.

A message has a `role` and a text as `content`. Each of its `tool_calls` has a `function`, with a `name` and a dict of
`arguments`. Its `images`, if it has any, are those whose marks are in its content. Other keys stay as they came.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents._utils.images import images_in, json_form, with_images
from trl_agents._utils.texts import storable
from trl_agents._utils.tool_calls import ToolCall
from trl_agents.episodes import Messages

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
# The keys under which templates and servers put a message's reasoning.
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# The keys under which fine-tuning files put a reply's loss weight: OpenAI's, ShareGPT's and ms-swift's,
# LlamaFactory's, axolotl's, slime's and tinker-cookbook's.
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "step_loss_mask", "trainable")
# MCP's and Anthropic's names for what OpenAI calls `parameters`.
_SCHEMA_KEYS = ("inputSchema", "input_schema")


def as_json(value: Any) -> str:
    """Return JSON text that Parquet and tokenizers accept. An image becomes a data URL."""
    return storable(json.dumps(value, ensure_ascii=False, default=json_form))


def copied(messages: Messages) -> list[Message]:
    """Return a deep copy in plain types. Images are immutable, so they are shared."""
    plain = json.loads(as_json([{**message, "images": None} for message in messages]))
    return [with_images(copy, images_in([message])) for copy, message in zip(plain, messages, strict=True)]


def thought_of(message: Mapping[str, Any]) -> str:
    return next((message[key] for key in THOUGHT_KEYS if message.get(key) and isinstance(message[key], str)), "")


def is_masked(message: Mapping[str, Any] | None) -> bool:
    """Return whether a log masks the message out of the loss."""
    return message is not None and any(message.get(key) == 0 for key in WEIGHT_KEYS)


def has_broken_call(message: Mapping[str, Any]) -> bool:
    """Return whether a tool call's arguments are not a JSON object. Such arguments are kept as raw text."""
    return any(isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ()))


def calls_of(message: Mapping[str, Any]) -> list[ToolCall]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [ToolCall(function["name"], function["arguments"]) for function in functions]


def in_order_of_calls(
    calls: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Sort tool results into the order of their calls, since parallel calls may be answered in any order.

    A call that was skipped gets an empty result.
    """
    ids = [call.get("id") for call in calls]
    names = [call["function"]["name"] for call in calls]
    placed: dict[int, Mapping[str, Any]] = {}
    for result in results:
        free = [place for place in range(len(calls) + len(results)) if place not in placed]
        open_calls = [place for place in free if place < len(calls)]
        by_id = [place for place in open_calls if ids[place] is not None and ids[place] == result.get("tool_call_id")]
        by_name = [place for place in open_calls if names[place] == result.get("name")]
        placed[(by_id or by_name or free)[0]] = result
    return [placed.get(place, {"role": "tool", "content": ""}) for place in range(max(placed, default=-1) + 1)]


def function_schema(tool: Any) -> dict[str, Any]:
    """Convert a tool schema from OpenAI's, MCP's or Anthropic's formats to that of the Chat Completions API."""
    if hasattr(tool, "model_dump"):
        tool = tool.model_dump(mode="json", by_alias=True, exclude_none=True)
    function = None
    if isinstance(tool, Mapping):
        function = tool.get("function") or tool
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f'the tool {tool!r:.80} is neither a function nor a JSON schema with a "name".')
    function = {key: value for key, value in function.items() if key != "type" and value is not None}
    for key in _SCHEMA_KEYS:
        if key in function:
            # This drops fields such as MCP's icons and annotations, which are for the client and not for the model.
            described = {"name": function["name"], "description": function.get("description", "")}
            function = {**described, "parameters": function[key]}
    if not isinstance(function.get("parameters", {}), Mapping):
        raise ValueError(f"the `parameters` of the tool {function['name']} are not a JSON schema.")
    return {"type": "function", "function": json.loads(json.dumps(function))}
