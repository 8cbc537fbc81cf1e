"""What a set of episodes says about the policy that played them."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import get_args

from trl_agents.episodes import Ending, Episode

# Those that can rank checkpoints.
METRIC_NAMES = (
    *("success_rate", "reward", "score", "episode_length", "malformed_rate", "completions/mean_length"),
    *(f"ended/{ending}" for ending in get_args(Ending)),
)


def episode_metrics(episodes: Sequence[Episode], assigned: int | None = None) -> dict[str, float]:
    """The number of steps, and means: over the episodes, or over their steps for prompts and replies.

    Args:
        assigned: How many episodes were begun, if some may have been dropped.
    """
    decisions = [step.decision for episode in episodes for step in episode.steps]
    metrics = {
        "success_rate": fmean(episode.success for episode in episodes),
        "reward": fmean(episode.total_reward for episode in episodes),
        "episode_length": len(decisions) / len(episodes),
        "episodes": float(len(episodes)),
        "environment_steps": float(len(decisions)),
        "dropped_rate": 1 - len(episodes) / (assigned or len(episodes)),
        "malformed_rate": fmean(not decision.well_formed for decision in decisions),
        "prompts/shortened_rate": fmean(decision.prompt_shortened for decision in decisions),
    }
    if any(episode.score is not None for episode in episodes):
        # An episode that never got as far as a score must not raise the mean by dropping out of it.
        metrics["score"] = fmean(episode.score or 0.0 for episode in episodes)
    for name in episodes[0].rewards:
        if given := [reward for episode in episodes if (reward := episode.rewards.get(name)) is not None]:
            metrics |= {f"rewards/{name}/mean": fmean(given), f"rewards/{name}/std": pstdev(given)}
    for ending in get_args(Ending):
        metrics[f"ended/{ending}"] = fmean(episode.ending == ending for episode in episodes)
    if responses := [decision.response for decision in decisions if decision.response]:
        metrics["prompts/mean_length"] = fmean(len(one.query.prompt) for one in responses)
        metrics["completions/mean_length"] = fmean(len(one.query.replies[one.chosen]) for one in responses)
    return metrics
