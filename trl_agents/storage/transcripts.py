"""A logged chat as the steps of an episode: each of the assistant's turns is one."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trl_agents._utils.tool_calls import TAGGED_CALL, ToolCall, action_of, call_from_json, join_results, read_calls

# OpenAI's and TRL's, tau-bench's, and ShareGPT's as in AgentTraj.
CHAT_COLUMNS = ("messages", "traj", "conversations")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL | re.IGNORECASE)
_MARKED_ACTION = re.compile(r"<action>(.*?)</action>|^Action:(.*)", re.DOTALL | re.IGNORECASE | re.MULTILINE)


class _Message(NamedTuple):
    role: str
    text: str
    calls: Sequence[ToolCall] = ()
    # Of an assistant's calls, or of the call that a tool's result answers.
    ids: Sequence[Any] = ()


def chat_in(value: Any) -> list[Any] | None:
    """A list of messages. It, or each of them, may have been saved as JSON text."""
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
        if isinstance(value, list):
            value = [json.loads(message) if isinstance(message, str) else message for message in value]
    is_chat = isinstance(value, list) and value and all(isinstance(message, Mapping) for message in value)
    return value if is_chat and value[0].keys() & {"role", "from"} else None


def steps_of_chat(chat: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Raise a `ValueError` that names the message if one cannot be read."""
    messages: list[_Message] = []
    for number, message in enumerate(chat):
        try:
            messages += _read(message)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    places = [place for place, message in enumerate(messages) if message.role == "assistant"]
    if not places:
        raise ValueError("no message is the assistant's, so there is no step.")
    rules = "\n".join(message.text for message in messages[: places[0]] if message.role == "system")
    seen = "\n".join(message.text for message in messages[: places[0]] if message.role != "system")
    steps = []
    for start, end in zip(places, [*places[1:], len(messages)], strict=True):
        reply, after = messages[start], _observation(messages[start], messages[start + 1 : end])
        steps.append({"rules": rules, "observation": seen, **_action(reply), "next_observation": after})
        seen = after
    return steps


def _read(message: Mapping[str, Any]) -> Iterator[_Message]:
    named = message.get("role") or message.get("from")
    if (role := _ROLES.get(str(named).lower())) is None:
        raise ValueError(f"its role is {named!r}. The roles are: {', '.join(_ROLES)}.")
    content = message.get("value") if message.get("content") is None else message["content"]
    blocks = [one for one in content if isinstance(one, Mapping)] if isinstance(content, list) else []
    for block in (one for one in blocks if one.get("type") == "tool_result"):
        yield _Message("tool", _text(block.get("content")), ids=[block.get("tool_use_id")])
    text = _text(content)
    # AgentTraj marks so the "OK" with which the assistant takes note of the rules.
    if role != "assistant" or message.get("loss") is False:
        role = "user" if role == "assistant" else role
        yield from [_Message(role, text, ids=[message.get("tool_call_id")])] * bool(text or role == "tool")
        return
    made = [*(message.get("tool_calls") or ()), *(one for one in blocks if one.get("type") == "tool_use")]
    made += filter(None, [message.get("function_call")])
    written = [text] if named == "function_call" else TAGGED_CALL.findall(_THOUGHT.sub("", text))
    thought = next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), None)
    opening = f"<think>{thought}</think>" if thought else ""
    try:
        calls = [*map(call_from_json, made), *(call for one in written for call in read_calls(one))]
    except ValueError:
        # Models do write broken calls. Such a one is an action like any other text.
        yield _Message(role, opening + text + (json.dumps(made, ensure_ascii=False) if made else ""))
        return
    said = "" if named == "function_call" else TAGGED_CALL.sub("", text).strip() if written else text
    yield _Message(role, opening + said, calls, [one.get("id") for one in made])


def _text(content: Any) -> str:
    if not (isinstance(content, list) and all(isinstance(one, Mapping) and "type" in one for one in content)):
        return (
            content if isinstance(content, str) else "" if content is None else json.dumps(content, ensure_ascii=False)
        )
    parts = {"text": "{text}", "thinking": "<think>{thinking}</think>", "tool_use": "", "tool_result": ""}
    fields = ({name: one.get(name) or "" for name in ("type", "text", "thinking")} for one in content)
    return "".join(parts.get(one["type"], "[{type}]").format(**one) for one in fields)


def _action(reply: _Message) -> dict[str, str]:
    """Two steps with the same action are the same step, however they were reasoned."""
    if reply.calls:
        action = action_of(reply.calls)
        return {"action": action, "completion": "\n".join(filter(None, [reply.text, action])), "remark": reply.text}
    answer = _THOUGHT.sub("", reply.text)
    marked = _MARKED_ACTION.search(answer)
    return {"action": (marked[marked.lastindex or 0] if marked else answer).strip(), "completion": reply.text}


def _observation(reply: _Message, after: Sequence[_Message]) -> str:
    """Results of calls that ran side by side may have been logged in any order."""
    results = [message for message in after if message.role == "tool"]
    results.sort(key=lambda one: reply.ids.index(one.ids[0]) if one.ids[0] in reply.ids else 0)
    together = [join_results([one.text for one in results])] if results else []
    return "\n".join([*together, *(message.text for message in after if message.role != "tool")])
