"""An episode so far as the turns of a chat: for transcripts, for tool calls, and for export."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from trl_agents._utils.tool_calls import NO_CALL_YET, TOOLS_IN_WORDS, ToolCall, answer_in, read_calls, split_results
from trl_agents.episodes import Situation, Tools, Turn

Message = dict[str, Any]
# An assistant's message that has this key is put into the prompt as those very tokens, or, if it holds None, as the
# tokens that the model would have written for it.
TOKENS = "tokens"
# An answer may well be JSON with a "name".
_JSON_CALL = re.compile(r'[{\[].*"(arguments|parameters|args|input)"\s*:', re.DOTALL)
_NO_ACTION = "Your reply had no action that could be read."


def as_turns(situation: Situation, system: str, describe: Callable[[Situation | Turn], str]) -> list[Message]:
    """Each prompt begins with the one before it. `describe` gives the user's message for a state."""
    states: list[Situation | Turn] = [*situation.turns, situation]
    uses_tools, goal = situation.action_mode == "tool", situation.goal
    first = "\n".join(filter(None, [goal if uses_tools else goal and f"Goal: {goal}", describe(states[0])]))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": first})
    for number, (turn, after) in enumerate(zip(situation.turns, states[1:], strict=True)):
        calls = calls_in(turn.action, situation.tools) if uses_tools else []
        messages.append({**reply_message(turn, calls, number, uses_tools), TOKENS: turn.tokens})
        if calls:
            messages += result_messages(calls, after.observation, number)
        else:
            messages.append({"role": "user", "content": describe(after) if turn.action else _NO_ACTION})
    return messages


def tool_prompt(situation: Situation) -> list[Message]:
    """The tools themselves are the chat template's to show."""
    rules = situation.rules.partition(TOOLS_IN_WORDS)[0]
    return as_turns(situation, rules.strip(), lambda state: state.observation * (state.observation != NO_CALL_YET))


def calls_in(action: str, tools: Tools) -> list[ToolCall]:
    """With all arguments by name. An answer has none, and nor has a word that is no tool."""
    known = {(function := tool.get("function", tool))["name"]: function.get("parameters") or {} for tool in tools}
    with suppress(ValueError):
        calls = read_calls(action)
        if _JSON_CALL.match(action) or all(call.name in known for call in calls):
            names = [known.get(call.name, {}).get("properties", ()) for call in calls]
            return [
                ToolCall(call.name, {**dict(zip(own, call.positional, strict=False)), **call.arguments})
                for call, own in zip(calls, names, strict=True)
            ]
    return []


def reply_message(turn: Turn, calls: Sequence[ToolCall], number: int, uses_tools: bool) -> Message:
    if calls:
        return call_message(calls, turn.remark, number)
    answer = answer_in(turn.action) if uses_tools else None
    return {"role": "assistant", "content": (turn.reply or turn.action) if answer is None else turn.remark + answer}


def call_message(calls: Sequence[ToolCall], text: str = "", number: int = 0) -> Message:
    made = [
        {"id": _id(number, place), "type": "function", "function": {"name": one.name, "arguments": {**one.arguments}}}
        for place, one in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": made}


def result_messages(calls: Sequence[ToolCall], observation: str, number: int = 0) -> list[Message]:
    return [
        {"role": "tool", "name": call.name, "tool_call_id": _id(number, place), "content": result}
        for place, (call, result) in enumerate(zip(calls, split_results(observation, len(calls)), strict=True))
    ]


def without_tokens(messages: Sequence[Any]) -> list[Message]:
    return [{name: value for name, value in message.items() if name != TOKENS} for message in messages]


def _id(turn: int, place: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"c{turn:05d}{place:03d}"
