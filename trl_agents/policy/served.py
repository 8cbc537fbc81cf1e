"""A policy whose replies come from an endpoint, which applies the chat template itself."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trl_agents._utils.tool_calls import action_of, answer_action, call_from_json
from trl_agents.episodes import Call, Chat, Decision, Messages, Situation
from trl_agents.policy.backends.endpoint import Endpoint, Reply
from trl_agents.policy.conversation import call_message, without_tokens
from trl_agents.policy.outside import decision_for
from trl_agents.policy.parsing import ActionParser, read_reply, split_thoughts
from trl_agents.policy.prompts import PromptBuilder, as_text, build_messages, source_of
from trl_agents.policy.settings import ActingSettings

_DECLINED = "The model refused to answer, which counts as a step without an action."
_CUT_OFF = (
    "A reply was cut off before its action, which counts as a step without one. Raise `max_completion_length`: a "
    "reasoning model can spend all of it on hidden thoughts."
)


def decide_by_endpoint(
    endpoint: Endpoint,
    settings: ActingSettings,
    parser: ActionParser,
    builder: PromptBuilder,
    situations: Sequence[Situation],
    seeds: Sequence[int],
) -> list[Decision]:
    options = {"temperature": settings.eval_temperature, "max_tokens": settings.max_completion_length}
    if settings.top_p < 1:
        options["top_p"] = settings.top_p
    if settings.top_k:
        options["top_k"] = settings.top_k
    waiting = dict(enumerate(situations))
    decisions = {}
    while waiting:
        chats = {i: one.call.messages if one.call else build_messages(builder, one) for i, one in waiting.items()}
        requests = [_request(chats[i], waiting[i], seeds[i]) | options for i in chats]
        replies = endpoint.complete(
            [_within_call(request, waiting[i].call) for i, request in zip(chats, requests, strict=True)]
        )
        for i, reply in zip(chats, replies, strict=True):
            asked = waiting.pop(i)
            if reply.refused and asked.call:
                decisions[i] = Decision("", well_formed=False, refusal=str(reply.problem))
            elif reply.refused and asked.history:
                # The prompt is probably too long. Only the server knows its tokenizer and its limit.
                waiting[i] = asked.without_oldest((len(asked.history) + 1) // 2)
            elif reply.text is None:
                # A lost request says nothing of the model, so it must not count as a failed task.
                problem = reply.problem or next(filter(None, (one.problem for one in replies)))
                raise ConnectionError(f"The evaluation stops, since {problem}. Run it again to go on.")
            elif asked.call:
                decisions[i] = _answer_to(asked.call, reply, asked.step)
            else:
                decision = _read(_up_to_a_stop(reply, settings.stop_strings or ()), asked, parser)
                if not decision.action and (reply.declined or reply.cut_off):
                    endpoint.warn_once(_DECLINED if reply.declined else _CUT_OFF)
                chat = Chat(tuple(without_tokens(chats[i])), asked.tools, source_of(builder))
                is_shortened = asked is not situations[i]
                decisions[i] = replace(decision, prompt=as_text(chats[i]), prompt_shortened=is_shortened, chat=chat)
    return [decisions[i] for i in range(len(situations))]


def _request(chat: Messages, situation: Situation, seed: int) -> dict[str, Any]:
    """Build an API request. The API takes a tool call's arguments as JSON text."""
    messages = without_tokens(chat)
    for message in messages:
        if message.get("tool_calls"):
            message["tool_calls"] = [_api_call(call) for call in message["tool_calls"]]
    return {"messages": messages, "seed": seed % 2**31, "tools": list(situation.tools) or None}


def _api_call(tool_call: dict[str, Any]) -> dict[str, Any]:
    call = call_from_json(tool_call)
    return {**tool_call, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}


def _within_call(request: dict[str, Any], call: Call | None) -> dict[str, Any]:
    """Add an outside agent's token limit, stop strings and tool choice to a request."""
    if call is None:
        return request
    choice: Any = "required" if call.required_tools else None
    if len(call.required_tools) == 1:
        choice = {"type": "function", "function": {"name": call.required_tools[0]}}
    most_tokens = min(call.max_tokens or request["max_tokens"], request["max_tokens"])
    return request | {"max_tokens": most_tokens, "stop": list(call.stop) or None, "tool_choice": choice}


def _answer_to(call: Call, reply: Reply, number: int) -> Decision:
    written = [json.dumps(one["function"], ensure_ascii=False) for one in reply.calls]
    completion = "\n".join(filter(None, [reply.text, *written]))
    try:
        decision = decision_for(call, list(map(call_from_json, reply.calls)), reply.text or "", "", number)
    except ValueError:
        decision = replace(decision_for(call, (), completion, "", number), well_formed=False)
    chat = Chat(call.messages, call.tools, "outside")
    return replace(decision, prompt=as_text(call.messages), completion=completion, chat=chat, cut_off=reply.cut_off)


def _up_to_a_stop(reply: Reply, stops: Sequence[str]) -> Reply:
    """Cut a reply after its first stop string. The server would omit that string, and stop inside a thought."""
    text = reply.text or ""
    answer = split_thoughts(text)[1]
    ends = [answer.index(stop) + len(stop) for stop in stops if stop in answer]
    if ends:
        return replace(reply, text=text.removesuffix(answer[min(ends) :]), cut_off=False)
    return reply


def _read(reply: Reply, situation: Situation, parser: ActionParser) -> Decision:
    text = reply.text or ""
    if situation.action_mode != "tool":
        return Decision(*read_reply(parser, text, situation, reply.cut_off), completion=text)
    completion = "\n".join(
        filter(None, [text, *(json.dumps(one["function"], ensure_ascii=False) for one in reply.calls)])
    )
    nothing = Decision("", well_formed=False, completion=completion)
    answer = split_thoughts(text)[1].strip()
    if not situation.tools:
        return Decision(answer_action(answer), completion=text, message={"role": "assistant", "content": text})
    try:
        calls = list(map(call_from_json, reply.calls))
    except ValueError:
        return nothing
    # A server without a parser for the model's calls leaves them in the text.
    if reply.cut_off or not (calls or answer) or "<tool_call>" in answer:
        return nothing
    if calls:
        return Decision(action_of(calls), completion=completion, message=call_message(calls, text, situation.step))
    return Decision(answer_action(answer), completion=completion, message={"role": "assistant", "content": text})
