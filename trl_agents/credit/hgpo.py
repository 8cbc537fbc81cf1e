"""HGPO: Hierarchy-of-Groups Policy Optimization (arXiv 2602.22817)."""

from collections.abc import Sequence

import numpy as np

from trl_agents._utils.checks import check_count, check_range
from trl_agents.credit.histories import numbered, states_of
from trl_agents.credit.methods import EPSILON, discounted_returns, peer_means, without_rounding_errors
from trl_agents.credit.protocol import Credit, CreditSettings
from trl_agents.episodes import Episode

# The authors test for an exact 0 in float32, where rounding can give identical episodes an advantage.
_TIE = 1e-9


def hgpo(
    episodes: Sequence[Episode], settings: CreditSettings, history_window: int = 2, weight_exponent: float = 1.0
) -> Credit:
    """Compare a step's return with the steps that share its last 1, 2, … states, and weigh longer matches more."""
    check_count("history_window", history_window, least=0)
    check_range("weight_exponent", weight_exponent, low=-100, high=100)
    returns = discounted_returns(episodes, settings.gamma)
    paths = [tuple(state for state, _ in states_of(episode)) for episode in episodes]
    steps = [(path, t) for path in paths for t in range(len(path) - 1)]
    times = np.array([t for _, t in steps])

    total = np.zeros_like(returns)
    weights = np.zeros_like(returns)
    for level in range(min(history_window, times.max()) + 1):
        peers = numbered(path[max(t - level, 0) : t + 1] for path, t in steps)
        gaps = without_rounding_errors(returns - peer_means(returns, peers), returns)
        weight = (level + 2.0) ** weight_exponent * ((times >= level) & (abs(gaps) >= _TIE))
        if level == 0:
            values = returns - gaps
        if settings.scale_rewards == "group":
            gaps /= np.sqrt(peer_means(gaps**2, peers)) + EPSILON
        total += weight * gaps
        weights += weight
    return Credit(values, total / (weights + EPSILON), np.zeros_like(returns))
