"""SHADOW and the baselines of its paper. Each is one function from a group of episodes to its `Credit`."""

from collections.abc import Sequence

import numpy as np

from trl_agents._utils.rounding import are_equal, tolerance
from trl_agents.credit.histories import HistoryTrie, Indices, build_trie
from trl_agents.credit.protocol import Credit, CreditSettings
from trl_agents.credit.shadow import (
    Floats,
    Separated,
    discounted_sums,
    separated_pairs,
    state_values,
    step_advantages,
    sum_over_separated,
    times_m,
)
from trl_agents.episodes import Episode

EPSILON = 1e-6
# For `shadow_plus`: the weight of the fitted value, in steps, and the factor on the episode term.
_FIT_WEIGHT = 8.0
_EPISODE_WEIGHT = 0.25


def shadow(episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    """Compute GAE on values averaged over states that look alike and behave alike, plus the episode term."""
    trie, separated = compared_states(episodes, settings)
    returns = discounted_returns(episodes, settings.gamma)
    values = state_values(trie, separated, returns, settings.dca_weight)
    episode_term = grpo(episodes, settings).episode_advantage
    return Credit(values, _gae(episodes, values, settings), episode_term, _pair_counts(trie, separated))


def shadow_plus(fitted: Floats, episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    """Compute SHADOW's credit with its values shrunk towards those `fitted` over many groups. Not in the paper."""
    trie, separated = compared_states(episodes, settings)
    returns = discounted_returns(episodes, settings.gamma)
    sums = times_m(trie, separated, settings.dca_weight, returns)
    weights = times_m(trie, separated, settings.dca_weight, np.ones_like(returns))
    values = (sums + _FIT_WEIGHT * fitted) / (weights + _FIT_WEIGHT)
    episode_term = np.multiply(_EPISODE_WEIGHT, grpo(episodes, settings).episode_advantage)
    return Credit(values, _gae(episodes, values, settings), episode_term, _pair_counts(trie, separated))


def _gae(episodes: Sequence[Episode], values: Floats, settings: CreditSettings) -> Floats:
    by_episode = np.split(values, np.cumsum(_lengths(episodes))[:-1])
    advantages = [
        step_advantages(_rewards(episode), episode_values, settings.gamma, settings.gae_lambda)
        for episode, episode_values in zip(episodes, by_episode, strict=True)
    ]
    return without_rounding_errors(np.concatenate(advantages), values)


def compared_states(episodes: Sequence[Episode], settings: CreditSettings) -> tuple[HistoryTrie, Separated]:
    """Return a group's trie of histories, and the look-alike pairs in it that are separated."""
    trie = build_trie(episodes, compare_actions=settings.separate_states)
    if not settings.separate_states:
        return trie, np.empty((0, 2), dtype=np.int64)
    return trie, separated_pairs(trie)


def gigpo(episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    """Eq. 2: compare each step's discounted return with all steps of the same observation. Add the episode term."""
    trie = build_trie(episodes, compare_actions=False)
    returns = discounted_returns(episodes, settings.gamma)
    anchors = trie.buckets[trie.step_nodes]
    values, step_term = against_peers(returns, anchors, settings)
    return Credit(values, step_term, grpo(episodes, settings).episode_advantage)


def grpo(episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    """Eq. 1: compare each episode's undiscounted return with the group's mean."""
    totals = _totals(episodes)
    return _episode_credit(np.full_like(totals, totals.mean()), episodes, settings)


def rloo(episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    """Compare each episode's undiscounted return with the others' mean. A group of one gets no advantage."""
    totals = _totals(episodes)
    others = (totals.sum() - totals) / (len(totals) - 1) if len(totals) > 1 else totals
    return _episode_credit(others, episodes, settings)


def peer_means(scores: Floats, peers: Indices) -> Floats:
    """Return, for each step, the mean score of the steps that have the same number in `peers`."""
    return np.bincount(peers, scores)[peers] / np.bincount(peers)[peers]


def without_rounding_errors(gaps: Floats, baselines: Floats) -> Floats:
    """Zero each gap that rounding explains, since dividing by a standard deviation would amplify it."""
    tolerances = np.array([tolerance(baseline) for baseline in baselines.tolist()])
    return np.where(abs(gaps) <= tolerances, 0.0, gaps)


def against_peers(scores: Floats, peers: Indices, settings: CreditSettings) -> tuple[Floats, Floats]:
    """Return the peers' mean, and each score minus that mean. Scaling divides by the sample standard deviation."""
    means = peer_means(scores, peers)
    advantages = without_rounding_errors(scores - means, means)
    if settings.scale_rewards == "group":
        degrees = np.maximum(np.bincount(peers)[peers] - 1, 1)
        advantages /= np.sqrt(np.bincount(peers, advantages**2)[peers] / degrees) + EPSILON
    return means, advantages


def _episode_credit(baselines: Floats, episodes: Sequence[Episode], settings: CreditSettings) -> Credit:
    totals = _totals(episodes)
    lengths = _lengths(episodes)
    advantages = np.zeros_like(totals) if are_equal(totals.tolist()) else totals - baselines
    if settings.scale_rewards == "group" and len(totals) > 1:
        advantages /= totals.std(ddof=1) + EPSILON
    return Credit(np.repeat(baselines, lengths), np.zeros(sum(lengths)), np.repeat(advantages, lengths))


def _pair_counts(trie: HistoryTrie, separated: Separated) -> dict[str, int]:
    visits = np.bincount(trie.step_nodes, minlength=len(trie.parents))
    alike = np.bincount(trie.buckets[trie.step_nodes])
    return {
        "lookalike_pairs": int((alike * (alike - 1) // 2).sum()),
        "separated_pairs": round(float(visits @ sum_over_separated(separated, visits)) / 2),
        "stochastic_transitions": trie.stochastic_transitions(),
    }


def _rewards(episode: Episode) -> Floats:
    return np.array([step.reward for step in episode.steps], dtype=np.float64)


def discounted_returns(episodes: Sequence[Episode], gamma: float) -> Floats:
    return np.concatenate([discounted_sums(_rewards(episode), gamma) for episode in episodes])


def _totals(episodes: Sequence[Episode]) -> Floats:
    return np.array([episode.total_reward for episode in episodes], dtype=np.float64)


def _lengths(episodes: Sequence[Episode]) -> list[int]:
    return [len(episode.steps) for episode in episodes]
