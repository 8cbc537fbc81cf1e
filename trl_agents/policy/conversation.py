"""Builds chat messages from an episode, for transcripts, tool calls, reward functions and export."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from trl_agents._utils.hashing import checksum
from trl_agents._utils.images import in_blocks, trl_block, with_images
from trl_agents._utils.messages import SYSTEM_ROLES, Message, as_json, in_order_of_calls
from trl_agents._utils.tool_calls import (
    NO_CALL_YET,
    TOOLS_IN_WORDS,
    ToolCall,
    action_of,
    answer_action,
    answer_in,
    read_calls,
    split_results,
)
from trl_agents.episodes import Decision, Episode, Messages, Situation, TimeStep, Tools, Turn, with_marks

State = Situation | TimeStep | Turn
# An assistant message with this key goes into the prompt as exactly those token ids. If the value is None, the
# message is encoded as the model would have written it.
TOKENS = "sampled token ids"
# A JSON answer may also have a "name", so a call is recognized by its arguments.
_JSON_CALL = re.compile(r'[{\[].*"(arguments|parameters|args|input)"\s*:', re.DOTALL)
# Mistral's templates insist on nine letters or digits.
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_NO_ACTION = "Your reply had no action that could be read."


def as_turns(situation: Situation, system: str, describe: Callable[[State], str]) -> list[Message]:
    """Return a transcript in which each prompt extends the previous one. `describe` writes a state's user message."""
    states: list[State] = [*situation.turns, situation]
    messages = _opening(situation.goal and f"Goal: {situation.goal}", system, describe(states[0]))
    for turn, after in zip(situation.turns, states[1:], strict=True):
        messages.append({"role": "assistant", "content": turn.reply or turn.action, TOKENS: turn.tokens})
        is_answered = turn.action or turn.is_from_outside
        messages.append({"role": "user", "content": describe(after) if is_answered else _NO_ACTION})
    return messages


def tool_prompt(situation: Situation) -> list[Message]:
    """Return the environment's and the model's messages in order. The chat template renders the tools."""
    messages = _tool_opening(situation)
    first_number = max(situation.step - len(situation.turns), 0)
    states: list[State] = [*situation.turns, situation]
    for number, (turn, after) in enumerate(zip(situation.turns, states[1:], strict=True), first_number):
        reply = reply_message(turn, situation.tools, number)
        messages.append({**reply, TOKENS: turn.tokens})
        messages += _messages_after(turn, reply, after)
    return with_matched_calls(messages)


def prompt_and_completion(episode: Episode) -> tuple[list[Message], list[Message]]:
    """Return an episode as TRL's reward functions get it: the task's messages, and all that followed those.

    The completion ends with the last reply, or with the results of its calls.
    """
    steps = episode.steps
    first = steps[0]
    prompt = first.messages or (first.decision.chat.messages if first.decision.chat else ())
    completion: list[Mapping[str, Any]] = []
    for number, step in enumerate(steps):
        reply = step.decision.completion_message
        if not (step.decision.message or step.decision.completion):
            reply = reply_message(step.turn, step.tools, number)
        completion.append(reply)
        has_other_answer = step.returned_answer not in (None, reply["content"])
        if number < len(steps) - 1 or reply.get("tool_calls") or has_other_answer:
            completion += _messages_after(
                step.turn,
                reply,
                TimeStep(with_marks(step.next_observation, step.next_images), messages=step.next_messages),
            )
    prompt = prompt or _opening(episode.goal, episode.rules, first.turn.observation)
    images = [*episode.goal_images, *(image for step in steps for image in (*step.images, *step.next_images))]

    def in_trls_form(messages: Messages) -> list[Message]:
        chat = [one if one["role"] == "assistant" or not images else with_images(one, images) for one in messages]
        return [in_blocks(message, trl_block) for message in copy.deepcopy(chat)]

    return in_trls_form(prompt), in_trls_form(completion)


def calls_in(action: str, tools: Tools) -> list[ToolCall]:
    """Return an action's tool calls, with all arguments named. An answer or a word that is no tool has none."""
    functions = [tool.get("function", tool) for tool in tools]
    known = {function["name"]: function.get("parameters") or {} for function in functions}
    with suppress(ValueError):
        calls = read_calls(action)
        if _JSON_CALL.match(action) or all(call.name in known for call in calls):
            names = [known.get(call.name, {}).get("properties", ()) for call in calls]
            return [
                ToolCall(call.name, {**dict(zip(own, call.positional, strict=False)), **call.arguments})
                for call, own in zip(calls, names, strict=True)
            ]
    return []


def reply_message(turn: Turn, tools: Tools, number: int) -> Mapping[str, Any]:
    """Return a turn's message in "tool". For an expert or another action mode, it is built from the action."""
    if turn.message:
        return turn.message
    calls = calls_in(turn.action, tools)
    if calls:
        return call_message(calls, turn.remark, number)
    answer = answer_in(turn.action)
    return {"role": "assistant", "content": (turn.reply or turn.action) if answer is None else turn.remark + answer}


def call_message(calls: Sequence[ToolCall], text: str = "", number: int = 0) -> Message:
    made = [
        {"id": _id(number, place), "type": "function", "function": {"name": one.name, "arguments": {**one.arguments}}}
        for place, one in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "tool_calls": made}


def tool_decision(calls: Sequence[ToolCall], text: str, thought: str, number: int) -> Decision:
    """Return the action and the message for a parsed reply. Without calls, its text is the answer."""
    message: Message = call_message(calls, text, number) if calls else {"role": "assistant", "content": text}
    if thought.strip():
        message["reasoning_content"] = thought
    action = action_of(calls) if calls else answer_action(text.strip())
    # An escape such as \ud800 in a call gives text that no tokenizer takes.
    return Decision(action, message=json.loads(as_json(message)))


def result_messages(calls: Sequence[ToolCall], observation: str) -> list[Message]:
    return _results(call_message(calls)["tool_calls"], observation)


def with_matched_calls(messages: Messages) -> list[Message]:
    """Normalize a chat for any template. Most templates render no ids, so results are put in call order."""
    chat: list[Message] = []
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        if not message.get("tool_calls"):
            chat.append({**message, "role": "system" if message["role"] in SYSTEM_ROLES else message["role"]})
            continue
        start = place
        while place < len(messages) and messages[place]["role"] == "tool":
            place += 1
        calls = [{**call, "id": _usable_id(call, number)} for number, call in enumerate(message["tool_calls"])]
        chat.append({**message, "tool_calls": calls})
        for number, result in enumerate(in_order_of_calls(message["tool_calls"], messages[start:place])):
            call = calls[min(number, len(calls) - 1)]
            chat.append({**result, "name": call["function"]["name"], "tool_call_id": call["id"]})
    return chat


def without_tokens(messages: Messages) -> list[Message]:
    chat = list(map(dict, messages))
    for message in chat:
        message.pop(TOKENS, None)
    return chat


def _opening(goal: str, system: str, seen: str) -> list[Message]:
    asked = {"role": "user", "content": "\n".join(filter(None, [goal, seen]))}
    return [{"role": "system", "content": system}, asked] if system else [asked]


def _tool_opening(situation: Situation) -> list[Message]:
    state = situation.turns[0] if situation.turns else situation
    system = situation.rules.partition(TOOLS_IN_WORDS)[0].strip()
    seen = "" if state.observation == NO_CALL_YET else state.observation
    if not situation.opening:
        return _opening(situation.goal, system, seen)
    messages = list(map(dict, situation.opening))
    if system and not any(message["role"] in SYSTEM_ROLES for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    # A history window begins with a later state, whose tool call is not in the window.
    if seen and tuple(state.messages[-1:]) != tuple(situation.opening[-1:]):
        messages[-1]["content"] += f"\n{seen}"
    return messages


def _messages_after(turn: Turn, reply: Mapping[str, Any], after: State) -> list[Message]:
    if after.messages or turn.is_from_outside:
        return list(map(dict, after.messages))
    if reply.get("tool_calls"):
        return _results(reply["tool_calls"], after.observation)
    return [{"role": "user", "content": after.observation if turn.action else _NO_ACTION}]


def _results(calls: Sequence[Mapping[str, Any]], observation: str) -> list[Message]:
    return [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": _usable_id(call, place), "content": result}
        for place, (call, result) in enumerate(zip(calls, split_results(observation, len(calls)), strict=True))
    ]


def _id(turn: int, place: int) -> str:
    return f"c{turn:05d}{place:03d}"


def _usable_id(call: Mapping[str, Any], place: int) -> str:
    own = str(call.get("id"))
    return own if _CALL_ID.fullmatch(own) else checksum([own, str(place)])[:9]
