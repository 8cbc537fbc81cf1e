"""Algorithm 1 for a group with too many separated pairs to list. It stores a bitset for each node instead."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from trl_agents.credit.histories import NONE, HistoryTrie, Indices

# That is 128 MB of bits, or about 32,000 histories that all look alike.
MOST_LOOKALIKE_PAIRS = 2**30


def lookalike_pairs(trie: HistoryTrie) -> int:
    return int((np.bincount(trie.buckets) ** 2).sum())


class SeparatedRows:
    """Stores, for each node, a bitset of the nodes in its bucket that it is separated from."""

    def __init__(self, trie: HistoryTrie) -> None:
        self._buckets = trie.buckets
        self._members = _grouped(np.arange(len(trie.buckets)), trie.buckets)
        places = np.empty_like(trie.buckets)
        for members in self._members.values():
            places[members] = np.arange(len(members))

        nodes, actions, outcomes = trie.transitions.T
        trials = trie.buckets[nodes] * (actions.max() + 1) + actions
        tried = {
            key: (places[nodes[rows]], outcomes[rows]) for key, rows in _grouped(np.arange(len(nodes)), trials).items()
        }
        # Cousins are look-alike nodes that were reached by the same action from look-alike parents.
        children = np.flatnonzero(trie.parents != NONE)
        ways = np.stack([trie.buckets, trie.incoming_actions, trie.buckets[trie.parents]], axis=1)
        ways = np.unique(ways, axis=0, return_inverse=True)[1].ravel()
        cousins = {
            key: (places[some], places[trie.parents[some]]) for key, some in _grouped(children, ways[children]).items()
        }

        leaving = _grouped(np.arange(len(nodes)), nodes)
        children_of = _grouped(children, trie.parents[children])
        self._rows: dict[int, NDArray[np.uint8]] = {}
        # A child has a higher number than its parent, so its row is ready first.
        for node in reversed(range(len(places))):
            row = np.zeros(len(self._members[trie.buckets[node]]), dtype=bool)
            for transition in leaving.get(node, ()):
                where, results = tried[trials[transition]]
                row[where[results != outcomes[transition]]] = True
            for child in children_of.get(node, ()):
                where, parents = cousins[ways[child]]
                row[parents[np.unpackbits(self._rows[child]).view(bool)[where]]] = True
            row[places[node]] = False
            self._rows[node] = np.packbits(row)

    def sums(self, of_nodes: NDArray) -> NDArray[np.float64]:
        """Return, for each node, the sum of `of_nodes` over the nodes that it is separated from."""
        sums = np.zeros(len(of_nodes))
        for members in self._members.values():
            values = of_nodes[members].astype(np.float64)
            for node in members.tolist():
                sums[node] = np.unpackbits(self._rows[node], count=len(members)) @ values
        return sums


def _grouped(items: Indices, keys: Indices) -> dict[int, Indices]:
    groups = defaultdict(list)
    for item, key in zip(items.tolist(), keys.tolist(), strict=True):
        groups[key].append(item)
    return {key: np.array(some) for key, some in groups.items()}
