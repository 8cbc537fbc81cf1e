"""Parses requests to OpenAI's Chat Completions and Responses APIs into `Call`s.

Sampling settings, such as `temperature`, `top_p`, `seed` and the penalties, are ignored in favour of the trainer's.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from trl_agents._utils.errors import RefusedCall
from trl_agents._utils.messages import as_json, function_schema
from trl_agents.episodes import Call, Tools
from trl_agents.storage.chats.shapes import read_chat

API = Literal["chat", "responses"]

_SEND_HISTORY = "Send the whole history in `input`."
_USE_A_TOOL = "The policy cannot be held to a format. Have it give structured output as a tool call."
_PLAIN_TEXT = ({"type": "text"},)
# For each unsupported field: the values that are harmless, and advice on what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "Make one call for each reply."),
    "previous_response_id": ((), _SEND_HISTORY),
    "conversation": ((), _SEND_HISTORY),
    "prompt": ((), "Send its text in `instructions`."),
    "response_format": (_PLAIN_TEXT, _USE_A_TOOL),
    "text.format": (_PLAIN_TEXT, _USE_A_TOOL),
    "functions": ((), "Send them as `tools`."),
    "truncation": (("disabled",), "Shorten the history in the agent."),
    "context_management": ((), "Shorten the history in the agent."),
    "modalities": ((["text"],), "The policy writes only text."),
    **dict.fromkeys(
        ("audio", "background", "logit_bias", "logprobs", "top_logprobs", "web_search_options"), ((), "Leave it out.")
    ),
}


class _Body(BaseModel):
    model: str = "policy"
    messages: list[Any] | None = None
    input: str | list[Any] | None = None
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    max_output_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    text: dict[str, Any] | None = None


@dataclass(frozen=True)
class ApiRequest:
    """A call and the options for formatting its reply. `echoed` holds the fields that a response repeats."""

    api: API
    call: Call
    model: str
    is_stream: bool
    streams_usage: bool
    echoed: Mapping[str, Any]


def read_request(api: API, content: bytes) -> ApiRequest:
    """Parse a request body. Raise a `RefusedCall` that names any malformed or unsupported field."""
    try:
        fields = json.loads(as_json(json.loads(content)))
        body = _Body.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else "body"
        raise RefusedCall(f"`{name}` is not valid: {first['msg']}.", param=name) from None
    except (ValueError, RecursionError) as error:
        raise RefusedCall(f"The request's body is not valid JSON: {error}") from None
    _refuse_unsupported(fields | {"text.format": (body.text or {}).get("format")})

    tools, required = _chosen_tools(_tools(body), body.tool_choice)
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    call = Call(
        messages=_messages(api, body),
        tools=tools,
        max_tokens=body.max_output_tokens or body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, stops)),
        required_tools=required,
        allows_several_calls=body.parallel_tool_calls is not False,
    )
    echoed = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": call.allows_several_calls,
        "tool_choice": body.tool_choice or "auto",
        "tools": body.tools or [],
    }
    streams_usage = bool((body.stream_options or {}).get("include_usage"))
    return ApiRequest(api, call, body.model, is_stream=bool(body.stream), streams_usage=streams_usage, echoed=echoed)


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, (harmless, advice) in _UNSUPPORTED.items():
        if fields.get(name) and fields[name] not in harmless:
            raise RefusedCall(f"`{name}` is not supported here. {advice}", code="unsupported_parameter", param=name)


def _messages(api: API, body: _Body) -> tuple[dict[str, Any], ...]:
    name = "messages" if api == "chat" else "input"
    items = getattr(body, name)
    if not items:
        raise RefusedCall(f"`{name}` is missing or empty.", code="missing_required_parameter", param=name)
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    try:
        messages = read_chat(items)
    except (ValueError, TypeError) as error:
        raise RefusedCall(f"`{name}` cannot be read: {error}", param=name) from None
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    return tuple(messages)


def _tools(body: _Body) -> Tools:
    for tool in body.tools or ():
        if tool.get("type", "function") != "function":
            problem = f"`tools` has one of the type {tool['type']!r:.40}. Only those of the type 'function' work here."
            raise RefusedCall(problem, code="unsupported_parameter", param="tools")
    try:
        return tuple(map(function_schema, body.tools or ()))
    except ValueError as error:
        raise RefusedCall(f"`tools` cannot be read: {error}", param="tools") from None


def _chosen_tools(tools: Tools, choice: str | Mapping[str, Any] | None) -> tuple[Tools, tuple[str, ...]]:
    """Return the tools to show the model, and the names of those among which it must call one."""
    names = [_name(tool) for tool in tools]
    if choice == "none":
        return (), ()
    if not isinstance(choice, Mapping):
        return tools, tuple(names) if choice == "required" else ()
    is_a_list = choice.get("type") == "allowed_tools"
    try:
        allowed = choice.get("allowed_tools", choice)
        chosen = [_name(tool) for tool in allowed["tools"]] if is_a_list else [_name(choice)]
    except (KeyError, TypeError):
        chosen = []
    if not (chosen and all(name in names for name in chosen)):
        raise RefusedCall("`tool_choice` must name functions that are among the `tools`.", param="tool_choice")
    if not is_a_list:
        return tools, tuple(chosen)
    shown = tuple(tool for tool in tools if _name(tool) in chosen)
    return shown, tuple(chosen) if allowed.get("mode") == "required" else ()


def _name(tool: Mapping[str, Any]) -> str:
    return tool.get("function", tool)["name"]
