"""Handles an outside agent's call: the reply's forced opening, its stop conditions and the resulting message."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from trl_agents._utils.tool_calls import ToolCall
from trl_agents.episodes import Call, Decision, Response, TokenIds
from trl_agents.policy.conversation import call_message, tool_decision
from trl_agents.policy.parsing import split_thoughts

if TYPE_CHECKING:
    from trl_agents.models.sampling import EndTest
    from trl_agents.policy.chat import ChatFormat


def forced_opening(chat: "ChatFormat", call: Call) -> TokenIds:
    """Return the tokens with which every call of a required tool begins. They end the prompt, and are not sampled."""
    trials = [ToolCall(name, arguments) for name in call.required_tools for arguments in ({}, {"a": 1})]
    replies = [chat.encode_message(call_message([trial]), call.tools) for trial in trials]
    agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*replies, strict=False))
    return tuple(tokens[0] for tokens in agreed)


def stop_test(chat: "ChatFormat", stops: Sequence[str]) -> "EndTest":
    """Return a test of whether a reply's last token completes a stop string outside of a thought."""
    # No token is shorter than a byte.
    reach = max((len(stop.encode()) for stop in stops), default=0) + 1

    def reaches_a_stop(tokens: Sequence[int]) -> bool:
        if not (stops and any(stop in chat.decode_reply(tokens[-reach:]) for stop in stops)):
            return False
        _, answer = split_thoughts(chat.with_think_tags(chat.decode_reply(tokens)))
        return any(stop in answer for stop in stops)

    return reaches_a_stop


def end_test(chat: "ChatFormat", call: Call) -> "EndTest":
    """Return a test of whether the call's own `max_tokens` or `stop` ends a reply."""
    reaches_a_stop = stop_test(chat, call.stop)
    return lambda tokens: len(tokens) == call.max_tokens or reaches_a_stop(tokens)


def read_response(chat: "ChatFormat", call: Call, prompt: str, response: Response, number: int) -> Decision:
    """Return the decision for a sampled reply. `number` counts the episode's calls, and gives tool calls their ids."""
    response = _within_limits(response, end_test(chat, call))
    (tokens,) = response.query.replies
    is_stopped = stop_test(chat, call.stop)(tokens)
    is_cut_off = not (is_stopped or tokens[-1] in chat.stop_ids)
    written = (*forced_opening(chat, call), *tokens)
    # After a tool's result, some templates go on with the model's turn, and open no new thought.
    prompt = prompt.removesuffix(chat.tokenizer.decode(written[: -len(tokens)]))
    opening = chat.reasoning.opening if prompt.endswith(chat.reasoning.opening) else ""

    reply = chat.decode_reply(written)
    thought, text = split_thoughts(chat.reasoning.as_think_tags(opening + reply))
    if is_stopped:
        end = min((text.index(stop) for stop in call.stop if stop in text), default=len(text))
        reply = reply.removesuffix(text[end:])
        text = text[:end]
    if chat.reasoning.known or thought:
        text = text.lstrip().removeprefix(chat.reasoning.answer_prefix.strip()).lstrip()

    calls: list[ToolCall] = []
    # A reply that reaches the agent's own `max_tokens` is what the agent asked for.
    well_formed = not is_cut_off or len(tokens) == call.max_tokens
    if call.tools:
        whole = reply if is_stopped else chat.decode_reply(written, with_ending=bool(chat.tools.stop))
        try:
            calls, text, thought = chat.tools.read(whole, opening, call.tools)
        except ValueError:
            well_formed = False
    decision = decision_for(call, calls, text, thought, number)
    return replace(
        decision,
        well_formed=well_formed and decision.well_formed,
        cut_off=is_cut_off,
        completion=chat.decode_reply(written),
        response=response,
    )


def decision_for(call: Call, calls: Sequence[ToolCall], text: str, thought: str, number: int) -> Decision:
    """Return the message for the agent, and the action that credit compares."""
    calls = calls if call.allows_several_calls else calls[:1]
    has_content = bool(calls or (text.strip() and not call.required_tools))
    return replace(tool_decision(calls, text, thought, number), well_formed=has_content)


def _within_limits(response: Response, ends: "EndTest") -> Response:
    """Drop the tokens that a batch sampler generated past the call's limits."""
    (tokens,) = response.query.replies
    length = next((count for count in range(1, len(tokens)) if ends(tokens[:count])), len(tokens))
    query = replace(response.query, replies=(tokens[:length],))
    return replace(response, query=query, logps=response.logps[:length])
