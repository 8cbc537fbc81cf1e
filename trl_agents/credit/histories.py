"""The trie of a group's histories, on which SHADOW's weights are computed."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trl_agents.episodes import Episode

Indices = NDArray[np.int64]

NONE = -1


@dataclass(frozen=True)
class HistoryTrie:
    """A trie whose nodes are histories H(s): states with the same observations, action sets, actions and rewards.

    The state after a truncated episode is a node without outgoing transitions. All terminated episodes end in one
    terminal state, which differs from every other state and needs no node.

    Attributes:
        step_nodes: The node at which each step was taken, episode after episode.
        parents: Each node's parent, or NONE for a first state.
        incoming_actions: The id of the action that led to each node.
        buckets: Nodes that look alike share a bucket.
        transitions: One row (node, action id, outcome id) for each distinct transition. Two outcomes are the same when
            they pay the same reward and lead to states that look alike. If some next state was not logged, each action
            has a second id, under which rewards alone are compared.
    """

    step_nodes: Indices
    parents: Indices
    incoming_actions: Indices
    buckets: Indices
    transitions: Indices

    def stochastic_transitions(self) -> int:
        """Count the (history, action) pairs with several outcomes, which a deterministic environment rules out."""
        return sum(count > 1 for count in Counter(map(tuple, self.transitions[:, :2].tolist())).values())


def build_trie(episodes: Sequence[Episode], compare_actions: bool = True) -> HistoryTrie:
    """Build a group's trie. States look alike if their observations and, with `compare_actions`, action sets match."""
    looks: dict[Hashable, int] = {}
    action_ids: dict[Hashable, int] = {}
    outcome_ids: dict[Hashable, int] = {}
    bucket_ids: dict[Hashable, int] = {}
    node_ids: dict[Hashable, int] = {}
    nodes: list[tuple[int, int, int]] = []
    transitions: dict[tuple[int, int, int], None] = {}
    step_nodes = []
    partly_unknown = any(not (episode.steps[-1].next_known or episode.steps[-1].terminated) for episode in episodes)

    def enter(parent: int, action: int, reward: float, seen: str, admissible: Sequence[str]) -> tuple[int, int]:
        look = _number(looks, (seen, frozenset(admissible)))
        node = _number(node_ids, (parent, action, reward, look))
        if node == len(nodes):
            nodes.append((parent, action, _number(bucket_ids, look if compare_actions else seen)))
        return node, look

    for episode in episodes:
        states = states_of(episode)
        last = episode.steps[-1]
        seen, admissible = states[0]
        node, _ = enter(parent=NONE, action=NONE, reward=0.0, seen=seen, admissible=admissible)
        for step, (seen, admissible) in zip(episode.steps, states[1:], strict=True):
            step_nodes.append(node)
            action = _number(action_ids, step.action)
            reward = step.own_reward
            if partly_unknown:
                transitions[node, _number(action_ids, (step.action,)), _number(outcome_ids, reward)] = None
            if step is last and not (step.next_known or step.terminated):
                break
            if step.terminated:
                child = NONE
                look = NONE
            else:
                child, look = enter(node, action, reward, seen, admissible)
            transitions[node, action, _number(outcome_ids, (reward, look))] = None
            node = child

    parents, incoming_actions, buckets = np.array(nodes, dtype=np.int64).T
    return HistoryTrie(np.array(step_nodes), parents, incoming_actions, buckets, np.array(list(transitions)))


def states_of(episode: Episode) -> list[tuple[str, tuple[str, ...]]]:
    """Return the key or observation, and the actions, of each state, including the one after the last step."""
    last = episode.steps[-1]
    states = [(step.state, step.actions) for step in episode.steps]
    return [*states, (last.next_state, last.next_actions)]


def numbered(keys: Iterable[Hashable]) -> Indices:
    """Return a number for each key, from 0 in the order of first appearance. Equal keys get the same one."""
    ids: dict[Hashable, int] = {}
    return np.array([_number(ids, key) for key in keys])


def _number(ids: dict[Hashable, int], key: Hashable) -> int:
    return ids.setdefault(key, len(ids))
