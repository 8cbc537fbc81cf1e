"""Algorithm 1, Eq. 3 and Eq. 4 of the SHADOW paper (Liu, Lu and Yang, AAAI 2026).

A history class holds the steps that have the same history. Two classes look alike if they have the same observation
and admissible actions. The paper's weight matrix M ("DOW") is K + 1 within a class, 1 between classes that look alike
and were not separated, and 0 elsewhere. The separated pairs of classes therefore determine M, so M is never built.
Algorithm 1, which separates classes that behave differently, is the paper's DIS. The extra weight K is its DCA.
"""

import numpy as np
from numpy.typing import NDArray

from trl_agents.credit.histories import NONE, HistoryTrie, Indices
from trl_agents.credit.large_groups import MOST_LOOKALIKE_PAIRS, SeparatedRows, lookalike_pairs

Floats = NDArray[np.float64]
Separated = Indices | SeparatedRows

# Limits on the pairs to list: the first if bitsets can be used instead, the second if the group is too large for them.
_FEW_PAIRS = 1_000_000
_MOST_PAIRS = 20_000_000


def separated_pairs(trie: HistoryTrie) -> Separated:
    """Algorithm 1 (DIS): return the look-alike nodes (u, v), u < v, between which M is 0, as an array [pairs, 2].

    A pair is separated when one action had different outcomes in the two, or led to a separated pair. A pair of nodes
    has only one pair of parents, so the paper's fixed point is reached by passing each separation up the trie.
    If there are too many pairs to list, the result is a bitset for each node.
    """
    size = len(trie.parents)
    fits_bitsets = lookalike_pairs(trie) <= MOST_LOOKALIKE_PAIRS
    pair_budget = _FEW_PAIRS if fits_bitsets else _MOST_PAIRS
    u, v, pair_budget = _contradictions(trie, pair_budget)
    found = [np.empty(0, dtype=np.int64)]
    while len(u) and pair_budget >= 0:
        found.append(np.minimum(u, v) * size + np.maximum(u, v))
        same_action = trie.incoming_actions[u] == trie.incoming_actions[v]
        u = trie.parents[u]
        v = trie.parents[v]
        inherits = same_action & (u != NONE) & (u != v) & (trie.buckets[u] == trie.buckets[v])
        u = u[inherits]
        v = v[inherits]
        pair_budget -= inherits.sum()
    if pair_budget < 0 and not fits_bitsets:
        raise ValueError(
            f"A group has {np.bincount(trie.buckets).max():,} histories that look alike and behave differently. "
            "SHADOW can compare about 32,000. Use smaller groups, or `separate_states=False`."
        )
    if pair_budget < 0:
        return SeparatedRows(trie)
    return np.stack(np.divmod(np.unique(np.concatenate(found)), size), axis=1)


def state_values(trie: HistoryTrie, separated: Separated, returns: Floats, dca_weight: float) -> Floats:
    """Eq. 3: V = (M R_gamma) / (M 1) for each step's state, with `dca_weight` as K (DCA)."""
    return times_m(trie, separated, dca_weight, returns) / times_m(trie, separated, dca_weight, np.ones_like(returns))


def times_m(trie: HistoryTrie, separated: Separated, dca_weight: float, per_step: Floats) -> Floats:
    """Return the product of M and a vector with one entry for each step."""
    own = np.bincount(trie.step_nodes, per_step, len(trie.parents))
    alike = np.bincount(trie.buckets, own)[trie.buckets]
    return (alike - sum_over_separated(separated, own) + dca_weight * own)[trie.step_nodes]


def sum_over_separated(separated: Separated, of_nodes: NDArray) -> Floats:
    """Return, for each node, the sum of `of_nodes` over the nodes that it is separated from."""
    if isinstance(separated, SeparatedRows):
        return separated.sums(of_nodes)
    u, v = separated.T
    size = len(of_nodes)
    return np.add(np.bincount(u, of_nodes[v], size), np.bincount(v, of_nodes[u], size), dtype=float)


def step_advantages(rewards: Floats, values: Floats, gamma: float, gae_lambda: float) -> Floats:
    """Eq. 4 for one episode: the sum over k >= i of (lambda gamma)^(k - i) delta_k, with V = 0 after the last step."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    return discounted_sums(deltas, gamma * gae_lambda)


def discounted_sums(terms: Floats, factor: float) -> Floats:
    """Return, for each i, the sum over k >= i of factor^(k - i) terms[k]. For rewards and gamma, this is R_gamma."""
    sums = terms.tolist()
    for i in range(len(sums) - 2, -1, -1):
        sums[i] += factor * sums[i + 1]
    return np.array(sums)


def _contradictions(trie: HistoryTrie, pair_budget: int) -> tuple[Indices, Indices, int]:
    """Return the pairs of look-alike nodes in which one action had different outcomes, and the remaining budget.

    If there are more than `pair_budget`, no pairs are returned and the remainder is negative.
    """
    nodes, actions, outcomes = trie.transitions.T
    trials = trie.buckets[nodes] * (actions.max() + 1) + actions
    results = trials * (outcomes.max() + 1) + outcomes
    order = np.argsort(results)
    nodes = nodes[order]
    trials = trials[order]
    results = results[order]
    # In this order, a transition contradicts the later rows with the same state and action but another outcome.
    starts = np.searchsorted(results, results, side="right")
    counts = np.searchsorted(trials, trials, side="right") - starts
    pair_budget -= counts.sum()
    if pair_budget < 0:
        return nodes[:0], nodes[:0], pair_budget
    offsets = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    u = np.repeat(nodes, counts)
    v = nodes[np.repeat(starts, counts) + offsets]
    return u[u != v], v[u != v], pair_budget
