"""Selects each rollout's tasks: from the plan, from a `task_sampler`, or as replacements in dynamic sampling."""

import json
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from trl_agents._utils.checks import check_range
from trl_agents._utils.files import write_text
from trl_agents._utils.hashing import derive_seed
from trl_agents._utils.ranks import on_first_rank
from trl_agents._utils.rounding import are_equal
from trl_agents.episodes import Episode, comparable
from trl_agents.rollout.loop import Assignment, assign_tasks
from trl_agents.rollout.metrics import Outcome, episode_metrics, outcome_metrics, outcomes_of_part
from trl_agents.trainers.run.plan import RunPlan

_FILE = "task_results.json"


@dataclass(frozen=True)
class TaskResult:
    """The result of one group of episodes on one task.

    Attributes:
        row: The task's row in `train_dataset`.
        rollout: The rollout in which it was played.
        episodes, successes: The number of episodes and of successes. A crashed episode is a failure, and an episode
            whose success is unknown is not counted. If no episode's success is known, `successes` is None.
        reward: The episodes' mean return, or None if no return is known.
    """

    row: int
    rollout: int
    episodes: int
    successes: int | None
    reward: float | None


# Takes the tasks, the results so far (oldest first), a count and a seeded generator. Returns `count` row numbers.
TaskSampler = Callable[[Dataset, Sequence[TaskResult], int, random.Random], Iterable[int]]


@dataclass(frozen=True)
class HalfSolvedSampler:
    """A `task_sampler` that favours tasks that are solved about half of the time, since those teach the most.

    A task's weight is 4 p (1 - p), where p is its recent success rate. A task that has not been played has weight 1.

    Args:
        floor: The minimum weight, so that a task which was too hard or too easy is tried again.
        decay: The factor by which a task's earlier results are discounted each time that it is played again.
    """

    floor: float = 0.05
    decay: float = 0.5

    def __post_init__(self) -> None:
        check_range("floor", self.floor, low=1e-9, high=1)
        check_range("decay", self.decay, high=1)

    def __call__(self, tasks: Dataset, results: Sequence[TaskResult], count: int, rng: random.Random) -> list[int]:
        if results and all(result.successes is None for result in results):
            # This is not an error: if an environment reports only wins, success is unknown until the first win.
            warnings.warn(
                "`HalfSolvedSampler` goes by success, which has not been reported, so it draws evenly. If the "
                "environment never reports it, set `success_reward`.",
                stacklevel=1,
            )
        successes = np.zeros(len(tasks))
        episodes = np.zeros(len(tasks))
        for result in results:
            if result.successes is None:
                continue
            successes[result.row] = self.decay * successes[result.row] + result.successes
            episodes[result.row] = self.decay * episodes[result.row] + result.episodes
        rates = np.divide(successes, episodes, out=np.full(len(tasks), 0.5), where=episodes > 0)
        weights = np.maximum(4 * rates * (1 - rates), self.floor)
        generator = np.random.default_rng(rng.getrandbits(64))
        return generator.choice(len(tasks), count, replace=count > len(tasks), p=weights / weights.sum()).tolist()


class TaskPicker:
    """Picks and plays each rollout's tasks. All ranks pick the same tasks, and so does a resumed run."""

    def __init__(self, args: Any, tasks: Dataset, plan: RunPlan, sampler: TaskSampler | None) -> None:
        self._args = args
        self._tasks = tasks
        self._plan = plan
        self._sampler = sampler
        self._results: list[TaskResult] = []

    def load(self, checkpoint: Path) -> None:
        if (checkpoint / _FILE).exists():
            self._results = [TaskResult(*fields) for fields in json.loads((checkpoint / _FILE).read_bytes())]

    def save(self, checkpoint: Path, rollouts: int) -> None:
        """Save the sampler's results, except those of an interrupted rollout, which will be played again."""
        if self._sampler:
            kept = [astuple(result) for result in self._results if result.rollout < rollouts]
            write_text(checkpoint / _FILE, json.dumps(kept))

    def roll_out(
        self, number: int, play: Callable[[Sequence[Assignment]], Sequence[Episode]]
    ) -> tuple[list[Episode], dict[str, float]]:
        """Return the episodes to train on, and the metrics of the first tasks drawn, which replacement cannot bias."""
        args = self._args
        groups = list(range(number * args.tasks_per_rollout, (number + 1) * args.tasks_per_rollout))
        kept = self._play_groups(number, 0, groups, play)
        metrics = episode_metrics(_episodes(kept), len(groups) * args.num_generations)
        if not getattr(args, "dynamic_sampling", False):
            return _episodes(kept), metrics

        replaced = 0
        extra_steps = 0
        for turn in range(1, args.max_sampling_rounds):
            flat = [group for group in groups if _is_flat(kept.get(group, ()))]
            if not flat:
                break
            fresh = self._play_groups(number, turn, flat, play)
            kept = kept | fresh
            replaced += len(fresh)
            extra_steps += sum(len(episode.steps) for episode in _episodes(fresh))
        metrics["environment_steps"] += extra_steps
        return _episodes(kept), metrics | {
            "dynamic_sampling/replaced_groups": float(replaced),
            "dynamic_sampling/extra_steps": float(extra_steps),
            "dynamic_sampling/flat_rate": sum(map(_is_flat, kept.values())) / len(kept),
        }

    def _play_groups(
        self, number: int, turn: int, groups: Sequence[int], play: Callable[[Sequence[Assignment]], Sequence[Episode]]
    ) -> dict[Any, list[Episode]]:
        args = self._args
        seed = derive_seed(args.seed, "rollout", number)
        if turn:
            seed = derive_seed(seed, "replacement", turn)
        rows = dict(zip(groups, self._rows(number, turn, len(groups)), strict=True))
        assignments = [
            one
            for group, row in rows.items()
            for one in assign_tasks(self._tasks, [row], args.num_generations, seed, group)
        ]
        played: dict[Any, list[Episode]] = defaultdict(list)
        episodes = play(assignments)
        for episode in episodes:
            played[episode.group].append(episode)
        if self._sampler:
            for group, row in rows.items():
                outcomes = outcomes_of_part(played.get(group, ()), args.num_generations, whole=episodes)
                self._results.append(_task_result(row, number, outcomes))
        return dict(played)

    def _rows(self, number: int, turn: int, count: int) -> list[int]:
        args = self._args
        tasks = self._tasks
        sampler = self._sampler
        seed = args.seed if args.data_seed is None else args.data_seed
        rng = random.Random(derive_seed(seed, "pick", number, turn))
        if sampler is None:
            return rng.choices(range(len(tasks)), k=count) if turn else self._plan.task_rows(number)

        def ask() -> list[int]:
            picked = sampler(tasks, tuple(self._results), count, rng)
            rows = list(picked) if isinstance(picked, Iterable) else []
            if len(rows) != count or not all(isinstance(row, Integral) and 0 <= row < len(tasks) for row in rows):
                raise ValueError(
                    f"`task_sampler` returned {rows or picked!r:.80}. Return {count} row numbers from 0 to "
                    f"{len(tasks) - 1}."
                )
            return list(map(int, rows))

        return on_first_rank(ask)


def _task_result(row: int, rollout: int, outcomes: Sequence[Outcome]) -> TaskResult:
    verdicts = [one.success for one in outcomes if one.success is not None]
    return TaskResult(
        row=row,
        rollout=rollout,
        episodes=len(verdicts or outcomes),
        successes=sum(verdicts) if verdicts else None,
        reward=outcome_metrics(outcomes).get("reward"),
    )


def _is_flat(episodes: Sequence[Episode]) -> bool:
    return are_equal([episode.total_reward for episode in comparable(episodes)])


def _episodes(groups: Mapping[Any, Sequence[Episode]]) -> list[Episode]:
    return [episode for group in sorted(groups) for episode in groups[group]]
