"""Links an agent's calls into a tree: each call's parent, and the messages that are new since that parent.

A call continues an earlier one whose reply, or whose last message, comes back in its own messages. Calls that continue
each other are a conversation. A new conversation follows from the call that was answered before it, as after a summary
or in a sub-agent, unless that call's conversation ran at the same time as another.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from trl_agents._utils.messages import SYSTEM_ROLES
from trl_agents.episodes import Call, Messages
from trl_agents.storage.chats.steps import observation_after, said_in

# Of the calls that have been continued already, only the latest are tried as the start of a fork.
_FORKS_TRIED = 16
# The ids that the policy gives its tool calls, which some frameworks quote in their texts.
_CALL_ID = re.compile(r"\bc\d{8}\b")


@dataclass(eq=False)
class Node:
    """A call, with the times at which it arrived and was answered. `link` sets the other attributes.

    Attributes:
        reply: None for a call that was refused.
        added: The messages that are new since the parent's reply.
        observation: The text of `added`, preceded by the system message and the tool names if those have changed.
    """

    call: Call
    reply: Mapping[str, Any] | None
    arrived: float
    answered: float
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    added: Messages = ()
    observation: str = ""

    def __post_init__(self) -> None:
        self.chat = [dict(message) for message in self.call.messages if message["role"] not in SYSTEM_ROLES]
        self.signatures = list(map(_signature, self.chat))
        self.rules = "\n".join(one["content"] for one in self.call.messages if one["role"] in SYSTEM_ROLES)
        self.tool_names = sorted(tool["function"]["name"] for tool in self.call.tools)


def link(nodes: Sequence[Node]) -> list[Node]:
    """Return the calls depth first, in an order that does not depend on which of two concurrent calls came first.

    A call's last child is the one with which the agent went on.
    """
    nodes = sorted(nodes, key=lambda node: node.arrived)
    conversations = _link_by_messages(nodes)
    _link_by_time(nodes, conversations)
    roots = [node for node in nodes if node.parent is None]
    usual_rules = min(roots, key=lambda root: (root.arrived > min(one.answered for one in roots), root.rules)).rules
    for node in nodes:
        node.observation = _with_changes(node, usual_rules)

    # For each call, when the last call that follows from it arrived and was answered.
    last_arrival = {node: node.arrived for node in nodes}
    last_answer = {node: node.answered for node in nodes}
    for node in reversed(nodes):
        if node.parent:
            last_arrival[node.parent] = max(last_arrival[node.parent], last_arrival[node])
            last_answer[node.parent] = max(last_answer[node.parent], last_answer[node])

    def in_order(siblings: list[Node]) -> list[Node]:
        def goes_on(node: Node) -> bool:
            return all(last_arrival[node] >= last_answer[other] for other in siblings if other is not node)

        return sorted(siblings, key=lambda node: (goes_on(node), node.observation, _signature(node.reply or {})))

    ordered = []
    stack = in_order(roots)[::-1]
    while stack:
        node = stack.pop()
        node.children = in_order(node.children)
        ordered.append(node)
        stack += reversed(node.children)
    return ordered


def _signature(message: Mapping[str, Any]) -> str:
    """Return a key for comparing messages. Clients echo a message with different keys, call ids and whitespace."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return json.dumps([message.get("role"), message.get("content", "").strip(), calls], sort_keys=True)


def _link_by_messages(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Link each call to the one that its messages continue, and return the conversation of each call."""
    conversations: dict[Node, list[Node]] = {}
    by_reply: dict[str, list[Node]] = defaultdict(list)
    by_last_message: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        parent, place = next(_continued_by(node, by_reply, by_last_message), (None, 0))
        if parent:
            _adopt(parent, node)
            node.added = tuple(node.chat[place + 1 :])
            node.observation = observation_after(node.chat[place], node.chat[place + 1 :])
        else:
            node.added = node.call.messages
            node.observation = said_in(node.chat)
        conversations[node] = conversations[parent] if parent else []
        conversations[node].append(node)
        if node.reply:
            by_reply[_signature(node.reply)].append(node)
            by_last_message["".join(node.signatures[-1:])].append(node)
    return conversations


def _continued_by(
    node: Node, by_reply: Mapping[str, list[Node]], by_last_message: Mapping[str, list[Node]]
) -> Iterator[tuple[Node, int]]:
    """Yield the calls that this one may continue, latest first, with the place of their reply in its chat."""
    for place in reversed(range(len(node.chat))):
        if node.chat[place]["role"] != "assistant":
            continue
        before = node.signatures[:place]
        same_reply = by_reply.get(node.signatures[place], [])
        # smolagents rewrites a reply before it sends it back.
        same_question = by_last_message.get("".join(before[-1:]), [])
        scores = {}
        for has_same_reply, candidates in ((False, same_question), (True, same_reply)):
            answered = [one for one in candidates if one.answered <= node.arrived]
            for one in [*answered[-_FORKS_TRIED:], *(one for one in answered if not one.children)]:
                shared = _common_suffix_length(one.signatures, before)
                scores[one] = (has_same_reply, shared, one.rules == node.rules, not one.children, one.answered)
        if scores:
            yield max(scores, key=scores.__getitem__), place


def _common_suffix_length(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _link_by_time(nodes: Sequence[Node], conversations: Mapping[Node, list[Node]]) -> None:
    starts = [node for node in nodes if node.parent is None]
    ends = {start: max(node.answered for node in conversations[start]) for start in starts}

    def calls_during(start: Node, other: Node) -> bool:
        if not (start.arrived < ends[other] and ends[start] > other.arrived):
            return False
        return any(node.arrived < ends[other] and node.answered > other.arrived for node in conversations[start])

    concurrent = {
        start: {one for one in starts if one is not start and calls_during(start, one) and calls_during(one, start)}
        for start in starts
    }

    def can_lead_to(earlier: Node, start: Node) -> bool:
        other = conversations[earlier][0]
        waits_for_it = ends[other] > ends[start] and other not in concurrent[start]
        return earlier.answered <= start.arrived and (waits_for_it or not concurrent[other])

    latest_first = sorted((node for node in nodes if node.reply), key=lambda node: -node.answered)
    for start in starts:
        parent = next((earlier for earlier in latest_first if can_lead_to(earlier, start)), None)
        if parent:
            _adopt(parent, start)


def _adopt(parent: Node, child: Node) -> None:
    child.parent = parent
    parent.children.append(child)


def _with_changes(node: Node, usual_rules: str) -> str:
    """Return the observation with any changed system message or tools, since a handoff changes the state."""
    parent = node.parent
    parts = []
    if node.rules != (parent.rules if parent else usual_rules):
        parts.append(node.rules)
    if parent and node.tool_names != parent.tool_names:
        parts.append(f"Tools: {', '.join(node.tool_names) or 'none'}")
    return _CALL_ID.sub("[id]", "\n".join(filter(None, [*parts, node.observation])))
