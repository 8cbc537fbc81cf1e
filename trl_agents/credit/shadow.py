"""Algorithm 1, Eq. 3 and Eq. 4 of the SHADOW paper (Liu, Lu and Yang, AAAI 2026).

The paper's DOW matrix M is K + 1 within a history class, 1 between classes that look alike and were not separated, and
0 elsewhere. So the list of separated pairs of classes says all there is to say, and M is never built.
"""

import numpy as np
from numpy.typing import NDArray

from trl_agents.credit.histories import NONE, HistoryTrie, Indices

Floats = NDArray[np.float64]


def separated_pairs(trie: HistoryTrie) -> Indices:
    """Algorithm 1 (DIS): the look-alike nodes (u, v), u < v, between which M is 0, as an array [pairs, 2].

    A pair is separated when one action had different outcomes in the two, or led to a separated pair. A pair of nodes
    has only one pair of parents, so the paper's fixed point is reached by passing each separation up the trie.
    """
    size = len(trie.parents)
    u, v = _contradictions(trie)
    found = [np.empty(0, dtype=np.int64)]
    while len(u):
        found.append(np.minimum(u, v) * size + np.maximum(u, v))
        same_action = trie.arrivals[u] == trie.arrivals[v]
        u, v = trie.parents[u], trie.parents[v]
        inherits = same_action & (u != NONE) & (u != v) & (trie.buckets[u] == trie.buckets[v])
        u, v = u[inherits], v[inherits]
    return np.stack(np.divmod(np.unique(np.concatenate(found)), size), axis=1)


def state_values(trie: HistoryTrie, separated: Indices, returns: Floats, dca_weight: float) -> Floats:
    """Eq. 3: V = (M R_gamma) / (M 1) for each step's state, with `dca_weight` as K (DCA)."""
    size = len(trie.parents)
    u, v = separated.T

    def times_m(per_step: Floats) -> Floats:
        own = np.bincount(trie.step_nodes, per_step, size)
        alike = np.bincount(trie.buckets, own)[trie.buckets]
        kept_apart = np.bincount(u, own[v], size) + np.bincount(v, own[u], size)
        return (alike - kept_apart + dca_weight * own)[trie.step_nodes]

    return times_m(returns) / times_m(np.ones_like(returns))


def step_advantages(rewards: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """Eq. 4 for one episode: the sum over k >= i of (lambda gamma)^(k - i) delta_k, with V = 0 after the last step."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    return discounted_sums(deltas, gamma * gae_lambda)


def discounted_sums(terms: Floats, factor: float) -> Floats:
    """For each i, the sum over k >= i of factor^(k - i) terms[k]. Of rewards and gamma, this is R_gamma."""
    sums = terms.tolist()
    for i in range(len(sums) - 2, -1, -1):
        sums[i] += factor * sums[i + 1]
    return np.array(sums)


def _contradictions(trie: HistoryTrie) -> tuple[Indices, Indices]:
    """The look-alike nodes in which one action had different outcomes."""
    nodes, actions, outcomes = trie.transitions.T
    trials = trie.buckets[nodes] * (actions.max() + 1) + actions
    results = trials * (outcomes.max() + 1) + outcomes
    order = np.argsort(results)
    nodes, trials, results = nodes[order], trials[order], results[order]
    # Sorted like this, a transition contradicts exactly those from the end of its result to the end of its trial.
    starts = np.searchsorted(results, results, side="right")
    counts = np.searchsorted(trials, trials, side="right") - starts
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    u, v = np.repeat(nodes, counts), nodes[np.repeat(starts, counts) + offsets]
    return u[u != v], v[u != v]
