"""Chat messages and tool schemas in the one form that is kept, which is the one that `apply_chat_template` takes.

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
# Where templates and servers have a message's reasoning.
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# Where fine-tuning files have a reply's weight in the loss: OpenAI's, ShareGPT's and ms-swift's, LlamaFactory's,
# axolotl's, slime's and tinker-cookbook's.
WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training", "step_loss_mask", "trainable")
# Where MCP and Anthropic have what OpenAI calls `parameters`.
_SCHEMA_KEYS = ("inputSchema", "input_schema")


def as_json(value: Any) -> str:
    """JSON text that Parquet and tokenizers take. An image becomes a data URL."""
    return storable(json.dumps(value, ensure_ascii=False, default=json_form))


def copied(messages: Messages) -> list[Message]:
    """A deep copy in plain types. It shares the images, which cannot be changed."""
    plain = json.loads(as_json([{**message, "images": None} for message in messages]))
    return [with_images(copy, images_in([message])) for copy, message in zip(plain, messages, strict=True)]


def thought_of(message: Mapping[str, Any]) -> str:
    return next((message[key] for key in THOUGHT_KEYS if message.get(key) and isinstance(message[key], str)), "")


def is_masked(message: Mapping[str, Any] | None) -> bool:
    """Whether a log marks the message as context, which is not to be learnt."""
    return message is not None and any(message.get(key) == 0 for key in WEIGHT_KEYS)


def has_broken_call(message: Mapping[str, Any]) -> bool:
    """Whether a model wrote arguments that are no JSON object. They are kept as the text that it wrote."""
    return any(isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ()))


def calls_of(message: Mapping[str, Any]) -> list[ToolCall]:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [ToolCall(function["name"], function["arguments"]) for function in functions]


def in_order_of_calls(
    calls: Sequence[Mapping[str, Any]], results: Sequence[Mapping[str, Any]]
) -> list[Mapping[str, Any]]:
    """Calls that ran side by side may be answered in any order. One that was passed over gets an empty result."""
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
    """A tool's schema in the form of OpenAI's Chat API, from that form, the Responses API's, MCP's or Anthropic's."""
    if hasattr(tool, "model_dump"):
        tool = tool.model_dump(mode="json", by_alias=True, exclude_none=True)
    function = tool.get("function") or tool if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str) and function["name"]):
        raise ValueError(f'the tool {tool!r:.80} is neither a function nor a JSON schema with a "name".')
    function = {key: value for key, value in function.items() if key != "type" and value is not None}
    for key in _SCHEMA_KEYS:
        if key in function:
            # Such as MCP's icons and annotations, which are for the client and not for the model.
            described = {"name": function["name"], "description": function.get("description", "")}
            function = {**described, "parameters": function[key]}
    if not isinstance(function.get("parameters", {}), Mapping):
        raise ValueError(f"the `parameters` of the tool {function['name']} are not a JSON schema.")
    return {"type": "function", "function": json.loads(json.dumps(function))}
