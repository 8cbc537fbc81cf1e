"""A logged request, with its response in the shape of OpenAI's Chat API or of Anthropic's."""

from collections.abc import Mapping
from typing import Any

from trl_agents.storage.chats.messages import parsed


def unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """The row with the fields of its `request`, or of a batch's `body`, as its own."""
    for name in ("request", "body"):
        request = parsed(row.get(name))
        if isinstance(request, Mapping) and (request.get("messages") or request.get("input")):
            return unwrapped({key: value for key, value in row.items() if key != name} | dict(request))
    return row


def response_in(row: Mapping[str, Any]) -> Mapping[str, Any]:
    response = parsed(row.get("response"))
    if not isinstance(response, Mapping):
        return row
    return response["body"] if isinstance(response.get("body"), Mapping) else response


def replies_in(row: Mapping[str, Any]) -> list[Any]:
    """What follows the row's `messages`."""
    response = response_in(row)
    choices = parsed(response.get("choices"))
    if isinstance(choices, list) and choices and isinstance(choices[0], Mapping) and "message" in choices[0]:
        if len(choices) > 1:
            raise ValueError(f"its response has {len(choices)} `choices`. Give each a row of its own.")
        return [choices[0]["message"]]
    if response is not row and response.get("role") == "assistant":
        return [response]
    return []
