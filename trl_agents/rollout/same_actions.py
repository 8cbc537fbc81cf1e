"""Detects an agent that guesses, by taking the same actions whatever its task."""

from collections import Counter
from collections.abc import Sequence

from trl_agents._utils.rounding import are_equal
from trl_agents.episodes import Episode

_MIN_TASKS = 8
_NEARLY_ALL = 0.8


def same_actions_warning(episodes: Sequence[Episode]) -> str | None:
    """Return a warning if nearly all episodes took the same actions, and those did not suit all of their tasks."""
    if len({episode.task_id for episode in episodes}) < _MIN_TASKS:
        return None
    courses = [tuple(step.action for step in episode.steps) for episode in episodes]
    ((course, count),) = Counter(courses).most_common(1)
    alike = [episode for episode, own in zip(episodes, courses, strict=True) if own == course]
    returns = [episode.total_reward for episode in alike if episode.reward_known]
    successes = [episode.success for episode in alike if episode.success is not None]
    suits_all = all(successes) if successes else are_equal(returns)
    if count < _NEARLY_ALL * len(episodes) or suits_all:
        return None
    return (
        f"{count} of {len(episodes)} evaluated episodes took the same actions, whatever their task: "
        f"{list(course)!r:.200}. So the agent guesses. Check that the prompt shows what tells the tasks apart. If "
        "that has to be looked up, train longer, or with a higher `information_bonus`."
    )
