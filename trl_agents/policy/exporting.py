"""Exports an episode as conversations for supervised fine-tuning."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trl_agents._utils.images import in_blocks, openai_block
from trl_agents._utils.tool_calls import answer_in
from trl_agents.episodes import Chat, Episode, Messages, Step
from trl_agents.policy.conversation import calls_in, reply_message, without_tokens
from trl_agents.policy.prompts import build_messages, default_prompt


def conversations_of(episode: Episode, is_foreign: bool) -> list[dict[str, Any]]:
    """Return rows for `SFTTrainer`. A new row starts wherever a prompt does not extend the previous step's chat.

    Args:
        is_foreign: Whether the episode was played without this library's prompts. If so, none of their text is added.
    """
    is_recorded = any(step.decision.chat and step.decision.chat.source != "prompt_style" for step in episode.steps)
    chats = _recorded(episode.steps) if is_recorded else _transcripts(episode, is_foreign)
    rows: list[dict[str, Any]] = []
    messages: list[Mapping[str, Any]] = []
    last: Chat | None = None
    for chat in chats:
        known = len(last.messages) if last else 0
        if last and chat.tools == last.tools and chat.messages[:known] == last.messages:
            messages += chat.messages[known:]
        else:
            messages = _with_only_the_last_reply(chat.messages) if rows else list(chat.messages)
            tools = list(chat.tools) or None
            rows.append({"messages": messages, "tools": tools, "task_id": episode.task_id})
        last = chat
    if episode.steps[-1].decision.is_from_outside:
        messages += episode.steps[-1].next_messages
    for row in rows:
        row["messages"] = [in_blocks(message, openai_block) for message in row["messages"]]
    return [row | {"reward": episode.total_reward if episode.reward_known else None} for row in rows]


def _recorded(steps: Sequence[Step]) -> Iterator[Chat]:
    """Yield each step's recorded messages, followed by its reply."""
    for step in steps:
        chat = step.decision.chat
        if chat:
            yield chat._replace(messages=(*chat.messages, step.decision.completion_message))


def _transcripts(episode: Episode, is_foreign: bool) -> Iterator[Chat]:
    """Yield `history="transcript"` chats up to the first and the last reply under each set of rules and tools."""
    steps = episode.steps
    mode = "tool" if is_foreign else _action_mode(steps)
    held = [(step.rules, step.tools) for step in steps]
    for number, situation in enumerate(episode.situations(0, mode, "transcript")):
        if number and number + 1 < len(steps) and held[number - 1] == held[number] == held[number + 1]:
            continue
        turn = steps[number].turn
        reply: Mapping[str, Any] = {"role": "assistant", "content": turn.reply or turn.action}
        if mode == "tool":
            reply = reply_message(turn, situation.tools, number)
        messages = (*without_tokens(build_messages(default_prompt, replace(situation, is_chat=True))), reply)
        yield Chat(messages, situation.tools, "prompt_style")


def _action_mode(steps: Sequence[Step]) -> str:
    """Infer the action mode, which is not stored.

    In "generate" and "choose", a tool call is inside the reply's tags, or is the whole reply.
    """
    if any(step.decision.message or (step.decision.chat and step.decision.chat.tools) for step in steps):
        return "tool"
    has_calls = any(calls_in(step.action, ()) or answer_in(step.action) is not None for step in steps)
    is_recorded = any(step.decision.chat for step in steps)
    if has_calls and not is_recorded and not any("<action>" in step.decision.completion.lower() for step in steps):
        return "tool"
    return "choose" if all(step.decision.completion in ("", step.action) for step in steps) else "generate"


def _with_only_the_last_reply(messages: Messages) -> list[Mapping[str, Any]]:
    """Mask all replies but the last, since the earlier ones were written for another prompt."""
    earlier = [{**one, "weight": 0} if one["role"] == "assistant" else one for one in messages[:-1]]
    return [*earlier, messages[-1]]
