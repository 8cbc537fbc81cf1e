"""A whole episode as one conversation."""

from dataclasses import replace
from typing import Any

from trl_agents._utils.tool_calls import answer_in
from trl_agents.episodes import Episode, Situation
from trl_agents.policy.conversation import calls_in, tool_prompt, without_tokens
from trl_agents.policy.prompts import default_prompt


def conversation_of(episode: Episode, is_logged_chat: bool) -> dict[str, Any]:
    """Return a row for `SFTTrainer`, whose messages are those that `history="transcript"` shows.

    Args:
        is_logged_chat: It was not played under our prompts, so nothing of those is added.
    """
    steps, last = episode.steps, episode.steps[-1]
    # In the other modes, a call stands inside the reply's tags, or is the reply.
    calls = any(calls_in(step.action, ()) or answer_in(step.action) is not None for step in steps)
    uses_tools = calls and not any("<action>" in step.decision.completion.lower() for step in steps)
    chooses = all(step.decision.completion in ("", step.action) for step in steps)
    mode = "tool" if uses_tools or is_logged_chat else "choose" if chooses else "generate"
    turns = tuple(step.turn for step in steps)
    end = Situation(
        episode.goal, last.next_observation, rules=episode.rules, action_mode=mode, is_chat=True, turns=turns
    )
    messages = tool_prompt(replace(end, tools=episode.tools)) if mode == "tool" else default_prompt(end)
    while messages[-1]["role"] != "assistant":
        messages.pop()
    return {
        "messages": without_tokens(messages),
        "tools": list(episode.tools) if uses_tools and episode.tools else None,
        "task_id": episode.task_id,
        "reward": episode.total_reward,
    }
