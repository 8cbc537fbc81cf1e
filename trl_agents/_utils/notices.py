"""What a run tells its user on the way."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence

from trl_agents._utils.ranks import rank_and_count
from trl_agents._utils.texts import printable, without_middle
from trl_agents.episodes import Episode

logger = logging.getLogger(__name__)

# A sign that has held for this many episodes, or else rollouts, in a row is no bad luck.
_ENOUGH_EPISODES, _ENOUGH_ROLLOUTS = 64, 3


class Notices:
    """Each kind of warning is given once, by the first rank."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self._streaks: dict[str, list[int]] = defaultdict(list)
        self._texts: dict[str, str] = {}

    def give(self, kind: str, text: str | None = None) -> None:
        """Without a `text`, the kind is the warning."""
        if kind not in self.given and rank_and_count()[0] == 0:
            logger.warning(printable(text or kind))
        self.given.add(kind)

    def tell(self, text: str) -> None:
        """Print something that is no sign of trouble."""
        if rank_and_count()[0] == 0:
            print(text, file=sys.stderr, flush=True)

    def watch(self, kind: str, sign: str | None, episodes: Sequence[Episode]) -> None:
        """Note whether a rollout showed the sign, and warn if it has lasted."""
        if sign is None:
            self._streaks.pop(kind, None)
            return
        (streak := self._streaks[kind]).append(len(episodes))
        reply = quoted(episodes[0].steps[0].decision.completion)
        self._texts[kind] = f"In the last {sum(streak)} episodes, {sign} A sample reply: {reply}"
        if sum(streak) >= _ENOUGH_EPISODES or len(streak) >= _ENOUGH_ROLLOUTS:
            self.give(kind, self._texts[kind])

    def conclude(self, rollouts: int) -> None:
        """A run can be too short for a sign to last. If all of its rollouts showed one, that is enough."""
        for kind, streak in self._streaks.items():
            if len(streak) >= rollouts:
                self.give(kind, self._texts[kind])


def quoted(reply: str) -> str:
    return repr(without_middle(reply, 400))
