"""A logged request, with its response in the shape of OpenAI's Chat API or of Anthropic's."""

import re
from collections.abc import Mapping
from typing import Any

from trl_agents.storage.chats.messages import parsed

_SERVER_SENT_EVENT = re.compile(r"(event: [\w.]+\s+)?data: \{")
_FIRST_EVENTS = ("chat.completion.chunk", "response.created", "message_start")


def unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """Lift the fields of a row's `request`, or of the `body` of a batch or HTTP request, into the row."""
    for name in ("request", "body"):
        request = _body_of(row.get(name))
        if isinstance(request, Mapping) and (request.get("messages") or request.get("input")):
            return unwrapped({key: value for key, value in row.items() if key != name} | dict(request))
    return row


def response_in(row: Mapping[str, Any]) -> Mapping[str, Any]:
    response = _body_of(row.get("response"))
    if _is_a_stream(response):
        raise ValueError("its `response` is a stream of events. Log the message that they add up to.")
    return response if isinstance(response, Mapping) else row


def replies_in(row: Mapping[str, Any]) -> list[Any]:
    """Return the response messages that follow the row's `messages`."""
    response = response_in(row)
    choices = parsed(response.get("choices"))
    if isinstance(choices, list) and choices and isinstance(choices[0], Mapping) and "message" in choices[0]:
        if len(choices) > 1:
            raise ValueError(f"its response has {len(choices)} `choices`. Give each a row of its own.")
        return [choices[0]["message"]]
    if response is not row and response.get("role") == "assistant":
        return [response]
    return []


def _body_of(logged: Any) -> Any:
    value = parsed(logged)
    return parsed(value["body"]) if isinstance(value, Mapping) and value.get("body") else value


def _is_a_stream(response: Any) -> bool:
    """Return whether a response is a stream: raw server-sent events, or a list of OpenAI or Anthropic events."""
    if isinstance(response, str):
        return _SERVER_SENT_EVENT.match(response) is not None
    first = parsed(response[0]) if isinstance(response, list) and response else None
    return isinstance(first, Mapping) and (first.get("type") or first.get("object")) in _FIRST_EVENTS
