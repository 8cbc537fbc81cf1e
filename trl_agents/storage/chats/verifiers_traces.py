"""verifiers' `traces.jsonl`: a trace is a tree of messages, which branches where the agent rewrote its history."""

from collections.abc import Mapping, Sequence
from typing import Any

from trl_agents.storage.chats.messages import as_object

_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "compaction_failed")


def traces_in(episode: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return a row for each agent's trace, or None for another format."""
    if not (isinstance(episode.get("traces"), list) and "env" in episode and "task" in episode):
        return None
    return [{"nodes": []} | as_object(trace) for trace in episode["traces"]] or [{"messages": []}]


def branches_of(trace: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Return a row for each path from a root to a leaf. A reply is masked unless verifiers would train on it."""
    if not (isinstance(trace.get("nodes"), list) and "agent" in trace):
        return None
    nodes = list(map(as_object, trace["nodes"]))
    for number, node in enumerate(nodes):
        if "parent" in node and node["parent"] not in range(number):
            raise ValueError(f"node {number}: its `parent` is {node['parent']!r:.40}, which is no earlier node.")
    columns = _columns(trace)
    unseen = {number for number, node in enumerate(nodes) if node.get("sampled")}
    is_trainable = as_object(trace["agent"]).get("trainable", True)
    untrained = _rejected_summaries(nodes)
    parents = {node.get("parent") for node in nodes}
    branches = []
    for leaf in (number for number in range(len(nodes)) if number not in parents):
        path = [leaf]
        while "parent" in nodes[path[-1]]:
            path.append(nodes[path[-1]]["parent"])
        path.reverse()
        if not unseen.isdisjoint(path):
            learnt = unseen if is_trainable and leaf not in untrained else set()
            messages = [_message(nodes[number], is_learnt=number in learnt) for number in path]
            branches.append(
                columns | {"messages": messages, "tools": nodes[path[0]].get("tools") or trace.get("tools")}
            )
        unseen.difference_update(path)
    return branches or [{"messages": []}]


def _rejected_summaries(nodes: Sequence[Mapping[str, Any]]) -> set[int]:
    """Return the nodes of compaction attempts that the agent did not continue from."""
    links = [
        (number, as_object(link)) for number, node in enumerate(nodes) for link in node.get("semantic_parents", ())
    ]
    attempts = {number for number, link in links if link.get("type") == "compaction_attempt"}
    return attempts - {link.get("node") for _, link in links if link.get("type") == "compaction"}


def _message(node: Mapping[str, Any], is_learnt: bool) -> dict[str, Any]:
    message = {"content": ""} | as_object(node.get("message"))
    return message | {"weight": 0} if message.get("role") == "assistant" and not is_learnt else message


def _columns(trace: Mapping[str, Any]) -> dict[str, Any]:
    task = as_object(trace.get("task") or {})
    rewards = [as_object(reward) for reward in as_object(trace.get("rewards") or {}).values()]
    values = [(reward.get("score"), reward.get("weight", 1.0)) for reward in rewards]
    if not all(isinstance(number, int | float) for pair in values for number in pair):
        raise ValueError(f"`rewards` is {trace['rewards']!r:.80}, but each must have a number as `score`.")
    columns = {key: value for key, value in trace.items() if key not in ("nodes", "calls", "tools")}
    columns["task_id"] = task.get("key") or task.get("hash")
    if columns["task_id"] is not None:
        # A judge's trace is not to be compared with a solver's.
        columns["group"] = f"{columns['task_id']}/{as_object(trace['agent']).get('name', 'agent')}"
    columns["reward"] = sum(score * weight for score, weight in values) if values else None
    answered = [call for call in map(as_object, trace.get("calls") or ()) if "error" not in call]
    is_cut_off = bool(answered) and answered[-1].get("finish_reason") == "length"
    columns["truncated"] = is_cut_off or trace.get("stop_condition") in _LIMITS
    return columns
