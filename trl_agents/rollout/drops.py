"""Dropped episodes, in which the environment or a reward function crashed.

They are not trained on, and count as failures.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from trl_agents._utils.errors import EnvironmentFailure
from trl_agents._utils.texts import printable
from trl_agents.envs.runner import Fault

logger = logging.getLogger(__name__)

# The default for callers that have no config.
MAX_DROPPED_RATE = 0.5


@dataclass(frozen=True)
class Dropped:
    task_id: str
    group: int
    index: int
    steps: int
    fault: Fault
    culprit: str = "the environment"

    def __str__(self) -> str:
        return f"on task {self.task_id!r}, after {self.steps} steps, {self.culprit} {self.fault.summary}"


def log_drop(drop: Dropped, earlier: Sequence[Dropped]) -> None:
    """Log a dropped episode, with its traceback unless an earlier drop had the same one."""
    known = any(other.fault.details == drop.fault.details for other in earlier)
    logger.warning(printable(f"An episode is dropped: {drop}\n{'' if known else drop.fault.details}".rstrip()))


def check_drops(dropped: Sequence[Dropped], episodes: int, max_rate: float) -> None:
    """Raise if more than `max_rate` of all the `episodes` were dropped, or if none is left."""
    if dropped and (len(dropped) / episodes > max_rate or len(dropped) == episodes):
        first = dropped[0]
        raise EnvironmentFailure(
            f"T{first.culprit[1:]} failed in {len(dropped)} of {episodes} episodes, and `max_dropped_rate` is "
            f"{max_rate:g}. "
            f"The first time: {first}\n{first.fault.details}".rstrip()
        )
