"""Metrics of episodes. Every reported success rate, reward and score is computed here."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import NamedTuple, get_args

from trl_agents.episodes import Ending, Episode

# The metrics that can be used to rank checkpoints.
METRIC_NAMES = (
    *("success_rate", "reward", "score", "episode_length", "malformed_rate", "completions/mean_length"),
    *(f"ended/{ending}" for ending in get_args(Ending)),
)


class Outcome(NamedTuple):
    """An episode's success, reward and score. None means unknown."""

    success: bool | None
    reward: float | None
    score: float | None

    @classmethod
    def of(cls, episode: Episode) -> "Outcome":
        reward = episode.total_reward if episode.reward_known else None
        return cls(episode.success, reward, episode.score)

    @classmethod
    def of_a_crash(cls, finished: Sequence["Outcome"]) -> "Outcome":
        """Return a crash's outcome: no reward, and a failure with score 0 if the `finished` episodes measure those."""
        has_success = any(one.success is not None for one in finished)
        has_score = any(one.score is not None for one in finished)
        return cls(success=False if has_success else None, reward=None, score=0.0 if has_score else None)


def outcome_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Return "success_rate", "reward" and "score": means over the episodes where they are known, or else absent."""
    metrics = {}
    successes = [one.success for one in outcomes if one.success is not None]
    if successes:
        metrics["success_rate"] = fmean(successes)
    rewards = [one.reward for one in outcomes if one.reward is not None]
    if rewards:
        metrics["reward"] = fmean(rewards)
    if any(one.score is not None for one in outcomes):
        # A missing score counts as 0, since omitting the episode would raise the mean.
        metrics["score"] = fmean(one.score or 0.0 for one in outcomes)
    return metrics


def outcomes_of_part(part: Sequence[Episode], assigned: int, whole: Sequence[Episode]) -> list[Outcome]:
    """Return the outcomes of a `part` of the `whole`, such as a group, padded with crashes up to `assigned`."""
    crash = Outcome.of_a_crash([Outcome.of(episode) for episode in whole])
    return [Outcome.of(episode) for episode in part] + [crash] * (assigned - len(part))


def episode_metrics(episodes: Sequence[Episode], assigned: int | None = None) -> dict[str, float]:
    """Return counts, and means over the episodes or their steps. A figure that is unknown is absent.

    Args:
        episodes: The finished episodes.
        assigned: How many episodes were started. The unfinished ones crashed, and count as failures.
    """
    assigned = assigned or len(episodes)
    dropped = assigned - len(episodes)
    decisions = [step.decision for episode in episodes for step in episode.steps]
    metrics = outcome_metrics(outcomes_of_part(episodes, assigned, whole=episodes))
    metrics |= {
        "episode_length": len(decisions) / len(episodes),
        "episodes": float(len(episodes)),
        "environment_steps": float(len(decisions)),
        "dropped_episodes": float(dropped),
        "dropped_rate": dropped / assigned,
        "malformed_rate": fmean(not decision.well_formed for decision in decisions),
        "prompts/shortened_rate": fmean(decision.prompt_shortened for decision in decisions),
    }
    metrics |= _judge_metrics(episodes)
    metrics |= _ending_metrics(episodes, assigned)
    responses = [decision.response for decision in decisions if decision.response]
    if responses:
        metrics["prompts/mean_length"] = fmean(len(one.query.prompt) for one in responses)
        metrics["completions/mean_length"] = fmean(len(one.query.replies[one.chosen]) for one in responses)
    return metrics


def _judge_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    metrics = {}
    for name in episodes[0].rewards:
        verdicts = [episode.rewards.get(name) for episode in episodes]
        given = [verdict for verdict in verdicts if verdict is not None]
        if given:
            metrics[f"rewards/{name}/mean"] = fmean(given)
            metrics[f"rewards/{name}/std"] = pstdev(given)
    if episodes[0].rewards:
        metrics["unscored_episodes"] = float(sum(not episode.reward_known for episode in episodes))
    return metrics


def _ending_metrics(episodes: Sequence[Episode], assigned: int) -> dict[str, float]:
    """Return the share of each ending. Together with `dropped_rate`, the shares add up to 1."""
    endings = ["step_limit", "truncated"]
    if any(episode.success is not None for episode in episodes):
        endings += ["success", "failure"]
    if any(episode.success is None for episode in episodes):
        endings.append("finished")
    return {f"ended/{ending}": sum(one.ending == ending for one in episodes) / assigned for ending in endings}
