"""A logged chat as the steps of an episode. Each keeps its messages, and gets the texts that credit compares."""

import re
from collections.abc import Sequence
from typing import Any

from trl_agents._utils.images import images_in
from trl_agents._utils.messages import (
    SYSTEM_ROLES,
    Message,
    as_json,
    calls_of,
    has_broken_call,
    in_order_of_calls,
    is_masked,
    thought_of,
)
from trl_agents._utils.tool_calls import action_of, join_results
from trl_agents.episodes import Tools
from trl_agents.storage.image_columns import ids_of, stored
from trl_agents.storage.message_columns import messages_json

_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL | re.IGNORECASE)
_MARKED_ACTION = re.compile(r"<action>(.*?)</action>|^Action:(.*)", re.DOTALL | re.IGNORECASE | re.MULTILINE)


def steps_of_chat(messages: Sequence[Message], tools: Tools, first_step: int) -> list[dict[str, Any]]:
    """Return a row for each assistant turn. A greeting and any leading masked turns are part of the task."""
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    if not places:
        return []
    first = next((place for place in places if place and not is_masked(messages[place])), places[-1])
    places = places[places.index(first) :]
    opening = messages[:first]
    rules = "\n".join(message["content"] for message in opening if message["role"] in SYSTEM_ROLES)
    seen = said_in([message for message in opening if message["role"] not in SYSTEM_ROLES])
    given: list[Any] = list(opening)
    steps: list[dict[str, Any]] = []
    for start, end in zip(places, [*places[1:], len(messages)], strict=True):
        reply = messages[start]
        after = messages[start + 1 : end]
        step: dict[str, Any] = {
            "rules": rules,
            "observation": seen,
            "action": _action(reply),
            "completion": _completion(reply),
            "well_formed": not has_broken_call(reply),
            "next_observation": observation_after(reply, after),
            "prompt_source": "outside",
            "prompt_messages": messages_json(given),
            "completion_message": as_json(reply),
        }
        images = images_in([entry for entry in given if isinstance(entry, dict)])
        if images:
            step |= {"images": stored(images), "image_ids": ids_of(images)}
        if end == len(messages) and images_in(after):
            step |= {"next_images": stored(images_in(after)), "next_image_ids": ids_of(images_in(after))}
        seen = step["next_observation"]
        given = [[first_step + len(steps), 0, start + 1], *after]
        steps.append(step)
    steps[0]["tools"] = as_json(tools) if tools or first_step else None
    steps[0]["prompt_tools"] = steps[0]["tools"]
    steps[-1]["next_observation_messages"] = messages_json(after) if after else None
    return steps


def marked_action(text: str) -> str | None:
    """Return the text in `<action>` tags or after `Action:`, or None."""
    marked = _MARKED_ACTION.search(_THOUGHT.sub("", text))
    return marked[marked.lastindex or 0].strip() if marked else None


def _action(reply: Message) -> str:
    """Return a reply's action without its reasoning, so that steps with the same action compare equal."""
    if "tool_calls" in reply:
        return action_of(calls_of(reply))
    marked = marked_action(reply["content"])
    return _THOUGHT.sub("", reply["content"]).strip() if marked is None else marked


def _completion(reply: Message) -> str:
    thought = thought_of(reply)
    return f"<think>{thought}</think>{said_in([reply])}" if thought else said_in([reply])


def said_in(messages: Sequence[Message]) -> str:
    texts = []
    for message in messages:
        texts.append(message["content"])
        if "tool_calls" in message:
            texts.append(action_of(calls_of(message)))
    return "\n".join(filter(None, texts))


def observation_after(reply: Message, after: Sequence[Message]) -> str:
    results = in_order_of_calls(reply.get("tool_calls", ()), [one for one in after if one["role"] == "tool"])
    together = [join_results([result["content"] for result in results])] if results else []
    return "\n".join([*together, *(one["content"] for one in after if one["role"] != "tool")])
