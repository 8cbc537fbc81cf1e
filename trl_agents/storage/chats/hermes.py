"""Calls and results that stand in a message's text, in `<tool_call>` and `<tool_response>` tags."""

import re
from collections.abc import Sequence

from trl_agents._utils.messages import Message, has_broken_call
from trl_agents._utils.tool_calls import TAGGED_CALL
from trl_agents.storage.chats.messages import read_call

_TAGGED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


def without_tags(messages: Sequence[Message]) -> list[Message]:
    """Convert tagged calls and results to messages.

    Tags count as calls only at the end of a reply that a tool answers, or of the last reply.
    """
    chat: list[Message] = []
    answers_tags = False
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            following = messages[place + 1] if place + 1 < len(messages) else None
            is_answered = following is None or following["role"] == "tool" or bool(_results(following))
            calling = _calling(message) if is_answered and "tool_calls" not in message else None
            answers_tags = calling is not None
            chat.append(calling or message)
        else:
            results = _results(message) if answers_tags else []
            chat += results or [message]
    return chat


def _calling(message: Message) -> Message | None:
    thought, end_of_thought, answer = message["content"].rpartition("</think>")
    said, tag, rest = answer.partition("<tool_call>")
    if not tag or TAGGED_CALL.sub("", tag + rest).strip():
        return None
    try:
        calls = list(map(read_call, TAGGED_CALL.findall(tag + rest)))
    except ValueError:
        return None
    calling = {**message, "content": (thought + end_of_thought + said).rstrip(), "tool_calls": calls}
    return None if has_broken_call(calling) else calling


def _results(message: Message) -> list[Message]:
    text = message["content"]
    if message["role"] not in ("user", "tool") or _TAGGED_RESULT.sub("", text).strip():
        return []
    return [{**message, "role": "tool", "content": result} for result in _TAGGED_RESULT.findall(text)]
