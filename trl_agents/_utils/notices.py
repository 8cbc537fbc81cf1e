"""Warnings and status messages that a run prints."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence

from trl_agents._utils.ranks import rank_and_count
from trl_agents._utils.texts import printable, without_middle
from trl_agents.episodes import Episode

logger = logging.getLogger(__name__)

# A symptom that lasts for this many consecutive episodes, or rollouts, is unlikely to be chance.
_ENOUGH_EPISODES = 64
_ENOUGH_ROLLOUTS = 3


class Notices:
    """Logs each kind of warning once, on the first rank."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self._streaks: dict[str, list[int]] = defaultdict(list)
        self._texts: dict[str, str] = {}

    def give(self, kind: str, text: str | None = None) -> None:
        """Log a warning unless its `kind` was already logged. `text` defaults to `kind`."""
        if kind not in self.given and rank_and_count()[0] == 0:
            logger.warning(printable(text or kind))
        self.given.add(kind)

    def tell(self, text: str) -> None:
        """Print an informational message on the first rank."""
        if rank_and_count()[0] == 0:
            print(text, file=sys.stderr, flush=True)

    def watch(self, kind: str, sign: str | None, episodes: Sequence[Episode]) -> None:
        """Record a rollout's symptom (`sign`, or None if there is none), and warn once it has persisted."""
        if sign is None:
            self._streaks.pop(kind, None)
            return
        streak = self._streaks[kind]
        streak.append(len(episodes))
        reply = quoted(episodes[0].steps[0].decision.completion)
        self._texts[kind] = f"In the last {sum(streak)} episodes, {sign} A sample reply: {reply}"
        if sum(streak) >= _ENOUGH_EPISODES or len(streak) >= _ENOUGH_ROLLOUTS:
            self.give(kind, self._texts[kind])

    def conclude(self, rollouts: int) -> None:
        """Warn about symptoms that all `rollouts` showed, since a short run may end before `watch` warns."""
        for kind, streak in self._streaks.items():
            if len(streak) >= rollouts:
                self.give(kind, self._texts[kind])


def quoted(reply: str) -> str:
    return repr(without_middle(reply, 400))
