"""Anthropic's Messages API, where thoughts, calls and results are blocks of a message's content."""

from itertools import groupby

from trl_agents._utils.messages import Message
from trl_agents.storage.chats.messages import as_object, blocks_of, kind_of

_THOUGHTS = ("thinking", "redacted_thinking")


def read_blocks(message: Message) -> list[Message] | None:
    blocks = blocks_of(message.get("content"))
    kinds = list(map(kind_of, blocks))
    if message.get("role") == "user" and "tool_result" in kinds:
        return _results_and_words(message)
    if message.get("role") != "assistant" or not any(kind in ("tool_use", *_THOUGHTS) for kind in kinds):
        return None
    reply = {**message, "content": [block for block in blocks if kind_of(block) not in ("tool_use", *_THOUGHTS)]}
    calls = [block for block in blocks if kind_of(block) == "tool_use"]
    if calls:
        reply["tool_calls"] = list(map(_call, calls))
    thoughts = [as_object(block) for block in blocks if kind_of(block) in _THOUGHTS]
    texts = [block.get("thinking") for block in thoughts if block["type"] == "thinking"]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("a block of the type 'thinking' has no text as `thinking`.")
    if texts:
        reply["reasoning_content"] = "\n\n".join(map(str, texts))
    # Only the API can read signed or redacted thoughts. LiteLLM uses the same key for them.
    if any("signature" in block or "data" in block for block in thoughts):
        reply["thinking_blocks"] = thoughts
    return [reply]


def _call(block: Message) -> Message:
    return {key: block.get(key) for key in ("id", "name", "input")} | {"namespace": block.get("toolset_name")}


def _results_and_words(message: Message) -> list[Message]:
    messages = []
    for are_results, blocks in groupby(blocks_of(message["content"]), lambda block: kind_of(block) == "tool_result"):
        if not are_results:
            messages.append({**message, "content": list(blocks)})
            continue
        for block in blocks:
            result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content") or ""}
            messages.append(result | {"is_error": True} if block.get("is_error") else result)
    return messages
