"""GraphGPO (arXiv 2605.26684) and CRBC (arXiv 2609.35082), which merge a group's episodes into one graph of states."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.csgraph import shortest_path
from scipy.sparse.linalg import spsolve

from trl_agents._utils.checks import check_range
from trl_agents._utils.rounding import reaches
from trl_agents.credit.histories import Indices, numbered, states_of
from trl_agents.credit.methods import against_peers, grpo, peer_means
from trl_agents.credit.protocol import Credit, CreditSettings
from trl_agents.episodes import Episode

# The two terminal nodes, which are not observed states.
_GOAL = 0
_FAILURE = 1
_GOAL_SCORE = 10.0


def graphgpo(episodes: Sequence[Episode], settings: CreditSettings, distance_decay: float = 0.1) -> Credit:
    """Score each step by its next state's distance to a win, relative to the other steps from the same state.

    The episode term is GRPO's.
    """
    check_range("distance_decay", distance_decay, high=1)
    sources, targets, size = _edges(episodes, lambda episode: _GOAL if _has_gained(episode) else None)
    backwards = csr_array((np.ones(len(sources)), (targets, sources)), shape=(size, size))
    distances = shortest_path(backwards, unweighted=True, indices=_GOAL)
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    scores = _GOAL_SCORE * distance_decay ** distances[targets]
    values, step_term = against_peers(scores, sources, settings)
    return Credit(values, step_term, grpo(episodes, settings).episode_advantage)


def crbc(episodes: Sequence[Episode], settings: CreditSettings, least_deviation: float = 0.1) -> Credit:
    """Solve the Bellman equation of the group's own transitions for success, and take Q - V. Add the episode term."""
    check_range("least_deviation", least_deviation, low=1e-9)
    sources, targets, size = _edges(episodes, lambda episode: _GOAL if _succeeded(episode) else _FAILURE)
    moves = csr_array((1 / np.bincount(sources)[sources], (sources, targets)), shape=(size, size))
    # Every episode ends at the goal or at the failure, so this has one solution even without a discount.
    values = spsolve((eye_array(size) - settings.gamma * moves).tocsc(), np.arange(size) == _GOAL)
    actions = numbered(zip(sources, (step.action for episode in episodes for step in episode.steps), strict=True))
    q = peer_means(settings.gamma * values[targets], actions)
    gaps = q - peer_means(q, sources)
    step_term = gaps.round(12) / np.maximum(np.sqrt(peer_means(gaps**2, sources)), least_deviation)
    return Credit(values[sources], step_term, grpo(episodes, settings).episode_advantage)


def _edges(episodes: Sequence[Episode], end: Callable[[Episode], int | None]) -> tuple[Indices, Indices, int]:
    """Return the node that each step leaves, the one that it leads to, and the number of nodes.

    Args:
        end: Returns the node that an episode's last step leads to, or None to use the logged next state.
    """
    sources: list[object] = []
    targets: list[object] = []
    for episode in episodes:
        *path, last = (state for state, _ in states_of(episode))
        logged = last if episode.steps[-1].next_known else _FAILURE
        terminal = end(episode)
        sources += path
        targets += [*path[1:], logged if terminal is None else terminal]
    nodes = numbered([_GOAL, _FAILURE, *sources, *targets])
    return nodes[2 : 2 + len(sources)], nodes[2 + len(sources) :], int(nodes.max()) + 1


def _succeeded(episode: Episode) -> bool:
    """Return whether the episode reached the goal. If success is unknown, terminating with a return above 0 counts."""
    if episode.success is not None:
        return episode.success
    return episode.steps[-1].terminated and _has_gained(episode)


def _has_gained(episode: Episode) -> bool:
    return not reaches(0.0, episode.total_reward)
