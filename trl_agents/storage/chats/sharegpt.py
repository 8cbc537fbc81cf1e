"""ShareGPT's turns of `from` and `value`, with LlamaFactory's additions."""

import re
from collections.abc import Mapping, Sequence

from trl_agents._utils.messages import Message
from trl_agents._utils.tool_calls import TAGGED_CALL, split_results
from trl_agents.storage.chats.messages import blocks_of, parsed

_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


def with_role_and_content(turn: Message) -> Message:
    if "from" not in turn or "role" in turn:
        return turn
    message = {"role": turn["from"]} | {key: value for key, value in turn.items() if key not in ("from", "value")}
    return message | {"content": turn["value"]} if "value" in turn else message


def read_turn(message: Message, before: Sequence[Message]) -> list[Message] | None:
    role = message.get("role")
    content = message.get("content")
    if role == "function_call":
        return [_calls(message)]
    calls = before[-1].get("tool_calls", ()) if before else ()
    if role == "observation" and len(calls) > 1 and isinstance(content, str):
        results = parsed(content)
        if isinstance(results, list) and len(results) == len(calls):
            return [{**message, "content": result} for result in split_results(content, len(calls))]
    blocks = blocks_of(content)
    if blocks and all(isinstance(block, Mapping) and block.get("value") is not None for block in blocks):
        return [_from_blocks(message)] if all(block.get("type") for block in blocks) else None
    return None


def _calls(message: Message) -> Message:
    written = message.get("content")
    said = ""
    if isinstance(written, str):
        thought = _LEADING_THOUGHT.match(written)
        said = thought[0] if thought else ""
        written = written.removeprefix(said)
        if not TAGGED_CALL.sub("", written).strip():
            written = TAGGED_CALL.findall(written)
    calls = parsed(written)
    if not calls:
        raise ValueError("it is a `function_call` without a call.")
    return {
        **message,
        "role": "assistant",
        "content": said,
        "tool_calls": calls if isinstance(calls, list) else [calls],
    }


def _from_blocks(message: Message) -> Message:
    """Convert a message whose blocks have a `type` and a `value`, as in LlamaFactory's newer files."""
    blocks = blocks_of(message["content"])
    others = [block for block in blocks if block["type"] not in ("reasoning", "tool_call")]
    read = {**message, "content": [{"type": block["type"], "text": block["value"]} for block in others]}
    thoughts = [str(block["value"]) for block in blocks if block["type"] == "reasoning"]
    if thoughts:
        read["reasoning_content"] = "\n\n".join(thoughts)
    calls = [block["value"] for block in blocks if block["type"] == "tool_call"]
    return read | {"tool_calls": calls} if calls else read
