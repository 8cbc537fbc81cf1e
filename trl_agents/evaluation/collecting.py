"""Collects episodes as demonstrations."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import Dataset

from trl_agents._utils.checks import check_count, check_range
from trl_agents._utils.hashing import derive_seed
from trl_agents.envs.mix import Factories, as_source
from trl_agents.evaluation.judging import (
    RewardFuncs,
    judges_for,
    limits_of,
    settings_for,
    source_to_play,
    without_unmeasured_rewards,
)
from trl_agents.evaluation.policies import check_expert, policy_to_evaluate
from trl_agents.evaluation.tasks import check_rows
from trl_agents.policy.backends.endpoint import Endpoint
from trl_agents.rollout.drops import MAX_DROPPED_RATE
from trl_agents.rollout.loop import assign_tasks
from trl_agents.rollout.play import play
from trl_agents.rollout.worker_pool import make_pool
from trl_agents.storage.format import episode_table

if TYPE_CHECKING:
    from trl_agents.agent import Agent


def collect_episodes(
    policy: "str | Path | Agent | Endpoint",
    environment_factory: Factories | None,
    tasks: Iterable[Mapping[str, Any]],
    *,
    reward_funcs: RewardFuncs = None,
    reward_processing_classes: Any = None,
    reward_weights: Sequence[float] | None = None,
    success_reward: float | None = None,
    episodes_per_task: int = 1,
    random_action_rate: float = 0.0,
    seed: int | None = None,
    batch_size: int = 64,
    environment_workers: int | None = None,
    environment_timeout: float | None = None,
    **settings: Any,
) -> Dataset:
    """Play tasks, and return the episodes as demonstrations for `ImitationTrainer`.

    Args:
        policy: "expert", "random", a model by its name or path, an `Agent` or an `Endpoint`.
        environment_factory: As for the trainers, or a list of tools, or None for one reply to each `prompt`.
        tasks: A Dataset or a list of task rows.
        reward_funcs, reward_processing_classes, reward_weights, success_reward: As for the trainers. Given the
            functions that a model was trained with, the last two default to its saved ones.
        episodes_per_task: How many episodes to play on each task. They form one `group`.
        random_action_rate: The probability that a random admissible action replaces the policy's. The demonstrations
            get worse, but also show how to recover from mistakes.
        seed: The random seed. It defaults to the seed that the model was trained with, or else 42.
        batch_size: The number of episodes that each rank plays concurrently.
        environment_workers, environment_timeout: As in the trainers' configs.
        settings: Any setting of `Agent.from_pretrained`, such as `max_episode_steps` or `eval_temperature`.

    Returns:
        A Dataset in the rollout format, with one row for each step, and whether that was a `random_action`.
    """
    source = as_source(environment_factory)
    rows = list(tasks)
    check_rows(rows)
    check_count("episodes_per_task", episodes_per_task)
    check_count("batch_size", batch_size)
    check_range("random_action_rate", random_action_rate, high=1)
    given = settings_for(source, policy, "default", settings)
    evaluated = policy_to_evaluate(policy, "default", given, limits_of(source, rows, reward_funcs), batch_size)
    judges = judges_for(evaluated, reward_funcs, reward_processing_classes, reward_weights, success_reward)
    seed = derive_seed(evaluated.seed if seed is None else seed, "demonstrations")
    assignments = [
        replace(one, random_action_rate=random_action_rate)
        for one in assign_tasks(rows, range(len(rows)), episodes_per_task, seed)
    ]
    pool = make_pool(source_to_play(source, evaluated, judges, rows), environment_workers, environment_timeout)
    with closing(pool):
        played = play(
            evaluated.acting(),
            pool,
            assignments,
            evaluated.settings,
            at_once=batch_size,
            max_dropped_rate=MAX_DROPPED_RATE,
            judges=judges,
            infer_failures=judges is not None or not evaluated.trained_with.get("reward_funcs"),
        )
    episodes = without_unmeasured_rewards(played.episodes, source, judges)
    if evaluated.is_expert:
        check_expert(episodes)
    return Dataset(episode_table(0, episodes, {}))
