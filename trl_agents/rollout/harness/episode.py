"""Builds an episode from one run of an agent."""

from collections.abc import Sequence
from dataclasses import replace

from trl_agents._utils.images import images_in
from trl_agents.episodes import NO_PARENT, Decision, Ending, Episode, Step, terminal_ending
from trl_agents.rollout.harness.call_log import Exchange
from trl_agents.rollout.harness.linking import Node, link
from trl_agents.rollout.harness.results import AgentResult
from trl_agents.rollout.loop import Assignment


def decision_of(exchange: Exchange) -> Decision:
    decision = exchange.answer.result()
    assert isinstance(decision, Decision)
    return decision


def episode_of(
    assignment: Assignment,
    exchanges: Sequence[Exchange],
    result: AgentResult,
    *,
    cut_off: Ending | None,
    unanswered: Exchange | None,
    reward_known: bool,
) -> Episode:
    """Return the episode, with the agent's reward on its last step.

    Args:
        exchanges: The calls that were answered.
        cut_off: "step_limit" or "truncated", if a refused call ended the episode.
        unanswered: The refused call, which shows what the last step led to.
    """
    answered = {
        Node(one.call, decision_of(one).completion_message, one.arrived, one.delivered): one for one in exchanges
    }
    refused = [Node(unanswered.call, None, unanswered.arrived, unanswered.arrived)] if unanswered and cut_off else []
    nodes = [node for node in link([*answered, *refused]) if node in answered]
    places = {node: place for place, node in enumerate(nodes)}

    steps = []
    for place, node in enumerate(nodes):
        parent = places[node.parent] if node.parent else NO_PARENT
        following = node.children[-1] if node.children else None
        # As in a transcript, where the next step may be a sub-agent's.
        next_in_order = nodes[place + 1] if place + 1 < len(nodes) else following
        step = Step(
            observation=node.observation,
            actions=(),
            decision=decision_of(answered[node]),
            reward=0.0,
            terminated=False,
            truncated=False,
            next_observation=following.observation if following else "",
            next_actions=(),
            situation=answered[node].situation,
            free_form=True,
            rules=node.rules,
            tools=node.call.tools,
            messages=node.added,
            next_messages=next_in_order.added if next_in_order else (),
            parent=None if parent == place - 1 else parent,
            images=images_in(node.added),
            next_images=images_in(following.added) if following else (),
        )
        steps.append(step)
    steps[-1] = replace(steps[-1], reward=result.reward or 0.0, terminated=not cut_off, truncated=bool(cut_off))

    if result.answer is not None and not cut_off:
        steps[-1] = replace(steps[-1], next_messages=({"role": "assistant", "content": result.answer},))

    # A guardrail's call may come before the agent's own first one.
    start = [node for node in nodes if node.parent is None][-1]
    questions = [message for message in start.chat if message["role"] == "user"]
    return Episode(
        group=assignment.group,
        index=assignment.index,
        steps=tuple(steps),
        task_id=assignment.task_id,
        goal=questions[-1]["content"] if questions else "",
        goal_images=images_in(questions[-1:]),
        rules=steps[0].rules,
        success=result.success,
        score=result.score,
        ending=cut_off or terminal_ending(result.success),
        task=assignment.task,
        tools=steps[0].tools,
        reward_known=reward_known,
    )
