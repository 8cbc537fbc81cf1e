"""How long a run has taken, and how long it will take."""

import time
from collections import deque

from trl_agents._utils.ranks import gather

# Episode lengths change with the policy, so only recent rollouts predict how long the next will take.
RECENT_ROLLOUTS = 3


class TimeLimit:
    """Counts training time against `max_minutes`. All ranks use the first rank's clock.

    Attributes:
        seconds: The time used as of the last update, including that before a resume. It is counted only with a limit.
    """

    def __init__(self, minutes: float | None = None, seconds: float = 0.0) -> None:
        self._limit = None if minutes is None else 60 * minutes
        self.seconds = seconds
        self._origin = time.perf_counter() - seconds
        self._boundaries = deque([seconds], maxlen=RECENT_ROLLOUTS + 1)

    @property
    def share_used(self) -> float:
        return min(self.seconds / self._limit, 1.0) if self._limit else 0.0

    @property
    def seconds_left(self) -> float:
        return self._limit - self.seconds if self._limit else float("inf")

    def note_update(self, ends_rollout: bool) -> bool:
        """Return whether the run has to end here, since another rollout would not fit. All ranks must call this."""
        if self._limit is None:
            return False
        self.seconds = gather(time.perf_counter() - self._origin)[0]
        if not ends_rollout:
            return False
        self._boundaries.append(self.seconds)
        usual = (self.seconds - self._boundaries[0]) / (len(self._boundaries) - 1)
        if max(usual, self.seconds - self._boundaries[-2]) <= self.seconds_left:
            return False
        # Use up the limit, so that a checkpoint shows that the run is over.
        self.seconds = max(self.seconds, self._limit)
        return True


class Pace:
    """Estimates the remaining time from the recent rollouts, including their updates and evaluations."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._rollouts = deque[tuple[float, int, float]](maxlen=RECENT_ROLLOUTS)

    def note_rollout(self, updates: int, growth: float) -> None:
        """Record a rollout. `growth` is the ratio of the step limit to the mean episode length."""
        now = time.perf_counter()
        self._rollouts.append((now - self._began, updates, growth))
        self._began = now

    def seconds_for(self, updates: int) -> tuple[float, float]:
        """Return the seconds that `updates` more would take at this pace, and if all episodes hit their step limit."""
        share = updates / sum(count for _, count, _ in self._rollouts)
        as_now = sum(seconds for seconds, _, _ in self._rollouts)
        at_the_limit = sum(seconds * growth for seconds, _, growth in self._rollouts)
        return share * as_now, share * at_the_limit
