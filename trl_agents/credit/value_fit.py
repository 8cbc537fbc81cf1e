"""A linear regression of returns on the unigrams and bigrams of a step's prompt, over all recent groups."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve
from scipy.sparse import csr_array

from trl_agents.credit.methods import discounted_returns
from trl_agents.credit.shadow import Floats
from trl_agents.episodes import Episode, Step, with_marks

_FILE = "value_fit.npz"
# Terms are hashed into this many features. A checkpoint's sums depend on this number and on the hash function.
_FEATURES = 1024
_RIDGE = 10.0
# The intercept is a constant feature. It is large, so that the ridge hardly shrinks it.
_CONSTANT = 10.0
# Earlier rollouts are down-weighted by this factor at each update, since the policy keeps changing.
_KEPT_SHARE = 0.7


class ValueFit:
    """Online ridge regression. It keeps only the two sums of its normal equations from earlier rollouts."""

    def __init__(self, checkpoint: Path | None = None) -> None:
        self._xx = np.zeros((_FEATURES + 1, _FEATURES + 1))
        self._xy = np.zeros(_FEATURES + 1)
        if checkpoint is None:
            return
        if not (checkpoint / _FILE).exists():
            raise ValueError(f"Cannot resume from {checkpoint}: it has no {_FILE}.")
        with np.load(checkpoint / _FILE) as state:
            self._xx = state["xx"]
            self._xy = state["xy"]

    def save(self, checkpoint: Path) -> None:
        np.savez_compressed(checkpoint / _FILE, xx=self._xx, xy=self._xy)

    def update(self, episodes: Sequence[Episode], gamma: float) -> Floats:
        """Add a rollout to the fit, and return the fitted value of each of its steps."""
        x = _features(episodes)
        self._xx = _KEPT_SHARE * self._xx + (x.T @ x).toarray()
        self._xy = _KEPT_SHARE * self._xy + x.T @ discounted_returns(episodes, gamma)
        used = np.flatnonzero(self._xx.diagonal())
        weights = solve(self._xx[np.ix_(used, used)] + _RIDGE * np.eye(len(used)), self._xy[used], assume_a="pos")
        return x[:, used] @ weights


def _features(episodes: Sequence[Episode]) -> csr_array:
    """Return a sparse feature matrix with one row per step.

    A term that occurs in only one episode, such as an id, is dropped because it would leak that episode's return.
    """
    words = [[_terms(_text_of(step, episode)) for step in episode.steps] for episode in episodes]
    episodes_with = Counter(word for steps in words for word in set().union(*steps))
    shared = {word for word, count in episodes_with.items() if count > 1}
    rows = [[*{_feature_of(word) for word in own & shared}, _FEATURES] for steps in words for own in steps]
    columns: NDArray[np.int64] = np.concatenate(rows)
    starts = np.cumsum([0, *map(len, rows)])
    values = np.where(columns == _FEATURES, _CONSTANT, 1.0)
    return csr_array((values, columns, starts), shape=(len(rows), _FEATURES + 1)).sorted_indices()


def _text_of(step: Step, episode: Episode) -> str:
    """Return the step's prompt, or the goal and the observation for a log without prompts."""
    return step.decision.prompt or f"{episode.goal} {with_marks(step.observation, step.images)}"


@lru_cache(maxsize=256)
def _terms(text: str) -> frozenset[str]:
    """Return the text's unigrams and bigrams. Unigrams alone would not tell "task: clean" from "holding: clean"."""
    words = text.split()
    return frozenset([*words, *map(" ".join, pairwise(words))])


@lru_cache(maxsize=2**16)
def _feature_of(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace")) % _FEATURES
